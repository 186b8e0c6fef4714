#version 450
// Long prefill's second GEMM: context_t for q_len queries, from first_query on, and the first padded_kv of value_t's
// slots. It transposes the probabilities as it reads them.
#include "tiles.glsl"

SIZE(0, group_size);
SIZE(1, q_len);
SIZE(2, padded_q);
SIZE(3, padded_kv);
SIZE(4, padded_dv);
SIZE(5, slots);
layout(constant_id = 6) const uint value_format = FORMAT_FP32;
layout(constant_id = 7) const uint context_format = FORMAT_FP32;

layout(push_constant) uniform Push {
    uint first_group;
    uint group_size, q_len, padded_q, padded_kv, padded_dv, slots;
    uint first_query;
} p;

#define THREADS_ID 8
#include "grid.glsl"

INPUT(0, probs, FORMAT_FP32)
INPUT(1, value_t, value_format)
OUTPUT(2, context_t, context_format)

#define BLOCKING_ID 9
#define ROWS_FORMAT FORMAT_FP32
#define COLUMNS_FORMAT value_format
const bool ROWS_ALONG_TERMS = true, COLUMNS_ALONG_TERMS = false, LONG_SUMS = true;
#include "blocks.glsl"

uint block_query, block_channel, head;

uvec4 fetch_rows(uint key, uint quad) {
    uint rows = padded(psc(q_len));
    uvec4 at = (head * rows + min(block_query + quad * 4, rows - 4) + IOTA) * psc(padded_kv) + key;
    return uvec4(probs[at.x], probs[at.y], probs[at.z], probs[at.w]);
}

uvec4 fetch_columns(uint key, uint quad) {
    uint channel = min(block_channel + quad * 4, psc(padded_dv) - 4);
    return fetch_value_t((head / psc(group_size) * psc(slots) + key) * psc(padded_dv) + channel);
}

void main() {
    uint across = CEIL_DIV(psc(padded_dv) / 4, COLUMN_QUADS), down = CEIL_DIV(quads(psc(q_len)), ROW_QUADS);
    uvec3 block = grid_coords(workgroup_index(), across, down);
    block_channel = block.x * COLUMN_QUADS * 4, block_query = block.y * ROW_QUADS * 4, head = block.z;
    multiply_block(psc(padded_kv));

    Matrix target = some_columns(plane(head, psc(padded_dv), psc(padded_q), true), p.first_query, psc(q_len));
    REPEAT(i, TILES_DOWN) REPEAT(j, TILES_ACROSS) {
        mat4 tile = transpose(tiles[i * TILES_ACROSS + j]);
        uint query = block_query + row_quad(i) * 4, channel = block_channel + column_quad(j) * 4;
        REPEAT(c, 4) store_context_t(target, channel + c, query, tile[c]);
    }
}
