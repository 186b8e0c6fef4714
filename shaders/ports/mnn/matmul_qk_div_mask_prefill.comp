#version 450
// MNN's matmul_qk_div_mask_prefill: masked scores, key-major. An invocation makes 4 keys by 4 queries.
#include "tiles.glsl"

SIZE(0, batch);
SIZE(1, heads);
SIZE(2, group_size);
SIZE(3, head_dim);
SIZE(4, q_len);
SIZE(5, kv_len);
SIZE(6, max_len);
SIZE(7, mask_batch);
SIZE(8, mask_heads);
SIZE(9, mask_len);
layout(constant_id = 10) const uint query_format = FORMAT_FP32;
layout(constant_id = 11) const uint key_format = FORMAT_FP32;
layout(constant_id = 12) const uint mask_format = FORMAT_FP32;
layout(constant_id = 13) const uint scores_format = FORMAT_FP32;
layout(constant_id = 14) const uint mask_mode = 0;
layout(constant_id = 15) const bool aligned = false;  // 4 divides max_len

layout(push_constant) uniform Push {
    uint first_group;
    uint batch, heads, group_size, head_dim, q_len, kv_len, max_len, mask_batch, mask_heads, mask_len;
    float scale, softcap, hidden;
    int diagonal;  // the last key that query 0 sees, if causal
} p;

#define THREADS_ID 16
#include "grid.glsl"
#include "scores.glsl"
#include "storable.glsl"

INPUT(0, query_t, query_format)
INPUT(1, key_cache, key_format)
INPUT(2, mask_t, mask_format)
OUTPUT(3, scores, scores_format)

#define Sum mat4
const uint PARTS = 1, unroll = 4;
uint query, key, head;

void add_terms(uint channel, inout Sum sums[PARTS]) {
    mat4 queries = load_tile_query_t(plane(head, psc(head_dim), padded(psc(q_len)), true), channel, query);
    mat4 keys = load_tile_key_cache(plane(head / psc(group_size), psc(head_dim), psc(max_len), aligned), channel, key);
    sums[0] += queries * transpose(keys);
}

#include "sum.glsl"

void main() {
    uint columns = padded(psc(q_len));
    uvec3 coords = grid_coords(sum_index(), columns / 4, quads(psc(kv_len)));
    query = coords.x * 4, key = coords.y * 4, head = coords.z;
    Sum products[PARTS];
    if (!sum_terms(psc(head_dim), head < psc(batch) * psc(heads), products)) return;

    Matrix mask = plane(mask_plane(head), padded(psc(mask_len)), columns, true);
    EACH(i, 4) {
        // The mask covers the last keys. For earlier ones this wraps round, and is outside it.
        uint mask_row = key + i - (psc(kv_len) - psc(mask_len));
        uvec4 mask_bits = HAS_MASK ? read_mask_t(mask, mask_row, query) : uvec4(0);
        vec4 row = masked_scores(products[0][i], mask_bits, bvec4(mask_row < mask.rows), query + IOTA, uvec4(key + i));
        store_scores(plane(head, psc(kv_len), columns, true), key + i, query, storable(scores_format, row));
    }
}
