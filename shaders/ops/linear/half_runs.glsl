// Decodes runs to fp16 for the matrix units, two weights per operation, times p.weight_gain to keep them in range.
#ifndef VKATTN_QUANT_HALF_RUNS
#define VKATTN_QUANT_HALF_RUNS
#include "runs.glsl"

const uint HALF_BASE = 0x64006400u;  // 1024 twice: the lowest bit of its mantissa is worth 1
const uint MANTISSA_FIELDS = PLAIN ? 1 : 10 / BITS;  // codes that one shift brings into an fp16 mantissa

// The bit of the mantissa at which `with_pair` puts a pair.
uint pair_place(uint pair) { return pair < WHOLE_PAIRS ? pair % FIELDS % MANTISSA_FIELDS * BITS : 0; }

// ORs a pair of codes into the mantissas of two fp16.
uint with_pair(uint bits, uint run, uint pair) {
    if (pair >= WHOLE_PAIRS) return with_spare_pair(bits, run, pair);
    uint word = run_words[run * BITS + pair / FIELDS % BITS] >> (pair % FIELDS * BITS - pair_place(pair));
    return bits | (word & both_halves(CODE_MASK << pair_place(pair)));
}

// A weight is scale * (code - zero) + rest, where zero is the code of the weight nearest to 0. The subtraction is exact
// and the rest is small, so each weight's error is relative to itself and not to the run's minimum.
struct HalfScales {
    uint scale_and_rest;
    uint offsets;  // what to take from 1024 + code, for a code low in the mantissa and for one higher up
};

HalfScales half_scales(uint run, uint span) {
    vec2 scales = span_scales(run, span) * p.weight_gain;
    float zero = CODE_CENTER;
    if (HAS_MINIMUM) zero = roundEven(clamp(scales.y / (scales.x + 1e-30), 0, CODE_MASK));
    return HalfScales(nearest_pair(FORMAT_FP16, vec2(scales.x, fma(zero, scales.x, -scales.y))),
                      packHalf2x16(vec2(1024, 1024 >> (BITS % 16)) + zero));
}

f16vec2 half_pair(uint run, uint pair, HalfScales scales) {
    if (FORMAT == F16) return unpackFloat2x16(run_words[run * BITS + pair % BITS]);
    if (FORMAT == F32) {
        vec2 values = vec2(centered_code(run, pair * 2), centered_code(run, pair * 2 + 1));
        return unpackFloat2x16(nearest_pair(FORMAT_FP16, values * p.weight_gain));
    }
    uint at = pair_place(pair);
    f16vec2 codes = unpackFloat2x16(with_pair(in_register(HALF_BASE), run, pair));
    f16vec2 offsets = unpackFloat2x16(scales.offsets), factors = unpackFloat2x16(scales.scale_and_rest);
    precise f16vec2 steps = at == 0 ? codes - offsets.xx : fma(codes, f16vec2(1.0 / (1u << at)), -offsets.yy);
    return HAS_MINIMUM ? fma(steps, factors.xx, factors.yy) : steps * factors.xx;
}

#endif
