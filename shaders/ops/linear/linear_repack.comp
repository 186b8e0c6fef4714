// Repacks rows of GGUF blocks, losslessly, into the layout of layout.glsl. Padding becomes zeros. An invocation takes
// one group of a quad. `block` is a block's byte offset, and `u` the index of a group in it.
// Grid: (groups / THREADS, quads).
#version 450
#include "common.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 64;

layout(push_constant) uniform Parameters {
    uint weights_offset;
    uint rows, groups;
    uint row_bytes, block_bytes;
    uint first_quad, first_group;
} p;

#define LAYOUT_ID 1
#include "layout.glsl"

layout(binding = 0) writeonly buffer Weights { uint weights[]; };
layout(binding = 1) readonly buffer Blocks { uint blocks[]; };

uint byte_at(uint at) { return (blocks[at / 4] >> (at % 4 * 8)) & 255u; }

// Blocks start on even bytes only.
uint half_at(uint at) { return (blocks[at / 4] >> (at % 4 * 8)) & 65535u; }
uint word_at(uint at) { return half_at(at) | (half_at(at + 2) << 16); }

// `bits` bits, from bit `shift` up, of each of four bytes.
uint field_of_bytes(uint at, uint shift, uint bits) {
    return (word_at(at) >> shift) & (((1u << bits) - 1) * 0x01010101u);
}

// The codes of columns t to t + 3 of group u of a block, a byte each.
uint four_codes(uint block, uint u, uint t) {
    if (FORMAT == Q4_K) return field_of_bytes(block + 16 + u / 2 * 32 + t, u % 2 * 4, 4);
    if (FORMAT == Q5_K) {
        return field_of_bytes(block + 48 + u / 2 * 32 + t, u % 2 * 4, 4) | field_of_bytes(block + 16 + t, u, 1) << 4;
    }
    if (FORMAT == Q6_K) {
        return field_of_bytes(block + u / 4 * 64 + u % 2 * 32 + t, u / 2 % 2 * 4, 4) |
               field_of_bytes(block + 128 + u / 4 * 32 + t, u % 4 * 2, 2) << 4;
    }
    if (FORMAT == Q2_K) return field_of_bytes(block + 16 + u / 4 * 32 + t, u % 4 * 2, 2);
    if (FORMAT == Q3_K) {
        return field_of_bytes(block + 32 + u / 4 * 32 + t, u % 4 * 2, 2) | field_of_bytes(block + t, u, 1) << 2;
    }
    if (FORMAT == Q8_0) return word_at(block + 2 + t) ^ 0x80808080u;
    // The others end with 16 bytes for each group, in which columns t and t + 16 share a byte.
    uint nibbles = block + p.block_bytes - (BLOCK_GROUPS - u) * 16;
    uint codes = field_of_bytes(nibbles + t % 16, t / 16 * 4, 4);
    if (BITS != 5) return codes;
    uint fifth_bits = (word_at(nibbles - 4) >> t) & 15u;
    return codes | ((fifth_bits * 0x00204081u) & 0x01010101u) << 4;
}

uint read_block_scales(uint block) {
    if (FORMAT == Q2_K) return word_at(block + 80);
    if (FORMAT == Q3_K) return half_at(block + 108);
    if (FORMAT == Q6_K) return half_at(block + 208);
    return FORMAT == IQ4_XS ? half_at(block) : word_at(block);
}

// A 6-bit scale that is stored plus 32, in two parts, as a signed byte.
uint signed_scale(uint low, uint high) { return (low % 16 + high % 4 * 16 - 32) & 255u; }

uint q3_k_scale(uint block, uint i) {
    return signed_scale(byte_at(block + 96 + i % 8) >> (i / 8 * 4), byte_at(block + 104 + i % 4) >> (i / 4 * 2));
}

uint read_group_scales(uint block, uint u) {
    if (SCALE_ONLY) return half_at(block);
    if (FORMAT == Q2_K) return half_at(block + u * 2);
    if (FORMAT == Q3_K) return q3_k_scale(block, u * 2) | q3_k_scale(block, u * 2 + 1) << 8;
    if (FORMAT == Q6_K) return half_at(block + 192 + u * 2);
    if (FORMAT == IQ4_XS) return signed_scale(word_at(block + 4) >> (u * 4), half_at(block + 2) >> (u * 2));
    uint first = byte_at(block + 4 + u % 4), second = byte_at(block + 8 + u % 4), third = byte_at(block + 12 + u % 4);
    if (u < 4) return first % 64 | second % 64 << 8;
    return (third % 16 + first / 64 * 16) | (third / 16 + second / 64 * 16) << 8;
}

uint words[STORED_BITS];

void write_pair(uint pair, uint codes) {
    uint word = pair / CODES_PER_HALF, shift = pair % CODES_PER_HALF * BITS;
    if (HAS_CODE_TABLE) REPEAT(w, STORED_BITS) words[w] |= ((codes >> w) & both_halves(1)) << (shift + word);
    else if (pair < WHOLE_PAIRS) words[word % STORED_BITS] |= codes << shift;
    else REPEAT(w, STORED_BITS) words[w] |= (codes & spare_mask(pair, w)) << spare_shift(pair, w);
}

void gather_codes(uint block, uint u) {
    REPEAT(i, 8) {
        uint codes = four_codes(block, u, i * 4);
        write_pair(i * 2, (codes & 0xFFu) | (codes & 0xFF00u) << 8);
        write_pair(i * 2 + 1, ((codes >> 16) & 0xFFu) | (codes >> 24) << 16);
    }
}

void gather_unquantized(uint row, uint group) {
    uint first = group * STORED_BITS * 4;
    REPEAT(i, STORED_BITS * 2) {
        if (first + i * 2 < p.row_bytes) words[i / 2] |= half_at(row * p.row_bytes + first + i * 2) << (i % 2 * 16);
    }
}

void main() {
    uint group = p.first_group + gl_GlobalInvocationID.x, u = group % BLOCK_GROUPS;
    uint quad = p.first_quad + gl_WorkGroupID.y;
    if (group >= p.groups) return;
    Address address = address_of(quad, group);
    uint block_scales = 0, group_scales = 0;
    [[dont_unroll]] for (uint r = 0; r < 4; r++) {
        uint row = quad * 4 + r, block = row * p.row_bytes + group / BLOCK_GROUPS * p.block_bytes;
        uint block_slot = r % BLOCK_SCALE_ROWS, group_slot = r % GROUP_SCALE_ROWS;
        if (block_slot == 0) block_scales = 0;
        if (group_slot == 0) group_scales = 0;
        REPEAT(w, STORED_BITS) words[w] = 0;
        if (row < p.rows) {
            if (UNQUANTIZED) gather_unquantized(row, group);
            else gather_codes(block, u);
            if (HAS_BLOCK_SCALES) block_scales |= read_block_scales(block) << (block_slot * 32 / BLOCK_SCALE_ROWS);
            if (HAS_GROUP_SCALES) group_scales |= read_group_scales(block, u) << (group_slot * 32 / GROUP_SCALE_ROWS);
        }
        REPEAT(w, STORED_BITS) weights[(address.codes + w * address.word_stride) * 4 + r] = words[w];
        if (HAS_BLOCK_SCALES && u == 0 && block_slot == BLOCK_SCALE_ROWS - 1) {
            weights[block_scales_word(address, r)] = block_scales;
        }
        if (HAS_GROUP_SCALES && group_slot == GROUP_SCALE_ROWS - 1) {
            weights[group_scales_word(address, r)] = group_scales;
        }
    }
}
