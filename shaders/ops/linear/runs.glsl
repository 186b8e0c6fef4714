// Loads runs of weights into registers and decodes them. The including shader defines RUNS, how many it holds.
// `run` and the positions within it must be constants once loops are unrolled.
#ifndef VKATTN_QUANT_RUNS
#define VKATTN_QUANT_RUNS
#include "halves.glsl"
#include "layout.glsl"

layout(binding = 0) readonly buffer Weights { uint weights[]; };
layout(binding = 0) readonly buffer WeightPairs { uvec2 weight_pairs[]; };
layout(binding = 0) readonly buffer WeightVectors { uvec4 weight_vectors[]; };

uint run_words[RUNS * BITS];
uint run_coarse[RUNS];
uint run_fine[RUNS];  // two rows' worth
uint run_fine_shift[RUNS];

// These two fill four runs, from `run` on.
void load_words(uint run, Place place, uint first, uint count) {
    REPEAT(w, count) {
        uvec4 words = weight_vectors[place.codes + (first + w) * place.word_stride];
        REPEAT(r, 4) run_words[(run + r) * BITS + first + w] = words[r];
    }
}

void load_quad(uint run, uint quad, uint group) {
    Place place = place_of(quad, group);
    uvec4 coarse = uvec4(0);
    uvec2 fine = uvec2(0);
    if (HAS_COARSE) coarse = weight_vectors[place.coarse];
    if (HAS_FINE) fine = weight_pairs[place.fine];
    load_words(run, place, 0, BITS);
    REPEAT(r, 4) {
        run_coarse[run + r] = coarse[r];
        run_fine[run + r] = fine[r / 2];
        run_fine_shift[run + r] = r % 2 * 16;
    }
}

void load_run(uint run, uint row, uint group) {
    Place place = place_of(row / 4, group);
    uint r = row % 4;
    run_coarse[run] = run_fine[run] = 0;
    if (HAS_COARSE) run_coarse[run] = weights[place.coarse * 4 + r];
    if (HAS_FINE) run_fine[run] = weights[place.fine * 2 + r / 2];
    run_fine_shift[run] = r % 2 * 16;
    REPEAT(w, BITS) run_words[run * BITS + w] = weights[(place.codes + w * place.word_stride) * 4 + r];
}

void move_run(uint to, uint from) {
    REPEAT(w, BITS) run_words[to * BITS + w] = run_words[from * BITS + w];
    run_coarse[to] = run_coarse[from];
    run_fine[to] = run_fine[from];
    run_fine_shift[to] = run_fine_shift[from];
}

// A weight is scale * (code - CODE_CENTER) - minimum.
const uint CODE_CENTER = FORMAT == Q6_K ? 32 : FORMAT == Q8_0 ? 128 : 0;
const bool HAS_MINIMUM = FORMAT == Q4_K || FORMAT == Q5_K || FORMAT == Q5_1;
const uint SPANS = FORMAT == Q6_K ? 2 : 1;  // stretches of a run with a scale of their own

// The formats: (scale, minimum) of one span.
vec2 span_scales(uint run, uint span) {
    uint fine = run_fine[run] >> run_fine_shift[run];
    if (FORMAT == Q4_K || FORMAT == Q5_K) return exact_halves(run_coarse[run]) * vec2(fine & 255u, (fine >> 8) & 255u);
    if (FORMAT == Q6_K) return vec2(exact_halves(run_coarse[run]).x * bitfieldExtract(int(fine), int(span * 8), 8), 0);
    if (FORMAT == Q5_1) return exact_halves(run_coarse[run]) * vec2(1, -1);
    if (FORMAT == Q8_0) return vec2(exact_halves(fine).x, 0);
    return vec2(1, 0);
}

const uint CODE_MASK = PLAIN ? 0 : (1u << (BITS % 32)) - 1;

// ORs a pair that is kept in spare bits into `bits`.
uint with_spare_pair(uint bits, uint run, uint pair) {
    REPEAT(w, PLAIN ? 0 : BITS) bits |= (run_words[run * BITS + w] >> spare_shift(pair, w)) & spare_mask(pair, w);
    return bits;
}

// Keeps a constant in a register, so that masking a code and giving it an exponent make one instruction.
uint in_register(uint bits) { return bits + p.zero; }

// code - CODE_CENTER, or a plain weight. A masked code is a float once an exponent makes its lowest bit worth 1.
float centered_code(uint run, uint column) {
    uint pair = column / 2;
    if (FORMAT == F32) return uintBitsToFloat(run_words[run * BITS + column % BITS]);
    if (FORMAT == F16) return unpackHalf2x16(run_words[run * BITS + pair % BITS])[column % 2];
    bool whole = pair < WHOLE_PAIRS;
    uint word = whole ? run_words[run * BITS + pair / FIELDS % BITS] : with_spare_pair(0, run, pair);
    uint at = (whole ? pair % FIELDS * BITS : 0) + column % 2 * 16;
    if (at + BITS > 23) {
        word >>= 16;
        at -= 16;
    }
    precise float code = uintBitsToFloat((word & (CODE_MASK << at)) | in_register((150 - at) << 23));
    code -= float((1u << (23 - at)) + CODE_CENTER);
    return code;
}

#endif
