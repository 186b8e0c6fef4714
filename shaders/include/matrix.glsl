// Subgroup-scope cooperative matrices with fp32 accumulators. The including shader declares the constants M, N and K.
// Compiled with BF16 defined, the operands are bf16; otherwise fp16.
//
// to_operand rounds a float, and pack_operands a vec2 into one word. operands_of unpacks a word into an OperandPair,
// and capped_operands rounds a non-negative vec2 to one, with neither element above `cap`.
#ifndef VKATTN_MATRIX
#define VKATTN_MATRIX
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#include "elements.glsl"

#ifdef BF16
#extension GL_EXT_bfloat16 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int16 : require
#define Operand bfloat16_t
#define OPERAND_FORMAT FORMAT_BF16
// Drivers may truncate when they convert to bf16, which doubles the error. to_operand is for finite values.
#define to_operand(x) uintBitsToBFloat16EXT(uint16_t((floatBitsToUint(x) + 0x8000u) >> 16))
#define OperandPair bf16vec2
#define operands_of(word) uintBitsToBFloat16EXT(unpackUint2x16(word))
#define capped_operands(pair, cap) \
    uintBitsToBFloat16EXT(u16vec2(min(floatBitsToUint(pair) + 0x8000u, floatBitsToUint(cap)) >> 16))
#define pack_operands(pair) pack_pair(FORMAT_BF16, pair)
#else
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#define Operand float16_t
#define OPERAND_FORMAT FORMAT_FP16
#define to_operand(x) float16_t(x)
#define OperandPair f16vec2
#define operands_of(word) unpackFloat2x16(word)
#define capped_operands(pair, cap) min(f16vec2(pair), f16vec2(cap))
#define pack_operands(pair) packFloat2x16(f16vec2(pair))
#endif

// With TRANSPOSED defined, and M = N, the driver is given every matrix transposed, and computes Cᵀ += Bᵀ·Aᵀ.
// Nothing changes for the including shader but the fragment layouts.
#ifdef TRANSPOSED
#define MatA coopmat<Operand, gl_ScopeSubgroup, K, M, gl_MatrixUseB>
#define MatB coopmat<Operand, gl_ScopeSubgroup, N, K, gl_MatrixUseA>
#define MatAcc coopmat<float, gl_ScopeSubgroup, N, M, gl_MatrixUseAccumulator>
#define multiply_add(a, b, c) coopMatMulAdd(b, a, c)
#define ROW_MAJOR gl_CooperativeMatrixLayoutColumnMajor
#define COLUMN_MAJOR gl_CooperativeMatrixLayoutRowMajor
#else
#define MatA coopmat<Operand, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define MatB coopmat<Operand, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define MatAcc coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
#define multiply_add coopMatMulAdd
#define ROW_MAJOR gl_CooperativeMatrixLayoutRowMajor
#define COLUMN_MAJOR gl_CooperativeMatrixLayoutColumnMajor
#endif
#define MatSum MatAcc  // another name, which users' shaders may have

#endif
