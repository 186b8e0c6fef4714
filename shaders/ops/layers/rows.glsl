// How a layer's invocations find their rows. The rows lie along up to three axes, and each array has its own strides
// along them, in elements. An axis that is not needed comes last, with a size of 1.
// Grid: (workgroups over row_count × row_threads invocations; more of them).
#ifndef VKATTN_LAYERS_ROWS
#define VKATTN_LAYERS_ROWS
#include "common.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 64;

// Members of the push-constant block.
#define ROW_SIZES uint row_count, size1, size2, row_threads
#define ROW_STRIDES(array) uint array##_offset, array##_stride0, array##_stride1, array##_stride2

uint invocation() {
    return (gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x) * THREADS + gl_LocalInvocationID.x;
}

uvec3 row_coordinates(uint row, uint size1, uint size2) {
    if (size1 == 1) return uvec3(row, 0, 0);
    return uvec3(row / size2 / size1, row / size2 % size1, row % size2);
}

// The index of the first element of the row at the coordinates `at`.
#define ROW_START(array, at) \
    (p.array##_offset + at.x * p.array##_stride0 + at.y * p.array##_stride1 + at.z * p.array##_stride2)

#endif
