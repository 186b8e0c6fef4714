#version 450
// MNN's rearrange_mask: pads each plane of a mask with zeros. An invocation moves the bits of a 4x4 tile.
#include "tiles.glsl"

SIZE(0, mask_batch);
SIZE(1, q_len);
SIZE(2, mask_len);
SIZE(3, padded_q);
SIZE(4, padded_kv);
layout(constant_id = 5) const uint format = FORMAT_FP32;

layout(push_constant) uniform Push {
    uint first_group;
    uint mask_batch, q_len, mask_len, padded_q, padded_kv;
} p;

#include "grid.glsl"

INPUT(0, mask, format)
OUTPUT(1, mask_padded, format)

void main() {
    uvec3 coords = grid_coords(invocation_index(), psc(padded_kv) / 4, psc(padded_q) / 4);
    if (coords.z >= psc(mask_batch)) return;
    uint key = coords.x * 4, query = coords.y * 4;
    Tile tile = read_tile_mask(plane(coords.z, psc(q_len), psc(mask_len), false), query, key);
    write_tile_mask_padded(plane(coords.z, psc(padded_q), psc(padded_kv), true), query, key, tile);
}
