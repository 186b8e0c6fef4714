#version 450
// MNN's rearrange_v: appends values to a [slot, channel] cache.
// An invocation moves 4 channels: of 4 tokens in prefill, and of the only token in decode.
#include "tiles.glsl"

SIZE(0, batch);
SIZE(1, kv_heads);
SIZE(2, head_dim);
SIZE(3, new_len);
SIZE(4, past_len);
SIZE(5, max_len);
layout(constant_id = 6) const uint format = FORMAT_FP32;
layout(constant_id = 7) const bool prefill = true;
layout(constant_id = 8) const bool value_c4 = false;

layout(push_constant) uniform Push {
    uint first_group;
    uint batch, kv_heads, head_dim, new_len, past_len, max_len;
} p;

#include "grid.glsl"

INPUT(0, value, format)
OUTPUT(1, value_cache, format)

void main() {
    uint tokens = prefill ? psc(new_len) : 1;
    uvec3 coords = grid_coords(invocation_index(), quads(psc(head_dim)), quads(tokens));
    uint channel = coords.x * 4, token = coords.y * 4, head = coords.z;
    if (head >= psc(batch) * psc(kv_heads)) return;
    Matrix source = head_of(head, psc(batch), tokens, psc(kv_heads), psc(head_dim), value_c4);
    Matrix slots = some_rows(plane(head, psc(max_len), psc(head_dim), false), psc(past_len), tokens);
    if (prefill) write_tile_value_cache(slots, token, channel, read_tile_value(source, token, channel));
    else write_value_cache(slots, 0, channel, read_value(source, 0, channel));
}
