// What the kernels on the matrix units have in common: the problem, and the shape of one product, [M,K] × [K,N].
#extension GL_KHR_shader_subgroup_vote : require
#include "matrix.glsl"
#include "problem.glsl"
#include "masking.glsl"
#include "chunks.glsl"

layout(constant_id = 26) const uint M = 16;
layout(constant_id = 27) const uint N = 16;
layout(constant_id = 28) const uint K = 16;

#include "matrix_fragments.glsl"

// A chunk of K or V converted to the operand type, fp16 or bf16.
uvec4 operands_in(Chunk chunk) {
    if (KV_FORMAT == OPERAND_FORMAT) return chunk.low;
    vec4 low = quad_in(KV_FORMAT, chunk, 0), high = quad_in(KV_FORMAT, chunk, 1);
    return uvec4(pack_operands(low.xy), pack_operands(low.zw), pack_operands(high.xy), pack_operands(high.zw));
}
