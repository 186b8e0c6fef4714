#version 450
// MNN's rearrange_q: transposes each head of Q to [channel, query]. An invocation moves a 4x4 tile.
#include "tiles.glsl"

SIZE(0, batch);
SIZE(1, heads);
SIZE(2, head_dim);
SIZE(3, q_len);
layout(constant_id = 4) const uint format = FORMAT_FP32;

layout(push_constant) uniform Push {
    uint first_group;
    uint batch, heads, head_dim, q_len;
} p;

#include "grid.glsl"

INPUT(0, query, format)
OUTPUT(1, query_t, format)

void main() {
    uvec3 coords = grid_coords(invocation_index(), quads(psc(q_len)), quads(psc(head_dim)));
    uint token = coords.x * 4, channel = coords.y * 4, head = coords.z;
    if (head >= psc(batch) * psc(heads)) return;
    Tile tile =
        read_tile_query(head_of(head, psc(batch), psc(q_len), psc(heads), psc(head_dim), false), token, channel);
    write_tile_query_t(plane(head, psc(head_dim), padded(psc(q_len)), true), channel, token, transposed(tile));
}
