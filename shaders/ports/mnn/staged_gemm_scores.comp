#version 450
// Long prefill's first GEMM: the masked fp32 scores of q_len queries, from first_query on.
// An invocation makes 4 queries by 4 keys, and a workgroup 32 by 32.
#include "tiles.glsl"

SIZE(0, heads);
SIZE(1, group_size);
SIZE(2, q_len);
SIZE(3, kv_len);
SIZE(4, padded_q);
SIZE(5, padded_kv);
SIZE(6, padded_dk);
SIZE(7, mask_batch);
SIZE(8, mask_heads);
SIZE(9, mask_len);
layout(constant_id = 10) const uint query_format = FORMAT_FP32;
layout(constant_id = 11) const uint key_format = FORMAT_FP32;
layout(constant_id = 12) const uint mask_format = FORMAT_FP32;
layout(constant_id = 13) const uint mask_mode = 0;

layout(push_constant) uniform Push {
    uint first_group;
    uint heads, group_size, q_len, kv_len, padded_q, padded_kv, padded_dk, mask_batch, mask_heads, mask_len;
    uint first_query;
    float scale, softcap, hidden;
    int diagonal;  // the last key that query 0 sees, if causal
} p;

#include "grid.glsl"
#include "scores.glsl"

INPUT(0, query_t, query_format)
INPUT(1, key_t, key_format)
INPUT(2, mask_padded, mask_format)
OUTPUT(3, scores, FORMAT_FP32)

#define Sum mat4
const uint PARTS = 1, unroll = 4;
uint query, key, head;

void add_terms(uint channel, inout Sum sums[PARTS]) {
    mat4 queries = load_tile_query_t(plane(head, psc(padded_dk), psc(padded_q), true), channel, p.first_query + query);
    mat4 keys = load_tile_key_t(plane(head / psc(group_size), psc(padded_dk), psc(padded_kv), true), channel, key);
    sums[0] += keys * transpose(queries);
}

#include "sum.glsl"

void main() {
    uint rows = padded(psc(q_len));
    uvec3 origin = gemm_tile_origin(psc(padded_kv), rows);
    key = origin.x, query = origin.y, head = origin.z;
    if (query >= rows) return;
    Sum products[PARTS];
    sum_terms(psc(padded_dk), products);

    Matrix mask = some_columns(plane(mask_plane(head), rows, padded(psc(mask_len)), false), 0, psc(mask_len));
    // The mask covers the last keys. For earlier ones this wraps round, and is outside it.
    uint mask_column = key - (psc(kv_len) - psc(mask_len));
    EACH(i, 4) {
        uvec4 mask_bits = HAS_MASK ? read_mask_padded(mask, query + i, mask_column) : uvec4(0);
        bvec4 covered = inside(mask, query + i, mask_column);
        vec4 row = masked_scores(products[0][i], mask_bits, covered, uvec4(query + i), key + IOTA);
        store_scores(plane(head, rows, psc(padded_kv), true), query + i, key, row);
    }
}
