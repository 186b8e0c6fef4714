#version 450
// MNN's rearrange_qkv: pads Q, K and V for the GEMMs of long prefill, transposes Q and K, and may fill the caches.
// An invocation moves a 4x4 tile of one of the three.
#include "tiles.glsl"

SIZE(0, batch);
SIZE(1, heads);
SIZE(2, kv_heads);
SIZE(3, head_dim);
SIZE(4, q_len);
SIZE(5, new_len);
SIZE(6, max_len);
SIZE(7, padded_q);
SIZE(8, padded_kv);
SIZE(9, padded_dk);
SIZE(10, padded_dv);
layout(constant_id = 11) const uint query_format = FORMAT_FP32;
layout(constant_id = 12) const uint key_format = FORMAT_FP32;
layout(constant_id = 13) const uint value_format = FORMAT_FP32;
layout(constant_id = 14) const bool save_kv = false;
layout(constant_id = 15) const bool value_c4 = false;

layout(push_constant) uniform Push {
    uint first_group;
    uint batch, heads, kv_heads, head_dim, q_len, new_len, max_len, padded_q, padded_kv, padded_dk, padded_dv;
} p;

#include "grid.glsl"

INPUT(0, query, query_format)
INPUT(1, key, key_format)
INPUT(2, value, value_format)
OUTPUT(3, query_t, query_format)
OUTPUT(4, key_t, key_format)
OUTPUT(5, value_t, value_format)
OUTPUT(6, key_cache, key_format)
OUTPUT(7, value_cache, value_format)

void move_query(uint token, uint channel, uint head) {
    Matrix source = head_of(head, psc(batch), psc(q_len), psc(heads), psc(head_dim), false);
    Tile tile = transposed(read_tile_query(source, token, channel));
    write_tile_query_t(plane(head, psc(padded_dk), psc(padded_q), true), channel, token, tile);
}

void move_key(uint token, uint channel, uint head) {
    Matrix source = head_of(head, psc(batch), psc(new_len), psc(kv_heads), psc(head_dim), false);
    Tile tile = transposed(read_tile_key(source, token, channel));
    write_tile_key_t(plane(head, psc(padded_dk), psc(padded_kv), true), channel, token, tile);
    Matrix slots = some_columns(plane(head, psc(head_dim), psc(max_len), false), 0, psc(new_len));
    if (save_kv) write_tile_key_cache(slots, channel, token, tile);
}

void move_value(uint token, uint channel, uint head) {
    Matrix source = head_of(head, psc(batch), psc(new_len), psc(kv_heads), psc(head_dim), value_c4);
    Tile tile = read_tile_value(source, token, channel);
    write_tile_value_t(plane(head, psc(padded_kv), psc(padded_dv), true), token, channel, tile);
    Matrix slots = some_rows(plane(head, psc(max_len), psc(head_dim), false), 0, psc(new_len));
    if (save_kv) write_tile_value_cache(slots, token, channel, tile);
}

void main() {
    uint q_quads = psc(padded_q) / 4, kv_quads = psc(padded_kv) / 4, dk_quads = psc(padded_dk) / 4;
    uint all_kv_heads = psc(batch) * psc(kv_heads);
    uint first_key = psc(batch) * psc(heads) * dk_quads * q_quads;
    uint first_value = first_key + all_kv_heads * dk_quads * kv_quads;
    uint index = invocation_index();
    if (index < first_key) {
        uvec3 coords = grid_coords(index, q_quads, dk_quads);
        move_query(coords.x * 4, coords.y * 4, coords.z);
    } else if (index < first_value) {
        uvec3 coords = grid_coords(index - first_key, kv_quads, dk_quads);
        move_key(coords.x * 4, coords.y * 4, coords.z);
    } else {
        uvec3 coords = grid_coords(index - first_value, psc(padded_dv) / 4, kv_quads);
        if (coords.z < all_kv_heads) move_value(coords.y * 4, coords.x * 4, coords.z);
    }
}
