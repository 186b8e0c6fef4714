// Loads runs of weights (see layout.glsl) into registers and decodes them to fp32. The including shader defines RUNS,
// how many an invocation holds. `run`, `pair` and `column` must be constants once loops are unrolled, or the arrays
// below would spill.
#ifndef VKATTN_LINEAR_RUNS
#define VKATTN_LINEAR_RUNS
#include "code_table.glsl"
#include "fp16.glsl"
#include "layout.glsl"

layout(binding = 0) readonly buffer Weights { uint weights[]; };
layout(binding = 0) readonly buffer WeightPairs { uvec2 weight_pairs[]; };
layout(binding = 0) readonly buffer WeightVectors { uvec4 weight_vectors[]; };

uint run_words[RUNS * BITS];
uint run_block_scales[RUNS];
uint run_group_scales[RUNS];  // of several rows: the next array says where this run's bits are
uint run_scales_shift[RUNS];

// load_words and load_quad fill the four runs from `run` on, one for each row of a quad.
void load_words(uint run, Address address, uint first, uint count) {
    REPEAT(w, count) {
        uvec4 words = weight_vectors[address.codes + (first + w) * address.word_stride];
        REPEAT(r, 4) run_words[(run + r) * BITS + first + w] = words[r];
    }
}

uint scales_shift(uint r) { return r % GROUP_SCALE_ROWS * (32 / GROUP_SCALE_ROWS); }

void load_quad(uint run, uint quad, uint group) {
    Address address = address_of(quad, group);
    uvec4 block_scales = uvec4(0);
    uvec2 group_scales = uvec2(0);
    if (HAS_BLOCK_SCALES && BLOCK_SCALE_ROWS == 1) block_scales = weight_vectors[address.block_scales];
    if (HAS_BLOCK_SCALES && BLOCK_SCALE_ROWS == 2) block_scales = weight_pairs[address.block_scales].xxyy;
    if (HAS_GROUP_SCALES && GROUP_SCALE_ROWS == 2) group_scales = weight_pairs[address.group_scales];
    if (HAS_GROUP_SCALES && GROUP_SCALE_ROWS == 4) group_scales = uvec2(weights[address.group_scales]);
    load_words(run, address, 0, STORED_BITS);
    REPEAT(r, 4) {
        run_block_scales[run + r] = block_scales[r];
        run_group_scales[run + r] = group_scales[r / 2];
        run_scales_shift[run + r] = scales_shift(r);
    }
}

void load_run(uint run, uint row, uint group) {
    Address address = address_of(row / 4, group);
    uint r = row % 4;
    run_block_scales[run] = run_group_scales[run] = 0;
    if (HAS_BLOCK_SCALES) run_block_scales[run] = weights[block_scales_word(address, r)];
    if (HAS_GROUP_SCALES) run_group_scales[run] = weights[group_scales_word(address, r)];
    run_scales_shift[run] = scales_shift(r);
    REPEAT(w, STORED_BITS) run_words[run * BITS + w] = weights[(address.codes + w * address.word_stride) * 4 + r];
}

void move_run(uint to, uint from) {
    REPEAT(w, STORED_BITS) run_words[to * BITS + w] = run_words[from * BITS + w];
    run_block_scales[to] = run_block_scales[from];
    run_group_scales[to] = run_group_scales[from];
    run_scales_shift[to] = run_scales_shift[from];
}

// Call this once for each loaded run, before its codes are read. It is not part of loading, as it would make a
// prefetch wait for memory.
void expand_run(uint run) {
    if (!HAS_CODE_TABLE) return;
    uvec4 planes;
    uint codes[8];
    REPEAT(w, 4) planes[w] = run_words[run * BITS + w % BITS];
    look_up(planes, p.zero, codes);
    REPEAT(w, 8) run_words[run * BITS + w % BITS] = codes[w];
}

// A weight is scale * (code - CODE_ZERO) - minimum.
const bool HAS_MINIMUM = FORMAT == Q2_K || FORMAT == Q4_K || FORMAT == Q5_K || SCALE_AND_MINIMUM;
const uint CODE_ZERO = HAS_MINIMUM || UNQUANTIZED ? 0 : 1u << (BITS - 1);
const uint SUBBLOCKS = FORMAT == Q2_K || FORMAT == Q3_K || FORMAT == Q6_K ? 2 : 1;  // in a run: each has its own scale

// (scale, minimum) of the run's sub-block `sub`.
vec2 scale_and_min(uint run, uint sub) {
    if (UNQUANTIZED) return vec2(1, 0);
    uint bits = run_group_scales[run] >> run_scales_shift[run];
    if (SCALE_ONLY) return vec2(unpack_fp16_exactly(bits).x, 0);
    vec2 factors = unpack_fp16_exactly(run_block_scales[run] >> (BLOCK_SCALE_ROWS == 2 ? run_scales_shift[run] : 0));
    if (SCALE_AND_MINIMUM) return factors * vec2(1, -1);
    if (FORMAT == Q2_K) return factors * vec2((bits >> (sub * 8)) & 15u, (bits >> (sub * 8 + 4)) & 15u);
    if (HAS_MINIMUM) return factors * vec2(bits & 255u, (bits >> 8) & 255u);
    return vec2(factors.x * bitfieldExtract(int(bits), int(sub * 8), 8), 0);
}

const uint CODE_MASK = UNQUANTIZED ? 0 : (1u << (BITS % 32)) - 1;

// ORs a pair that is kept in spare bits into `bits`.
uint insert_spare_pair(uint bits, uint run, uint pair) {
    REPEAT(w, UNQUANTIZED ? 0 : BITS) bits |= (run_words[run * BITS + w] >> spare_shift(pair, w)) & spare_mask(pair, w);
    return bits;
}

// Hides a constant from the compiler, to keep it in a register. Then (word & mask) | exponent can be one
// three-input instruction, such as NVIDIA's LOP3, which takes only one immediate.
uint in_register(uint bits) { return bits + p.zero; }

// code - CODE_ZERO as a float, or an unquantized weight. It avoids the slow integer conversion with a magic number: the
// code stays where it is, at bit `at`, and is ORed with the bits of 2^(23 - at), whose mantissa bit `at` is worth 1.
// Subtracting 2^(23 - at) then leaves the code.
float centered_code(uint run, uint column) {
    uint pair = column / 2;
    if (FORMAT == F32) return uintBitsToFloat(run_words[run * BITS + column % BITS]);
    if (FORMAT == F16) return unpackHalf2x16(run_words[run * BITS + pair % BITS])[column % 2];
    if (FORMAT == BF16) {
        uint halves = run_words[run * BITS + pair % BITS];
        return uintBitsToFloat(column % 2 == 0 ? halves << 16 : halves & 0xFFFF0000u);
    }
    bool whole = pair < WHOLE_PAIRS;
    uint word = whole ? run_words[run * BITS + pair / CODES_PER_HALF % BITS] : insert_spare_pair(0, run, pair);
    uint at = (whole ? pair % CODES_PER_HALF * BITS : 0) + column % 2 * 16;
    if (at + BITS > 23) {
        word >>= 16;
        at -= 16;
    }
    precise float code = uintBitsToFloat((word & (CODE_MASK << at)) | in_register((150 - at) << 23));
    code -= float((1u << (23 - at)) + CODE_ZERO);
    return code;
}

#endif
