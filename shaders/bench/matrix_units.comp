// The limit of the matrix units: each subgroup multiplies operands that stay in registers, into independent sums.
#version 450
#include "common.glsl"
#include "matrix.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint M = 16;
layout(constant_id = 2) const uint N = 16;
layout(constant_id = 3) const uint K = 16;
layout(push_constant) uniform Sizes { uint steps; } p;

const uint A_TILES = 2, B_TILES = 4;

layout(binding = 0) readonly buffer Left { uint a[]; };       // fp16 [A_TILES, M, K]
layout(binding = 1) readonly buffer Right { uint b[]; };      // fp16 [B_TILES, N, K]
layout(binding = 2) writeonly buffer Sums { float sums[]; };  // [subgroups, M, N]

void main() {
    MatA left[A_TILES];
    MatB right[B_TILES];
    MatAcc products[A_TILES * B_TILES];
    REPEAT(i, A_TILES) coopMatLoad(left[i], a, i * M * K / 2, K / 2, ROW_MAJOR);
    REPEAT(j, B_TILES) coopMatLoad(right[j], b, j * N * K / 2, K / 2, COLUMN_MAJOR);
    REPEAT(i, A_TILES * B_TILES) products[i] = MatAcc(0);
    for (uint step = 0; step < p.steps; step++) {
        REPEAT(i, A_TILES * B_TILES) products[i] = coopMatMulAdd(left[i / B_TILES], right[i % B_TILES], products[i]);
    }
    MatAcc total = MatAcc(0);
    REPEAT(i, A_TILES * B_TILES) total = total + products[i];
    coopMatStore(total, sums, (gl_WorkGroupID.x * gl_NumSubgroups + gl_SubgroupID) * M * N, N, ROW_MAJOR);
}
