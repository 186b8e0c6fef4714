// The one layout that every weight format is repacked into. vkattn/ops/linear/formats.py holds the same sizes.
//
//   code   a quantized weight: an integer of BITS bits, stored in STORED_BITS
//   group  32 adjacent columns           block  BLOCK_GROUPS groups: GGUF's (super-)block
//   slab   4 adjacent groups             run    the 32 weights of one row in one group, in STORED_BITS words
//   quad   4 adjacent rows               band   BAND_QUADS quads, interleaved so that a subgroup's loads coalesce
//
// The last band and the last slab are as small as they can be. Each band holds, in 16-byte vectors:
//   codes         [slab, word, quad, group]: one word of each of the quad's four runs
//   block scales  [block, quad]: each row's fp16 scale and minimum (ggml's d and dmin); for Q3_K, the scale alone
//   group scales  [slab, quad, group]: 16 bits a row, for a K-quant's integer scales or the fp16 scale of a block that
//                 is one group; for IQ4_XS, 8 bits a row
//
// A pair is the codes of an even column and the next. They lie at the same bits of a word's low and high 16-bit
// halves, so that one mask extracts both. Codes of 3, 5 and 6 bits leave SPARE_BITS at the top of each half: joined
// from word to word, those hold the run's last pairs. The IQ4 formats store indices instead: see code_table.glsl.
#ifndef VKATTN_LINEAR_LAYOUT
#define VKATTN_LINEAR_LAYOUT
#include "common.glsl"

const uint Q4_K = 0, Q5_K = 1, Q6_K = 2, Q5_1 = 3, Q8_0 = 4, F16 = 5, F32 = 6, BF16 = 7;
const uint Q4_0 = 8, Q4_1 = 9, Q5_0 = 10, Q2_K = 11, Q3_K = 12, IQ4_NL = 13, IQ4_XS = 14;
layout(constant_id = LAYOUT_ID) const uint FORMAT = Q5_K;
layout(constant_id = LAYOUT_ID + 1) const uint groups = 0;  // in a row
layout(constant_id = LAYOUT_ID + 2) const uint BAND_QUADS = 1;
layout(constant_id = LAYOUT_ID + 3) const bool WHOLE_BANDS = false;  // the last band is full

const bool UNQUANTIZED = FORMAT == F16 || FORMAT == BF16 || FORMAT == F32;
const bool HAS_CODE_TABLE = FORMAT == IQ4_NL || FORMAT == IQ4_XS;
const uint BITS = FORMAT == Q2_K                                       ? 2
                  : FORMAT == Q3_K                                     ? 3
                  : FORMAT == Q4_K || FORMAT == Q4_0 || FORMAT == Q4_1 ? 4
                  : FORMAT == Q5_K || FORMAT == Q5_0 || FORMAT == Q5_1 ? 5
                  : FORMAT == Q6_K                                     ? 6
                  : FORMAT == Q8_0 || HAS_CODE_TABLE                   ? 8
                  : FORMAT == F32                                      ? 32
                                                                       : 16;
const uint STORED_BITS = HAS_CODE_TABLE ? 4 : BITS;

// A block is eight groups; or one, with a scale and a minimum; or one, with only a scale.
const bool SUPER_BLOCKS =
    FORMAT == Q2_K || FORMAT == Q3_K || FORMAT == Q4_K || FORMAT == Q5_K || FORMAT == Q6_K || FORMAT == IQ4_XS;
const bool SCALE_AND_MINIMUM = FORMAT == Q4_1 || FORMAT == Q5_1;
const bool SCALE_ONLY = FORMAT == Q4_0 || FORMAT == Q5_0 || FORMAT == Q8_0 || FORMAT == IQ4_NL;
const bool HAS_BLOCK_SCALES = SUPER_BLOCKS || SCALE_AND_MINIMUM;
const bool HAS_GROUP_SCALES = SUPER_BLOCKS || SCALE_ONLY;
const uint BLOCK_SCALE_ROWS = FORMAT == Q3_K ? 2 : 1;  // the rows whose block scales share a word
const uint GROUP_SCALE_ROWS = FORMAT == IQ4_XS ? 4 : 2;  // likewise
const uint BLOCK_GROUPS = SUPER_BLOCKS ? 8 : 1;
const uint SLAB_GROUPS = 4;

const uint CODES_PER_HALF = UNQUANTIZED ? 1 : 16 / BITS;  // in 16 bits of a word
const uint SPARE_BITS = UNQUANTIZED ? 0 : 16 - CODES_PER_HALF * BITS;
const uint WHOLE_PAIRS = CODES_PER_HALF * BITS;  // of a run's 16, those that are not in spare bits

// The vectors that one quad has before its block scales, before its group scales, and in all.
uint block_scales_start() { return psc(groups) * STORED_BITS; }
uint group_scales_start() {
    return block_scales_start() + uint(HAS_BLOCK_SCALES) * CEIL_DIV(psc(groups) / BLOCK_GROUPS, BLOCK_SCALE_ROWS);
}
uint quad_vectors() { return group_scales_start() + uint(HAS_GROUP_SCALES) * CEIL_DIV(psc(groups), GROUP_SCALE_ROWS); }

// Where a quad's runs of one group are.
struct Address {
    uint codes, word_stride;  // in vectors
    uint block_scales, group_scales;  // in units of a quad's scales: 16, 8 or 4 bytes
};

Address address_of(uint quad, uint group) {
    uint q = quad % BAND_QUADS, g = group % SLAB_GROUPS, band = quad - q, slab = group - g;
    uint height = mix(min(BAND_QUADS, CEIL_DIV(p.rows, 4) - band), BAND_QUADS, WHOLE_BANDS);
    uint width = mix(min(SLAB_GROUPS, psc(groups) - slab), SLAB_GROUPS, psc(groups) % SLAB_GROUPS == 0);
    uint start = p.weights_offset / 4 + band * quad_vectors(), within = q * width + g;
    uint block = block_scales_start() * BLOCK_SCALE_ROWS + group / BLOCK_GROUPS;
    return Address(start + slab * STORED_BITS * height + within, width * height,
                   start * BLOCK_SCALE_ROWS + block * height + q,
                   (start + group_scales_start() * height) * GROUP_SCALE_ROWS + slab * height + within);
}

// The words that hold the scales of a quad's row `r`.
uint block_scales_word(Address address, uint r) {
    return address.block_scales * (4 / BLOCK_SCALE_ROWS) + r / BLOCK_SCALE_ROWS;
}
uint group_scales_word(Address address, uint r) {
    return address.group_scales * (4 / GROUP_SCALE_ROWS) + r / GROUP_SCALE_ROWS;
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
