#version 450
// MNN's rearrange_k: appends keys to a [channel, slot] cache.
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

layout(push_constant) uniform Push {
    uint first_group;
    uint batch, kv_heads, head_dim, new_len, past_len, max_len;
} p;

#include "grid.glsl"

INPUT(0, key, format)
OUTPUT(1, key_cache, format)

void main() {
    uint tokens = prefill ? psc(new_len) : 1;
    uvec3 coords = grid_coords(invocation_index(), quads(tokens), quads(psc(head_dim)));
    uint token = coords.x * 4, channel = coords.y * 4, head = coords.z;
    if (head >= psc(batch) * psc(kv_heads)) return;
    Matrix source = head_of(head, psc(batch), tokens, psc(kv_heads), psc(head_dim), false);
    Matrix slots = some_columns(plane(head, psc(head_dim), psc(max_len), false), psc(past_len), tokens);
    if (prefill) {
        write_tile_key_cache(slots, channel, token, transposed(read_tile_key(source, token, channel)));
    } else {
        uvec4 bits = read_key(source, 0, channel);
        EACH(i, 4) write_key_cache(slots, channel + i, 0, uvec4(bits[i]));
    }
}
