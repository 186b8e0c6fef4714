// Finds which lane holds which element of a cooperative matrix: loads matrices of indices and reads them back.
// Grid: one workgroup of one subgroup.
#version 450
#include "common.glsl"
#include "matrix.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint M = 16;
layout(constant_id = 2) const uint N = 16;
layout(constant_id = 3) const uint K = 16;
layout(constant_id = 4) const uint RECORD = 65;

// [3, lanes, RECORD] for A, B and the sums: a lane's element count, then row × columns + column of each.
layout(binding = 0) writeonly buffer Places { uint places[]; };

const uint MOST = (M + K) * (K + N);
shared Operand operand_indices[MOST];
shared float sum_indices[M * N];

#define REPORT(which, matrix) \
    { \
        uint record = (which * gl_WorkGroupSize.x + gl_SubgroupInvocationID) * RECORD; \
        places[record] = matrix.length(); \
        REPEAT(e, matrix.length()) if (e + 1 < RECORD) places[record + 1 + e] = uint(float(matrix[e])); \
    }

void main() {
    for (uint i = gl_LocalInvocationID.x; i < MOST; i += gl_WorkGroupSize.x) {
        operand_indices[i] = Operand(float(i));
        if (i < M * N) sum_indices[i] = float(i);
    }
    barrier();
    MatA a;
    MatB b;
    MatSum sums;
    coopMatLoad(a, operand_indices, 0, K, ROW_MAJOR);
    coopMatLoad(b, operand_indices, 0, N, ROW_MAJOR);
    coopMatLoad(sums, sum_indices, 0, N, ROW_MAJOR);
    REPORT(0, a)
    REPORT(1, b)
    REPORT(2, sums)
}
