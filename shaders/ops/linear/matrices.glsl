// The operands of the matrix kernels: weights [M,K] times x [K,N]. Include it first, for its extensions.
#ifndef VKATTN_QUANT_MATRICES
#define VKATTN_QUANT_MATRICES
#include "matrix.glsl"

layout(constant_id = 9) const uint M = 16;
layout(constant_id = 10) const uint N = 16;
layout(constant_id = 11) const uint K = 16;
layout(constant_id = 12) const uint LANES = 32;  // of a subgroup
layout(constant_id = 13) const uint ROW_TILES = 2;  // of a subgroup; each subgroup has rows of its own
layout(constant_id = 14) const uint TOKEN_TILES = 4;  // of a workgroup

#endif
