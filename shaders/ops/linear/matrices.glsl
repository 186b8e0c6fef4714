// The cooperative matrices of the product kernels: weights are the A operand [M, K], and x is the B operand [K, N].
// So an accumulator [M, N] is rows by tokens. Include it first, for its extensions.
#ifndef VKATTN_LINEAR_MATRICES
#define VKATTN_LINEAR_MATRICES
#include "matrix.glsl"

layout(constant_id = 9) const uint M = 16;
layout(constant_id = 10) const uint N = 16;
layout(constant_id = 11) const uint K = 16;
layout(constant_id = 12) const uint SUBGROUP = 32;  // its lanes
layout(constant_id = 13) const uint ROW_TILES = 2;  // a subgroup takes ROW_TILES × M rows
layout(constant_id = 14) const uint TOKEN_TILES = 4;  // a workgroup takes TOKEN_TILES × N tokens

#endif
