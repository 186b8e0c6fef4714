// The one layout that every weight format is repacked into. vkattn/ops/linear/formats.py holds the same sizes.
//
//   code   a quantized weight: an integer of BITS bits
//   group  32 adjacent columns           block  BLOCK_GROUPS groups: GGUF's (super-)block
//   slab   4 adjacent groups             run    the 32 weights of one row in one group, in BITS words
//   quad   4 adjacent rows               band   BAND_QUADS quads, interleaved so that a subgroup's loads coalesce
//
// The last band and the last slab are as small as they can be. Each band holds, in 16-byte vectors:
//   codes         [slab, word, quad, group]: one word of each of the quad's four runs
//   block scales  [block, quad]: each row's fp16 scale and minimum (ggml's d and dmin)
//   group scales  [slab, quad, group], in 8 bytes: 16 bits a row, for a K-quant's integer scales or Q8_0's fp16 scale
//
// A pair is the codes of an even column and the next. They lie at the same bits of a word's low and high 16-bit
// halves, so that one mask extracts both. Codes of 5 and 6 bits leave SPARE_BITS at the top of each half: joined from
// word to word, those hold the run's last pairs.
#ifndef VKATTN_LINEAR_LAYOUT
#define VKATTN_LINEAR_LAYOUT
#include "common.glsl"

const uint Q4_K = 0, Q5_K = 1, Q6_K = 2, Q5_1 = 3, Q8_0 = 4, F16 = 5, F32 = 6;
layout(constant_id = LAYOUT_ID) const uint FORMAT = Q5_K;
layout(constant_id = LAYOUT_ID + 1) const uint groups = 0;  // in a row
layout(constant_id = LAYOUT_ID + 2) const uint BAND_QUADS = 1;
layout(constant_id = LAYOUT_ID + 3) const bool WHOLE_BANDS = false;  // the last band is full

const uint BITS =
    FORMAT == Q4_K ? 4 : FORMAT == Q6_K ? 6 : FORMAT == Q8_0 ? 8 : FORMAT == F16 ? 16 : FORMAT == F32 ? 32 : 5;
const bool UNQUANTIZED = FORMAT >= F16;
const bool HAS_BLOCK_SCALES = FORMAT <= Q5_1;
const bool HAS_GROUP_SCALES = FORMAT <= Q6_K || FORMAT == Q8_0;
const uint BLOCK_GROUPS = FORMAT <= Q6_K ? 8 : 1;
const uint SLAB_GROUPS = 4;

const uint CODES_PER_HALF = UNQUANTIZED ? 1 : 16 / BITS;  // in 16 bits of a word
const uint SPARE_BITS = UNQUANTIZED ? 0 : 16 - CODES_PER_HALF * BITS;
const uint WHOLE_PAIRS = CODES_PER_HALF * BITS;  // of a run's 16, those that are not in spare bits

// The vectors that one quad has before its block scales, before its group scales, and in all.
uint block_scales_start() { return psc(groups) * BITS; }
uint group_scales_start() { return block_scales_start() + uint(HAS_BLOCK_SCALES) * (psc(groups) / BLOCK_GROUPS); }
uint quad_vectors() { return group_scales_start() + uint(HAS_GROUP_SCALES) * CEIL_DIV(psc(groups), 2); }

// Where a quad's runs of one group are.
struct Address {
    uint codes, word_stride, block_scales;  // in vectors
    uint group_scales;  // in units of 8 bytes
};

Address address_of(uint quad, uint group) {
    uint q = quad % BAND_QUADS, g = group % SLAB_GROUPS, band = quad - q, slab = group - g;
    uint height = mix(min(BAND_QUADS, CEIL_DIV(p.rows, 4) - band), BAND_QUADS, WHOLE_BANDS);
    uint width = mix(min(SLAB_GROUPS, psc(groups) - slab), SLAB_GROUPS, psc(groups) % SLAB_GROUPS == 0);
    uint start = p.weights_offset / 4 + band * quad_vectors(), within = q * width + g;
    return Address(start + slab * BITS * height + within, width * height,
                   start + (block_scales_start() + group / BLOCK_GROUPS) * height + q,
                   (start + group_scales_start() * height) * 2 + slab * height + within);
}

uint both_halves(uint bits) { return bits * 0x10001u; }

// For a pair in spare bits: which of its bits the run's word `word` holds, and how far left they are shifted there.
uint spare_mask(uint pair, uint word) {
    int first = int(word * SPARE_BITS) - int((pair - WHOLE_PAIRS) * BITS);
    int low = clamp(first, 0, int(BITS)), high = clamp(first + int(SPARE_BITS), 0, int(BITS));
    return both_halves((1u << high) - (1u << low));
}
uint spare_shift(uint pair, uint word) { return (WHOLE_PAIRS + (pair - WHOLE_PAIRS) * BITS - word * SPARE_BITS) & 31u; }

#endif
