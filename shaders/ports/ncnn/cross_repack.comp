// Moves a strided array [items, heads, rows, columns] into ncnn's stack of matrices or, with UNPACK, out of it.
// The stack holds TO_PACK rows in a texel, and a matrix per item and head. What it has beyond the array is 0.
// An invocation moves one texel: the grid is (width, height, matrices).
#version 450
#include "access.glsl"
#include "common.glsl"
#include "elements.glsl"
#include "packs.glsl"

layout(local_size_x = SIDE, local_size_y = SIDE) in;

layout(constant_id = 0) const uint FORMAT = FORMAT_FP32;  // of the array

layout(push_constant) uniform Sizes {
    int width;         // of a matrix, in texels
    int height;
    int plane_height;  // matrices follow one another in y, and go on in the next plane after this many rows
    int heads;         // of the stack
    int group;         // adjacent heads of the stack that share one of the array, as in grouped-query attention
    int rows;
    int columns;
    int array_offset;
    int item_stride;
    int head_stride;
    int row_stride;
    int row_group_stride;  // from a texel's first row to that of the texel below
    int column_stride;
    float scale;
} p;

#ifdef UNPACK
layout(binding = 0) buffer Array { uint array[]; };
TO_INPUT(1, stack);
#else
layout(binding = 0) readonly buffer Array { uint array[]; };
TO_OUTPUT(1, stack);
#endif

#if TO_PACK == 4 && PACK4_BITS == 16 || TO_PACK == 1 && PACK1_BITS == 16
// A device may round a store toward zero, so it is given a value that needs no rounding.
#define rounded(value) unpackHalf2x16(fp16_bits(value)).x
#else
#define rounded(value) (value)
#endif

void main() {
    int column = int(gl_GlobalInvocationID.x), y = int(gl_GlobalInvocationID.y), matrix = int(gl_WorkGroupID.z);
    if (column >= p.width || y >= p.height) return;

    int stacked = matrix * p.height + y;
    ivec3 at = ivec3(column, stacked % p.plane_height, stacked / p.plane_height);
    ivec2 size = ivec2(p.width, p.plane_height);
    int first = p.array_offset + matrix / p.heads * p.item_stride + matrix % p.heads / p.group * p.head_stride
        + y * p.row_group_stride + column * p.column_stride;
    int components = column < p.columns ? min(TO_PACK, p.rows - y * TO_PACK) : 0;

#ifdef UNPACK
    vec4 texel = vec4(to_load(stack, at, size));
    for (int c = 0; c < components; c++) STORE_ELEMENT(array, FORMAT, uint(first + c * p.row_stride), texel[c])
#else
    vec4 texel = vec4(0);
    for (int c = 0; c < components; c++) {
        uint index = uint(first + c * p.row_stride);
        texel[c] = rounded(LOAD_ELEMENT(array, FORMAT, index) * p.scale);
    }
    to_store(stack, at, size, to_float(texel));
#endif
}
