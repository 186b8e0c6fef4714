// From dot products to masked scores. The shader declares mask_mode and mask_format, the sizes heads, mask_batch and
// mask_heads, and the push constants scale, softcap, hidden and diagonal.
#include "softcap.glsl"

const uint MASK_NONE = 0, MASK_ADD = 1, MASK_SET = 2, MASK_CAUSAL = 3;
const bool HAS_MASK = mask_mode == MASK_ADD || mask_mode == MASK_SET;

// The mask is [mask_batch, mask_heads] planes, and an axis of 1 broadcasts. `head` counts the heads of all items.
uint mask_plane(uint head) {
    return head / psc(heads) % psc(mask_batch) * psc(mask_heads) + head % psc(mask_heads);
}

// `covered` says which keys the mask has entries for. A hidden key's score is replaced, not added to, so it may be NaN.
vec4 masked_scores(vec4 products, uvec4 mask_bits, bvec4 covered, uvec4 queries, uvec4 keys) {
    vec4 values = p.scale * products;
    if (p.softcap > 0.0) {
        values = vec4(softcapped(values.x, p.softcap), softcapped(values.y, p.softcap),
                      softcapped(values.z, p.softcap), softcapped(values.w, p.softcap));
    }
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
