// Dequantizes runs to fp16 for the matrix units, a pair at a time, times p.weight_prescale to keep them in range.
//
// Codes become fp16 by a magic number: the lowest mantissa bit of 1024 is worth 1, so ORing a code in at bit s gives
// exactly 1024 + code × 2^s. Several codes of up to 5 bits fit in the 10-bit mantissa, so one shift of a word serves
// several pairs: the first has s = 0, the second s = BITS, and so on.
#ifndef VKATTN_LINEAR_RUNS_FP16
#define VKATTN_LINEAR_RUNS_FP16
#include "runs.glsl"

const uint FP16_1024 = 0x64006400u;  // in both halves
const uint CODES_PER_MANTISSA = UNQUANTIZED ? 1 : 10 / BITS;

// s: the mantissa bit at which insert_pair puts this pair.
uint mantissa_shift(uint pair) { return pair < WHOLE_PAIRS ? pair % CODES_PER_HALF % CODES_PER_MANTISSA * BITS : 0; }

// ORs a pair of codes into the mantissas of the two fp16 in `bits`.
uint insert_pair(uint bits, uint run, uint pair) {
    if (pair >= WHOLE_PAIRS) return insert_spare_pair(bits, run, pair);
    uint word = run_words[run * BITS + pair / CODES_PER_HALF % BITS] >>
                (pair % CODES_PER_HALF * BITS - mantissa_shift(pair));
    return bits | (word & both_halves(CODE_MASK << mantissa_shift(pair)));
}

// A weight is computed as scale * (code - zero) + residual, where the zero point `zero` is the code whose weight is
// nearest to 0. The subtraction is exact and the residual is small, so fp16's rounding error is relative to each
// weight. In scale * code - minimum it would be relative to the minimum.
struct Fp16Scales {
    uint scale_and_residual;  // two fp16
    uint offsets;  // two fp16: 1024 / 2^s + zero, for s = 0 and s = BITS
};

Fp16Scales fp16_scales(uint run, uint sub) {
    vec2 scales = scale_and_min(run, sub) * p.weight_prescale;
    float zero = CODE_ZERO;
    if (HAS_MINIMUM) zero = roundEven(clamp(scales.y / (scales.x + 1e-30), 0, CODE_MASK));
    return Fp16Scales(pack_nearest(FORMAT_FP16, vec2(scales.x, fma(zero, scales.x, -scales.y))),
                      packHalf2x16(vec2(1024, 1024 >> (BITS % 16)) + zero));
}

f16vec2 dequantize_pair(uint run, uint pair, Fp16Scales scales) {
    if (FORMAT == F16) return unpackFloat2x16(run_words[run * BITS + pair % BITS]);
    if (UNQUANTIZED) {
        vec2 values = vec2(centered_code(run, pair * 2), centered_code(run, pair * 2 + 1));
        return unpackFloat2x16(pack_nearest(FORMAT_FP16, values * p.weight_prescale));
    }
    uint s = mantissa_shift(pair);
    f16vec2 codes = unpackFloat2x16(insert_pair(in_register(FP16_1024), run, pair));
    f16vec2 offsets = unpackFloat2x16(scales.offsets), factors = unpackFloat2x16(scales.scale_and_residual);
    if (CODES_PER_MANTISSA > 2 && s > BITS) offsets.y -= float16_t((1024 >> (BITS % 16)) - (1024 >> s));
    precise f16vec2 centered = s == 0 ? codes - offsets.xx : fma(codes, f16vec2(1.0 / (1u << s)), -offsets.yy);
    return HAS_MINIMUM ? fma(centered, factors.xx, factors.yy) : centered * factors.xx;
}

#endif
