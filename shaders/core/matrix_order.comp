// Probes the fragment layouts, which Vulkan leaves to the driver: loads cooperative matrices whose elements are their
// own flat indices (row × columns + column), and has each lane report the ones that it holds.
// Grid: one workgroup of one subgroup.
#version 450
#include "common.glsl"
#include "matrix.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint M = 16;
layout(constant_id = 2) const uint N = 16;
layout(constant_id = 3) const uint K = 16;
layout(constant_id = 4) const uint RECORD = 65;

// [3, lanes, RECORD] for A, B and the accumulator: the length of a lane's fragment, then its elements.
layout(binding = 0) writeonly buffer FlatIndices { uint flat_indices[]; };

const uint OPERAND_ELEMENTS = (M + K) * (K + N);  // enough for A or for B
shared Operand operand_indices[OPERAND_ELEMENTS];
shared float acc_indices[M * N];

#define REPORT(which, matrix) \
    { \
        uint record = (which * gl_WorkGroupSize.x + gl_SubgroupInvocationID) * RECORD; \
        flat_indices[record] = matrix.length(); \
        REPEAT(e, matrix.length()) if (e + 1 < RECORD) flat_indices[record + 1 + e] = uint(float(matrix[e])); \
    }

void main() {
    for (uint i = gl_LocalInvocationID.x; i < OPERAND_ELEMENTS; i += gl_WorkGroupSize.x) {
        operand_indices[i] = Operand(float(i));
        if (i < M * N) acc_indices[i] = float(i);
    }
    barrier();
    MatA a;
    MatB b;
    MatAcc acc;
    coopMatLoad(a, operand_indices, 0, K, ROW_MAJOR);
    coopMatLoad(b, operand_indices, 0, N, ROW_MAJOR);
    coopMatLoad(acc, acc_indices, 0, N, ROW_MAJOR);
    REPORT(0, a)
    REPORT(1, b)
    REPORT(2, acc)
}
