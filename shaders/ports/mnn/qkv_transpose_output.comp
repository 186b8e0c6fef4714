#version 450
// MNN's qkv_transpose_output: from long prefill's padded [channel, query] planes to the output.
// An invocation moves a 4x4 tile.
#include "tiles.glsl"

SIZE(0, batch);
SIZE(1, heads);
SIZE(2, head_dim);
SIZE(3, q_len);
SIZE(4, padded_dv);
SIZE(5, padded_q);
layout(constant_id = 6) const uint format = FORMAT_FP32;
layout(constant_id = 7) const bool attention_c4 = false;

layout(push_constant) uniform Push {
    uint first_group;
    uint batch, heads, head_dim, q_len, padded_dv, padded_q;
} p;

#include "grid.glsl"

INPUT(0, context_t, format)
OUTPUT(1, result, format)

void main() {
    uvec3 coords = grid_coords(invocation_index(), quads(psc(q_len)), quads(psc(head_dim)));
    uint token = coords.x * 4, channel = coords.y * 4, head = coords.z;
    if (head >= psc(batch) * psc(heads)) return;
    Tile tile = read_tile_context_t(plane(head, psc(padded_dv), psc(padded_q), true), channel, token);
    Matrix target = head_of(head, psc(batch), psc(q_len), psc(heads), psc(head_dim), attention_c4);
    write_tile_result(target, token, channel, transposed(tile));
}
