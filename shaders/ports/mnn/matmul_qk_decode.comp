#version 450
// MNN's matmul_qk_decode: the scores of one query per head. An invocation makes 4 keys.
#include "tiles.glsl"

SIZE(0, batch);
SIZE(1, heads);
SIZE(2, group_size);
SIZE(3, head_dim);
SIZE(4, kv_len);
SIZE(5, max_len);
layout(constant_id = 6) const uint query_format = FORMAT_FP32;
layout(constant_id = 7) const uint key_format = FORMAT_FP32;
layout(constant_id = 8) const uint scores_format = FORMAT_FP32;
layout(constant_id = 9) const bool aligned = false;  // 4 divides max_len

layout(push_constant) uniform Push {
    uint first_group;
    uint batch, heads, group_size, head_dim, kv_len, max_len;
    float scale;
} p;

#define THREADS_ID 10
#include "grid.glsl"
#include "storable.glsl"

INPUT(0, query, query_format)
INPUT(1, key_cache, key_format)
OUTPUT(2, scores, scores_format)

#define Sum vec4
const uint PARTS = 1, unroll = 4;
uint key, head;

void add_terms(uint channel, inout Sum sums[PARTS]) {
    mat4 keys = load_tile_key_cache(plane(head / psc(group_size), psc(head_dim), psc(max_len), aligned), channel, key);
    sums[0] += keys * load_query(plane(head, 1, psc(head_dim), false), 0, channel);
}

#include "sum.glsl"

void main() {
    uvec3 coords = grid_coords(sum_index(), quads(psc(kv_len)), 1);
    key = coords.x * 4, head = coords.z;
    Sum products[PARTS];
    if (!sum_terms(psc(head_dim), head < psc(batch) * psc(heads), products)) return;
    store_scores(plane(head, 1, psc(kv_len), false), 0, key, storable(scores_format, p.scale * products[0]));
}
