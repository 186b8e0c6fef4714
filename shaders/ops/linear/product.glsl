// What the kernels of `linear` share: result[token, row] = sum of weights[row, :] * x[token, :], plus bias[row].
// The rows of x start on 16 bytes and hold whole groups. Workgroups along z take p.split_groups groups each, and
// write results of their own for linear_sum.comp to add.
#ifndef VKATTN_QUANT_PRODUCT
#define VKATTN_QUANT_PRODUCT

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 64;

layout(push_constant) uniform Parameters {
    uint weights_offset, x_offset, result_offset, bias_offset, token_scales_offset;
    uint rows, groups, tokens;
    uint x_stride, result_stride, split_groups;
    uint bias_format;
    bool has_bias, has_token_scales;
    float weight_gain, weight_loss;  // a power of two, and its inverse
    uint zero;  // which compilers cannot know
} p;

#define LAYOUT_ID 2
#define X_ID 6
#define X_BINDING 1
#define RESULTS_ID 7
#define RESULTS_BINDING 2
#include "activations.glsl"
#include "layout.glsl"
#include "results.glsl"

layout(binding = 4) readonly buffer TokenScales { float token_scales[]; };

uint last_quad() { return (p.rows - 1) / 4; }
uint first_group() { return gl_WorkGroupID.z * p.split_groups; }
uint end_group() { return min(first_group() + p.split_groups, psc(groups)); }

// What undoes the scaling of a token into the range of fp16.
float token_scale(uint token) {
    if (!p.has_token_scales) return 1;
    return token_scales[p.token_scales_offset + min(token, p.tokens - 1)];
}

#endif
