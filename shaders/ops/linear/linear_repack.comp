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
    if (FORMAT == Q5_1) {
        uint fifth_bits = (word_at(block + 4) >> t) & 15u;
        return field_of_bytes(block + 8 + t % 16, t / 16 * 4, 4) | ((fifth_bits * 0x00204081u) & 0x01010101u) << 4;
    }
    return word_at(block + 2 + t) ^ 0x80808080u;
}

uint read_block_scales(uint block) { return FORMAT == Q6_K ? half_at(block + 208) : word_at(block); }

uint read_group_scales(uint block, uint u) {
    if (FORMAT == Q8_0) return half_at(block);
    if (FORMAT == Q6_K) return half_at(block + 192 + u * 2);
    uint first = byte_at(block + 4 + u % 4), second = byte_at(block + 8 + u % 4), third = byte_at(block + 12 + u % 4);
    if (u < 4) return first % 64 | second % 64 << 8;
    return (third % 16 + first / 64 * 16) | (third / 16 + second / 64 * 16) << 8;
}

uint words[BITS];

void write_pair(uint pair, uint codes) {
    if (pair < WHOLE_PAIRS) words[pair / CODES_PER_HALF % BITS] |= codes << (pair % CODES_PER_HALF * BITS);
    else REPEAT(w, BITS) words[w] |= (codes & spare_mask(pair, w)) << spare_shift(pair, w);
}

void gather_codes(uint block, uint u) {
    REPEAT(i, 8) {
        uint codes = four_codes(block, u, i * 4);
        write_pair(i * 2, (codes & 0xFFu) | (codes & 0xFF00u) << 8);
        write_pair(i * 2 + 1, ((codes >> 16) & 0xFFu) | (codes >> 24) << 16);
    }
}

void gather_unquantized(uint row, uint group) {
    uint first = group * BITS * 4;
    REPEAT(i, BITS * 2) {
        if (first + i * 2 < p.row_bytes) words[i / 2] |= half_at(row * p.row_bytes + first + i * 2) << (i % 2 * 16);
    }
}

void main() {
    uint group = p.first_group + gl_GlobalInvocationID.x, u = group % BLOCK_GROUPS;
    uint quad = p.first_quad + gl_WorkGroupID.y;
    if (group >= p.groups) return;
    Address address = address_of(quad, group);
    uint group_scales = 0;
    [[dont_unroll]] for (uint r = 0; r < 4; r++) {
        uint row = quad * 4 + r, block = row * p.row_bytes + group / BLOCK_GROUPS * p.block_bytes;
        uint block_scales = 0;
        group_scales >>= 16;
        REPEAT(w, BITS) words[w] = 0;
        if (row < p.rows) {
            if (UNQUANTIZED) gather_unquantized(row, group);
            else gather_codes(block, u);
            if (HAS_BLOCK_SCALES) block_scales = read_block_scales(block);
            if (HAS_GROUP_SCALES) group_scales |= read_group_scales(block, u) << 16;
        }
        REPEAT(w, BITS) weights[(address.codes + w * address.word_stride) * 4 + r] = words[w];
        if (HAS_BLOCK_SCALES && u == 0) weights[address.block_scales * 4 + r] = block_scales;
        if (HAS_GROUP_SCALES && r % 2 == 1) weights[address.group_scales * 2 + r / 2] = group_scales;
    }
}
