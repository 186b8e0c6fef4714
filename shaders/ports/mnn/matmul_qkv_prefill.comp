#version 450
// MNN's matmul_qkv_prefill: key-major probabilities times the value cache. An invocation makes 4 queries by 8 channels.
#include "tiles.glsl"

SIZE(0, batch);
SIZE(1, heads);
SIZE(2, group_size);
SIZE(3, head_dim);
SIZE(4, q_len);
SIZE(5, kv_len);
SIZE(6, max_len);
layout(constant_id = 7) const uint probs_format = FORMAT_FP32;
layout(constant_id = 8) const uint value_format = FORMAT_FP32;
layout(constant_id = 9) const uint result_format = FORMAT_FP32;
layout(constant_id = 10) const bool attention_c4 = false;
layout(constant_id = 11) const bool aligned = false;  // 4 divides head_dim

layout(push_constant) uniform Push {
    uint first_group;
    uint batch, heads, group_size, head_dim, q_len, kv_len, max_len;
} p;

#define THREADS_ID 12
#include "grid.glsl"

INPUT(0, probs, probs_format)
INPUT(1, value_cache, value_format)
OUTPUT(2, result, result_format)

#define Sum mat4
const uint PARTS = 2, unroll = 4;
uint channel, query, head;

void add_terms(uint key, inout Sum sums[PARTS]) {
    Matrix values = some_rows(plane(head / psc(group_size), psc(max_len), psc(head_dim), aligned), 0, psc(kv_len));
    mat4 weights = transpose(load_tile_probs(plane(head, psc(kv_len), padded(psc(q_len)), true), key, query));
    REPEAT(part, PARTS) sums[part] += load_tile_value_cache(values, key, channel + part * 4) * weights;
}

#include "sum.glsl"

void main() {
    uvec3 coords = grid_coords(sum_index(), CEIL_DIV(psc(head_dim), 8), quads(psc(q_len)));
    channel = coords.x * 8, query = coords.y * 4, head = coords.z;
    Sum sums[PARTS];
    if (!sum_terms(psc(kv_len), head < psc(batch) * psc(heads), sums)) return;
    Matrix target = head_of(head, psc(batch), psc(q_len), psc(heads), psc(head_dim), attention_c4);
    target.aligned = aligned;
    EACH(i, 4) REPEAT(part, PARTS) store_result(target, query + i, channel + part * 4, sums[part][i]);
}
