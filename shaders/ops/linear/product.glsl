// What the product kernels share: result[token, row] = dot(weights[row, :], x[token, :]) + bias[row] + residual.
// The rows of x start on 16 bytes and hold whole groups (see layout.glsl for the words).
// Split-K: workgroups along z take p.split_groups groups each, and write partial results for linear_sum.comp to add.
// The including shader defines RESIDUAL_ID, the first constant id after its own. prologue.glsl's follow that.
#ifndef VKATTN_LINEAR_PRODUCT
#define VKATTN_LINEAR_PRODUCT

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 64;

layout(push_constant) uniform Parameters {
    uint weights_offset, x_offset, result_offset, bias_offset, token_scales_offset;
    uint rows, groups, tokens;
    uint x_stride, result_stride, split_groups;
    uint bias_format;
    bool has_bias, has_token_scales;
    float weight_prescale, weight_unscale;  // the power of two that fits weights in fp16, and its inverse
    uint zero;  // 0, but opaque to the compiler: see in_register
    uint residual_offset, residual_stride;
    uint norm_offset, gate_offset, gate_stride;
    float inverse_depth, eps;
} p;

#define LAYOUT_ID 2
#define X_ID 6
#define X_BINDING 1
#define RESULTS_ID 7
#define RESULTS_BINDING 2
#define RESIDUAL_BINDING 5
#define PROLOGUE_ID RESIDUAL_ID + 2
#define PROLOGUE_BINDING 6
#include "activations.glsl"
#include "layout.glsl"
#include "results.glsl"

layout(binding = 4) readonly buffer TokenScales { float token_scales[]; };

uint last_quad() { return (p.rows - 1) / 4; }
uint first_group() { return gl_WorkGroupID.z * p.split_groups; }
uint end_group() { return min(first_group() + p.split_groups, psc(groups)); }

// The factor that undoes linear_to_half.comp's prescaling of a token.
float token_scale(uint token) {
    if (!p.has_token_scales) return 1;
    return token_scales[p.token_scales_offset + min(token, p.tokens - 1)];
}

#endif
