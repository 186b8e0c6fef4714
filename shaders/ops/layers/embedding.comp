// Copies the table's row for each id, bit for bit, a vector to a step. Ids are clamped to the table. One dispatch
// sees `rows` of its rows, from `first_row` on, and leaves the other ids to other dispatches.
#version 450
#include "rows.glsl"
#include "vectors.glsl"

layout(constant_id = 3) const uint FORMAT = FORMAT_FP32;

layout(push_constant) uniform Parameters {
    ROW_SIZES;
    ROW_STRIDES(ids);
    ROW_STRIDES(result);
    uint weights_offset, row_stride, column_stride;  // the last is 1 unless WIDTH is
    uint first_row, rows, steps;
    int last_id;
} p;

VECTOR_INPUT(0, weights, FORMAT)
layout(binding = 1) readonly buffer Ids { int ids[]; };
VECTOR_OUTPUT(2, result, FORMAT)

void main() {
    uint token = invocation() / p.row_threads;
    if (token >= p.row_count) return;
    uvec3 at = row_coordinates(token, p.size1, p.size2);
    uint row = uint(clamp(ids[ROW_START(ids, at)], 0, p.last_id)) - p.first_row;
    if (row >= p.rows) return;
    uint from = p.weights_offset + row * p.row_stride, to = ROW_START(result, at);
    [[dont_unroll]] for (uint step = invocation() % p.row_threads; step < p.steps; step += p.row_threads) {
        store_result_bits(to + step * WIDTH, load_weights_bits(from + step * WIDTH * p.column_stride));
    }
}
