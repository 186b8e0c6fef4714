#version 450
// Writes everything that attention adds to a block of scores as one fp32 array, with -inf where a key is hidden.
// It is bound by memory, so the options are pushed and one pipeline serves them all.
#include "elements.glsl"
#include "softmax.glsl"

const uint ABSENT = 0xFFFFFFFFu;

layout(push_constant) uniform Push {
    uint first_group;
    uint items, heads, queries, keys;
    uint kv_len;  // the call's, of which the block has the first `keys`
    uint mask_format, mask_offset, mask_stride0, mask_stride1, mask_stride2, mask_stride3;
    uint bias_format, bias_offset, bias_stride0, bias_stride1, bias_stride2, bias_stride3;
    uint has_slopes, slopes_offset, has_kv_lens, kv_lens_offset, has_q_offsets, q_offsets_offset;
    uint from_last_key;  // `origin` counts from the item's key count, and not from 0
    int origin;          // the position of the call's first query
    uint first_query;
    uint left, right;  // how far behind and ahead of itself a query sees
} p;

#include "../../ports/mnn/grid.glsl"

layout(binding = 0) readonly buffer Mask { uint mask[]; };
layout(binding = 1) readonly buffer Bias { uint bias[]; };
layout(binding = 2) readonly buffer Slopes { float slopes[]; };
layout(binding = 3) readonly buffer KvLens { int kv_lens[]; };
layout(binding = 4) readonly buffer QOffsets { int q_offsets[]; };
layout(binding = 5) writeonly buffer Result { uint result[]; };

uint index_in(uvec4 place, uvec4 strides) {
    uvec4 steps = place * strides;
    return steps.x + steps.y + steps.z + steps.w;
}

void main() {
    uint index = invocation_index();
    uvec3 inner = grid_coords(index, p.keys, p.queries);
    uint key = inner.x, query = inner.y, head = inner.z % p.heads, item = inner.z / p.heads;
    if (item >= p.items) return;
    uvec4 place = uvec4(item, head, query, key);

    int key_count = p.has_kv_lens != 0 ? clamp(kv_lens[p.kv_lens_offset + item], 0, int(p.kv_len)) : int(p.kv_len);
    int origin = p.origin + (p.from_last_key != 0 ? key_count : 0);
    // The bound is problem.glsl's MAX_POSITION.
    if (p.has_q_offsets != 0) origin = clamp(q_offsets[p.q_offsets_offset + item], -1 << 29, 1 << 29);
    // Unsigned, so that no origin overflows it.
    int lead = int(key) - int(p.first_query + query);
    uint gap = uint(max(lead, origin)) - uint(min(lead, origin));
    bool hidden = int(key) >= key_count || gap > (lead > origin ? p.right : p.left);

    vec2 terms = vec2(0.0);
    uint at = p.mask_offset + index_in(place, uvec4(p.mask_stride0, p.mask_stride1, p.mask_stride2, p.mask_stride3));
    if (p.mask_format == FORMAT_BOOL) hidden = hidden || ((mask[at >> 2] >> ((at & 3u) * 8)) & 0xFFu) == 0;
    else if (p.mask_format != ABSENT) terms.x = LOAD_ELEMENT(mask, p.mask_format, at);
    at = p.bias_offset + index_in(place, uvec4(p.bias_stride0, p.bias_stride1, p.bias_stride2, p.bias_stride3));
    if (p.bias_format != ABSENT) terms.y = LOAD_ELEMENT(bias, p.bias_format, at);
    hidden = hidden || any(lessThan(terms, vec2(LOWEST)));

    float slope = p.has_slopes != 0 ? bounded_slope(slopes[p.slopes_offset + head]) : 0.0;
    float total = add_terms(add_terms(terms.x, terms.y), -slope * float(gap));
    result[index] = floatBitsToUint(hidden ? HIDDEN : total);
}
