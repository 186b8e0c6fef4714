#version 450
// Zeroes the values past each item's key count. They may be NaN, which a probability of 0 would not cancel.
#include "tiles.glsl"

layout(constant_id = 0) const uint format = FORMAT_FP32;

layout(push_constant) uniform Push {
    uint first_group;
    uint batch, tokens, channels;
    uint kv_lens_offset;
} p;

#include "grid.glsl"

layout(binding = 0) readonly buffer KvLens { int kv_lens[]; };
OUTPUT(1, value, format)

void main() {
    uvec3 coords = grid_coords(invocation_index(), quads(p.channels), p.tokens);
    if (coords.z >= p.batch || int(coords.y) < kv_lens[p.kv_lens_offset + coords.z]) return;
    write_value(plane(coords.z, p.tokens, p.channels, false), coords.y, coords.x * 4, uvec4(0));
}
