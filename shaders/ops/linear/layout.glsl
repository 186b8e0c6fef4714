// How weights lie on the device. kernels/quant/formats.py holds the same sizes.
//
// A run is the 32 weights of one row in one group of columns. A quad is 4 rows, a band is BAND_QUADS quads, and a slab
// is 4 groups. The last band and the last slab are as small as they can be. Each band holds, in 16-byte vectors:
//   codes   [slab, word, quad, group]: one word of each of the quad's four runs, which have BITS words each
//   coarse  [block, quad]: each row's fp16 scale and minimum
//   fine    [slab, quad, group], in half vectors: 16 bits of each row's scales
// Each half of a code word holds whole codes, even columns in the low half and odd ones in the high half, so that one
// mask extracts a pair. The bits left over at the top of the halves, read from word to word, are the last pairs.
#ifndef VKATTN_QUANT_LAYOUT
#define VKATTN_QUANT_LAYOUT
#include "common.glsl"

const uint Q4_K = 0, Q5_K = 1, Q6_K = 2, Q5_1 = 3, Q8_0 = 4, F16 = 5, F32 = 6;
layout(constant_id = LAYOUT_ID) const uint FORMAT = Q5_K;
layout(constant_id = LAYOUT_ID + 1) const uint groups = 0;  // in a row
layout(constant_id = LAYOUT_ID + 2) const uint BAND_QUADS = 1;
layout(constant_id = LAYOUT_ID + 3) const bool WHOLE_BANDS = false;

const uint BITS =
    FORMAT == Q4_K ? 4 : FORMAT == Q6_K ? 6 : FORMAT == Q8_0 ? 8 : FORMAT == F16 ? 16 : FORMAT == F32 ? 32 : 5;
const bool PLAIN = FORMAT >= F16;
const bool HAS_COARSE = FORMAT <= Q5_1;
const bool HAS_FINE = FORMAT <= Q6_K || FORMAT == Q8_0;
const uint BLOCK_GROUPS = FORMAT <= Q6_K ? 8 : 1;
const uint SLAB_GROUPS = 4;

const uint FIELDS = PLAIN ? 1 : 16 / BITS;  // whole codes in half a word
const uint SPARE_BITS = PLAIN ? 0 : 16 - FIELDS * BITS;
const uint WHOLE_PAIRS = FIELDS * BITS;

// The vectors that one quad has before its coarse scales, before its fine scales, and in all.
uint coarse_start() { return psc(groups) * BITS; }
uint fine_start() { return coarse_start() + uint(HAS_COARSE) * (psc(groups) / BLOCK_GROUPS); }
uint quad_vectors() { return fine_start() + uint(HAS_FINE) * CEIL_DIV(psc(groups), 2); }

// Where a quad's runs of one group are.
struct Place {
    uint codes, word_stride, coarse;  // in vectors
    uint fine;  // in half vectors
};

Place place_of(uint quad, uint group) {
    uint q = quad % BAND_QUADS, g = group % SLAB_GROUPS, band = quad - q, slab = group - g;
    uint height = mix(min(BAND_QUADS, CEIL_DIV(p.rows, 4) - band), BAND_QUADS, WHOLE_BANDS);
    uint width = mix(min(SLAB_GROUPS, psc(groups) - slab), SLAB_GROUPS, psc(groups) % SLAB_GROUPS == 0);
    uint start = p.weights_offset / 4 + band * quad_vectors(), within = q * width + g;
    return Place(start + slab * BITS * height + within, width * height,
                 start + (coarse_start() + group / BLOCK_GROUPS) * height + q,
                 (start + fine_start() * height) * 2 + slab * height + within);
}

uint both_halves(uint bits) { return bits * 0x10001u; }

// Which bits of a pair past WHOLE_PAIRS are kept in `word`, and how far above their own place.
uint spare_mask(uint pair, uint word) {
    int first = int(word * SPARE_BITS) - int((pair - WHOLE_PAIRS) * BITS);
    int low = clamp(first, 0, int(BITS)), high = clamp(first + int(SPARE_BITS), 0, int(BITS));
    return both_halves((1u << high) - (1u << low));
}
uint spare_shift(uint pair, uint word) { return (WHOLE_PAIRS + (pair - WHOLE_PAIRS) * BITS - word * SPARE_BITS) & 31u; }

#endif
