// Loads runs of weights (see layout.glsl) into registers and decodes them to fp32. The including shader defines RUNS,
// how many an invocation holds. `run`, `pair` and `column` must be constants once loops are unrolled, or the arrays
// below would spill.
#ifndef VKATTN_LINEAR_RUNS
#define VKATTN_LINEAR_RUNS
#include "fp16.glsl"
#include "layout.glsl"

layout(binding = 0) readonly buffer Weights { uint weights[]; };
layout(binding = 0) readonly buffer WeightPairs { uvec2 weight_pairs[]; };
layout(binding = 0) readonly buffer WeightVectors { uvec4 weight_vectors[]; };

uint run_words[RUNS * BITS];
uint run_block_scales[RUNS];
uint run_group_scales[RUNS];  // of two rows: the next array says where this run's 16 bits are
uint run_scales_shift[RUNS];

// load_words and load_quad fill the four runs from `run` on, one for each row of a quad.
void load_words(uint run, Address address, uint first, uint count) {
    REPEAT(w, count) {
        uvec4 words = weight_vectors[address.codes + (first + w) * address.word_stride];
        REPEAT(r, 4) run_words[(run + r) * BITS + first + w] = words[r];
    }
}

void load_quad(uint run, uint quad, uint group) {
    Address address = address_of(quad, group);
    uvec4 block_scales = uvec4(0);
    uvec2 group_scales = uvec2(0);
    if (HAS_BLOCK_SCALES) block_scales = weight_vectors[address.block_scales];
    if (HAS_GROUP_SCALES) group_scales = weight_pairs[address.group_scales];
    load_words(run, address, 0, BITS);
    REPEAT(r, 4) {
        run_block_scales[run + r] = block_scales[r];
        run_group_scales[run + r] = group_scales[r / 2];
        run_scales_shift[run + r] = r % 2 * 16;
    }
}

void load_run(uint run, uint row, uint group) {
    Address address = address_of(row / 4, group);
    uint r = row % 4;
    run_block_scales[run] = run_group_scales[run] = 0;
    if (HAS_BLOCK_SCALES) run_block_scales[run] = weights[address.block_scales * 4 + r];
    if (HAS_GROUP_SCALES) run_group_scales[run] = weights[address.group_scales * 2 + r / 2];
    run_scales_shift[run] = r % 2 * 16;
    REPEAT(w, BITS) run_words[run * BITS + w] = weights[(address.codes + w * address.word_stride) * 4 + r];
}

void move_run(uint to, uint from) {
    REPEAT(w, BITS) run_words[to * BITS + w] = run_words[from * BITS + w];
    run_block_scales[to] = run_block_scales[from];
    run_group_scales[to] = run_group_scales[from];
    run_scales_shift[to] = run_scales_shift[from];
}

// A weight is scale * (code - CODE_ZERO) - minimum.
const uint CODE_ZERO = FORMAT == Q6_K ? 32 : FORMAT == Q8_0 ? 128 : 0;
const bool HAS_MINIMUM = FORMAT == Q4_K || FORMAT == Q5_K || FORMAT == Q5_1;
const uint SUBBLOCKS = FORMAT == Q6_K ? 2 : 1;  // in a run: each has its own scale

// (scale, minimum) of the run's sub-block `sub`. This is all that differs between the formats once they are repacked.
vec2 scale_and_min(uint run, uint sub) {
    uint bits = run_group_scales[run] >> run_scales_shift[run];
    if (FORMAT == Q4_K || FORMAT == Q5_K) {
        return unpack_fp16_exactly(run_block_scales[run]) * vec2(bits & 255u, (bits >> 8) & 255u);
    }
    if (FORMAT == Q6_K) {
        return vec2(unpack_fp16_exactly(run_block_scales[run]).x * bitfieldExtract(int(bits), int(sub * 8), 8), 0);
    }
    if (FORMAT == Q5_1) return unpack_fp16_exactly(run_block_scales[run]) * vec2(1, -1);
    if (FORMAT == Q8_0) return vec2(unpack_fp16_exactly(bits).x, 0);
    return vec2(1, 0);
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
