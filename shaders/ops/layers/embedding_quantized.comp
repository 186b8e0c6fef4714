// As embedding.comp, from weights in the layout of `linear`. A step decodes one run of 32 columns to fp32.
#version 450
#include "rows.glsl"
#include "vectors.glsl"

layout(push_constant) uniform Parameters {
    ROW_SIZES;
    ROW_STRIDES(ids);
    ROW_STRIDES(result);
    uint weights_offset, groups, columns;
    uint first_row, rows, steps;
    int last_id;
    uint zero;
} p;

#define LAYOUT_ID 3
#define RUNS 1
#include "../linear/runs.glsl"

layout(binding = 1) readonly buffer Ids { int ids[]; };
VECTOR_OUTPUT(2, result, FORMAT_FP32)

void main() {
    uint token = invocation() / p.row_threads;
    if (token >= p.row_count) return;
    uvec3 at = row_coordinates(token, p.size1, p.size2);
    uint row = uint(clamp(ids[ROW_START(ids, at)], 0, p.last_id)) - p.first_row;
    if (row >= p.rows) return;
    [[dont_unroll]] for (uint group = invocation() % p.row_threads; group < p.steps; group += p.row_threads) {
        load_run(0, row, group);
        expand_run(0);
        REPEAT(v, 32 / WIDTH) {
            vec2 scales = scale_and_min(0, v * WIDTH * SUBBLOCKS / 32);
            mat2x4 vector = mat2x4(0);
            REPEAT(i, WIDTH) ELEMENT(vector, i) = scales.x * centered_code(0, v * WIDTH + i) - scales.y;
            uint column = group * 32 + v * WIDTH;
            if (column < p.columns) store_result(ROW_START(result, at) + column, vector);
        }
    }
}
