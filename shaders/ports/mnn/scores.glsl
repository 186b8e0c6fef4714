// From dot products to masked scores. The shader declares mask_mode and mask_format, the sizes heads, mask_batch and
// mask_heads, and the push constants scale, softcap, hidden and diagonal.

const uint MASK_NONE = 0, MASK_ADD = 1, MASK_SET = 2, MASK_CAUSAL = 3;
const bool HAS_MASK = mask_mode == MASK_ADD || mask_mode == MASK_SET;

// A mask has one plane, or one per item; and for each of those one, or one per head.
uint mask_plane(uint head) {
    return head / psc(heads) % psc(mask_batch) * psc(mask_heads) + head % psc(mask_heads);
}

// Some drivers' tanh is NaN for large values, and loses digits for small ones.
vec4 steady_tanh(vec4 x) {
    vec4 decay = exp(-2.0 * min(abs(x), 20.0)), square = x * x;
    vec4 series = x + x * square * (-1.0 / 3 + square * (2.0 / 15 + square * (-17.0 / 315 + square * (62.0 / 2835))));
    return mix(series, sign(x) * (1.0 - decay) / (1.0 + decay), greaterThan(abs(x), vec4(0.25)));
}

// `mask_bits` counts where `covered`. Hiding selects rather than adds, so a hidden key may hold anything.
vec4 masked_scores(vec4 products, uvec4 mask_bits, bvec4 covered, uvec4 queries, uvec4 keys) {
    vec4 values = p.scale * products;
    if (p.softcap > 0.0) values = p.softcap * steady_tanh(values / p.softcap);
    bvec4 hide = bvec4(false);
    if (mask_mode == MASK_ADD) {
        vec4 addend = decode(mask_format, mask_bits);
        values += addend;
        hide = equal(floatBitsToUint(addend), uvec4(0xFF800000u));
    }
    if (mask_mode == MASK_SET) hide = equal(mask_bits | uvec4(not(covered)), uvec4(0));
    if (mask_mode == MASK_CAUSAL) hide = greaterThan(ivec4(keys), ivec4(queries) + p.diagonal);
    return mix(mix(values, vec4(p.hidden), lessThan(values, vec4(p.hidden))), vec4(p.hidden), hide);
}
