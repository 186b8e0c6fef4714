#version 450
// Long prefill's first GEMM: the masked fp32 scores of q_len queries, from first_query on, and of the first
// padded_kv keys of key_t's slots.
#include "tiles.glsl"

SIZE(0, heads);
SIZE(1, group_size);
SIZE(2, q_len);
SIZE(3, kv_len);
SIZE(4, padded_q);
SIZE(5, padded_kv);
SIZE(6, padded_dk);
SIZE(7, mask_batch);
SIZE(8, mask_heads);
SIZE(9, mask_len);
SIZE(10, slots);
layout(constant_id = 11) const uint query_format = FORMAT_FP32;
layout(constant_id = 12) const uint key_format = FORMAT_FP32;
layout(constant_id = 13) const uint mask_format = FORMAT_FP32;
layout(constant_id = 14) const uint mask_mode = 0;
layout(constant_id = 15) const bool mask_aligned = false;  // 4 divides kv_len - mask_len

layout(push_constant) uniform Push {
    uint first_group;
    uint heads, group_size, q_len, kv_len, padded_q, padded_kv, padded_dk, mask_batch, mask_heads, mask_len, slots;
    uint first_query;
    float scale, softcap, hidden;
    int diagonal;  // the last key that query 0 sees, if causal
} p;

#define THREADS_ID 16
#include "grid.glsl"
#include "scores.glsl"

INPUT(0, query_t, query_format)
INPUT(1, key_t, key_format)
INPUT(2, mask_padded, mask_format)
OUTPUT(3, scores, FORMAT_FP32)

#define BLOCKING_ID 17
#define ROWS_FORMAT query_format
#define COLUMNS_FORMAT key_format
const bool ROWS_ALONG_TERMS = false, COLUMNS_ALONG_TERMS = false, LONG_SUMS = false;
#include "blocks.glsl"

uint block_query, block_key, head;

uvec4 fetch_rows(uint channel, uint quad) {
    uint query = min(p.first_query + block_query + quad * 4, psc(padded_q) - 4);
    return fetch_query_t((head * psc(padded_dk) + channel) * psc(padded_q) + query);
}

uvec4 fetch_columns(uint channel, uint quad) {
    uint key = min(block_key + quad * 4, psc(padded_kv) - 4);
    return fetch_key_t((head / psc(group_size) * psc(padded_dk) + channel) * psc(slots) + key);
}

void main() {
    uint rows = padded(psc(q_len));
    uint across = CEIL_DIV(psc(padded_kv) / 4, COLUMN_QUADS), down = CEIL_DIV(rows / 4, ROW_QUADS);
    uvec3 block = grid_coords(workgroup_index(), across, down);
    block_key = block.x * COLUMN_QUADS * 4, block_query = block.y * ROW_QUADS * 4, head = block.z;
    multiply_block(psc(padded_dk));

    Matrix mask = some_columns(plane(mask_plane(head), rows, padded(psc(mask_len)), mask_aligned), 0, psc(mask_len));
    REPEAT(i, TILES_DOWN) REPEAT(j, TILES_ACROSS) REPEAT(r, 4) {
        uint query = block_query + row_quad(i) * 4 + r, key = block_key + column_quad(j) * 4;
        // The mask covers the last keys. For earlier ones this wraps round, and is outside it.
        uint mask_column = key - (psc(kv_len) - psc(mask_len));
        uvec4 mask_bits = HAS_MASK ? read_mask_padded(mask, query, mask_column) : uvec4(0);
        bvec4 covered = inside(mask, query, mask_column);
        vec4 row = masked_scores(tiles[i * TILES_ACROSS + j][r], mask_bits, covered, uvec4(query), key + IOTA);
        store_scores(plane(head, rows, psc(padded_kv), true), query, key, row);
    }
}
