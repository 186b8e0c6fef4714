// From the product q·k to a score: scale, score_mod, softcap, bias, masks and ALiBi. Include problem.glsl first.
#include "score_mod.glsl"

const bool HAS_MASK = MASK_FORMAT != FORMAT_NONE;
const bool HAS_BIAS = BIAS_FORMAT != FORMAT_NONE;
const bool HAS_ALIBI = PLACE_OF(TABLE_SLOPES) != ABSENT;
// Without these, the score of a visible key is just the scaled product.
bool has_score_terms() { return HAS_SCORE_MOD || HAS_SOFTCAP || HAS_ALIBI || HAS_BIAS; }
// With these, nothing tells ahead of time whether a tile hides keys.
bool masks_every_tile() { return PART_OF_POOL || (HAS_MASK && MASK_KIND == MASK_UNKNOWN); }

// What a row's scores have in common.
struct RowTerms {
    Row row;
    ivec2 visible;
    int position;
    float offset, slope;
    uint mask_start, bias_start;
    uvec2 shown;  // a mask_mod's bits, once `in_span` has set them
};

uint start_in(uvec4 strides, Row row) { return row.item * strides.x + row.head * strides.y + row.query * strides.z; }

RowTerms terms_of(Row row) {
    float slope = HAS_ALIBI ? table_float(TABLE_SLOPES, row.item * parameters.slopes_batch + row.head) : 0;
    return RowTerms(row, visible_keys(row), position_of(row), offsets_each_score() ? score_offset(row) : 0,
                    HAS_ALIBI ? bounded_slope(slope) : 0,
                    HAS_MASK ? p.side0_offset + start_in(parameters.mask_strides, row) : 0,
                    HAS_BIAS ? p.side1_offset + start_in(parameters.bias_strides, row) : 0, uvec2(0));
}

// The terms for the keys that share a span with this one.
RowTerms in_span(RowTerms terms, int key_index) {
    if (has_mask_bits()) terms.shown = mask_bits(terms.row, key_index);
    return terms;
}

// The mask as a term of the score.
float mask_term(uint start, int key_index) {
    uint index = start + uint(min(key_index, key_count - 1)) * parameters.mask_strides.w;
    if (MASK_FORMAT == FORMAT_BOOL) return LOAD_BOOL(side0, index) ? 0 : HIDDEN;
    return LOAD_ELEMENT(side0, MASK_FORMAT, index);
}

// Not to be fused with the subtraction of row_max: for huge scores the rounding error alone would overflow exp.
float scaled(float product) {
    precise float score = product * p.scale;
    return score;
}

// A third of the work of `softcapped`, and off by up to 2⁻²² of the cap. Where that is low, 16-bit results hide it.
float low_softcapped(float score) { return p.softcap - 2 * p.softcap / (exp2(score * (2 * LOG2_E / p.softcap)) + 1); }

float bias_of(RowTerms terms, int key_index, bool masked) {
    uint index = uint(masked ? min(key_index, key_count - 1) : key_index);
    return HAS_BIAS ? LOAD_ELEMENT(side1, BIAS_FORMAT, terms.bias_start + index * parameters.bias_strides.w) : 0;
}

// A tile is not `masked` if it is known to be open, and all its keys to be visible.
float biased_score(float product, float bias, RowTerms terms, int key_index, bool masked) {
    float score = scaled(product);
    bool hidden = key_index >= terms.visible.y || (HAS_LEFT_BOUND && key_index < terms.visible.x);
    hidden = masked && (hidden || (has_mask_bits() && !is_shown(terms.shown, key_index)));
    if (offsets_each_score()) score += terms.offset;
    score = score_mod(score, terms.row, key_index);
    if (HAS_SOFTCAP) {
#ifdef SCORE_MOD
        hidden = hidden || score < LOWEST;  // the cap would make −∞ finite
#endif
        precise float capped = SOFTCAP == LOW_SOFTCAP ? low_softcapped(score) : softcapped(score, p.softcap);
        score = capped;
    }
    bool has_float_mask = masked && HAS_MASK && MASK_FORMAT != FORMAT_BOOL;
    float mask = 0;
    if (HAS_BIAS) hidden = hidden || bias < LOWEST;
    if (masked && HAS_MASK) {
        mask = mask_term(terms.mask_start, key_index);
        hidden = hidden || mask < LOWEST;
    }
    if (HAS_BIAS && has_float_mask) score += add_terms(bias, mask);
    else if (HAS_BIAS) score += bias;
    else if (has_float_mask) score += mask;
    if (HAS_ALIBI) score -= terms.slope * float(abs(terms.position - key_index));
    if (PART_OF_POOL) hidden = hidden || !is_bound(min(key_index, key_count - 1));
    return hidden ? HIDDEN : score;
}

float score_of(float product, RowTerms terms, int key_index, bool masked) {
    return biased_score(product, bias_of(terms, key_index, masked), terms, key_index, masked);
}

// Whether all the tile's keys are visible to the rows `first` to `last`.
bool tile_is_visible(uint first, uint last, int tile) {
    return tile + int(TILE_KEYS) <= visible_keys(row_at(first)).y && tile >= visible_keys(row_at(last)).x;
}
