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
    uvec3 place = grid_place(invocation_index(), quads(p.channels), p.tokens);
    if (place.z >= p.batch || int(place.y) < kv_lens[p.kv_lens_offset + place.z]) return;
    write_value(plane(place.z, p.tokens, p.channels, false), place.y, place.x * 4, uvec4(0));
}
