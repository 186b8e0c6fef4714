// The body of matmul_qkv_decode_b4 and _b8, which set PARTS: an invocation makes PARTS vectors of 4 channels.
#include "tiles.glsl"

SIZE(0, batch);
SIZE(1, heads);
SIZE(2, group_size);
SIZE(3, head_dim);
SIZE(4, kv_len);
SIZE(5, max_len);
layout(constant_id = 6) const uint probs_format = FORMAT_FP32;
layout(constant_id = 7) const uint value_format = FORMAT_FP32;
layout(constant_id = 8) const uint result_format = FORMAT_FP32;
layout(constant_id = 9) const uint unroll = 4;  // keys per step: 4 or 8
layout(constant_id = 10) const bool aligned = false;  // 4 divides head_dim

layout(push_constant) uniform Push {
    uint first_group;
    uint batch, heads, group_size, head_dim, kv_len, max_len;
} p;

#define THREADS_ID 11
#include "grid.glsl"

INPUT(0, probs, probs_format)
INPUT(1, value_cache, value_format)
OUTPUT(2, result, result_format)

#define Sum vec4
uint channel, head;

void add_terms(uint key, inout Sum sums[PARTS]) {
    Matrix values = some_rows(plane(head / psc(group_size), psc(max_len), psc(head_dim), aligned), 0, psc(kv_len));
    vec4 weights = load_probs(plane(head, 1, psc(kv_len), false), 0, key);
    REPEAT(part, PARTS) sums[part] += load_tile_value_cache(values, key, channel + part * 4) * weights;
}

#include "sum.glsl"

void main() {
    uvec3 coords = grid_coords(sum_index(), CEIL_DIV(psc(head_dim), PARTS * 4), 1);
    channel = coords.x * PARTS * 4, head = coords.z;
    Sum sums[PARTS];
    if (!sum_terms(psc(kv_len), head < psc(batch) * psc(heads), sums)) return;
    REPEAT(part, PARTS) store_result(plane(head, 1, psc(head_dim), aligned), 0, channel + part * 4, sums[part]);
}
