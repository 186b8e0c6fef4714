#version 450
// Long prefill's second GEMM: context_t for q_len queries, from first_query on. It transposes the probabilities as
// it reads them. An invocation makes 4 channels by 4 queries, and a workgroup 32 by 32.
#include "tiles.glsl"

SIZE(0, group_size);
SIZE(1, q_len);
SIZE(2, padded_q);
SIZE(3, padded_kv);
SIZE(4, padded_dv);
layout(constant_id = 5) const uint value_format = FORMAT_FP32;
layout(constant_id = 6) const uint context_format = FORMAT_FP32;

layout(push_constant) uniform Push {
    uint first_group;
    uint group_size, q_len, padded_q, padded_kv, padded_dv;
    uint first_query;
} p;

#include "grid.glsl"

INPUT(0, probs, FORMAT_FP32)
INPUT(1, value_t, value_format)
OUTPUT(2, context_t, context_format)

#define Sum mat4
const uint PARTS = 1, unroll = 4;
uint query, channel, head;

void add_terms(uint key, inout Sum sums[PARTS]) {
    mat4 p_tile = load_tile_probs(plane(head, padded(psc(q_len)), psc(padded_kv), true), query, key);
    mat4 values = load_tile_value_t(plane(head / psc(group_size), psc(padded_kv), psc(padded_dv), true), key, channel);
    sums[0] += transpose(values * p_tile);
}

#include "sum.glsl"

void main() {
    uvec3 origin = gemm_tile_origin(psc(padded_dv), psc(q_len));
    channel = origin.x, query = origin.y, head = origin.z;
    if (query >= psc(q_len)) return;
    Sum sums[PARTS];
    sum_terms(psc(padded_kv), sums);
    Matrix target = plane(head, psc(padded_dv), psc(padded_q), true);
    EACH(i, 4) store_context_t(target, channel + i, p.first_query + query, sums[0][i]);
}
