#version 450
// MNN's rearrange_mask_shortprefill: transposes each plane of a mask. An invocation moves the bits of a 4x4 tile.
#include "tiles.glsl"

SIZE(0, mask_batch);
SIZE(1, q_len);
SIZE(2, mask_len);
layout(constant_id = 3) const uint format = FORMAT_FP32;

layout(push_constant) uniform Push {
    uint first_group;
    uint mask_batch, q_len, mask_len;
} p;

#include "grid.glsl"

INPUT(0, mask, format)
OUTPUT(1, mask_t, format)

void main() {
    uvec3 coords = grid_coords(invocation_index(), quads(psc(q_len)), quads(psc(mask_len)));
    if (coords.z >= psc(mask_batch)) return;
    uint query = coords.x * 4, key = coords.y * 4;
    Tile tile = read_tile_mask(plane(coords.z, psc(q_len), psc(mask_len), false), query, key);
    write_tile_mask_t(plane(coords.z, padded(psc(mask_len)), padded(psc(q_len)), true), key, query, transposed(tile));
}
