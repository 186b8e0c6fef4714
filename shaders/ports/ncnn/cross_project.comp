// A projection of the multi-head layer: y[t,r] = Σ_c x[t,c] · weight[r,c] + bias[r], summed in fp32.
// An invocation makes 4 tokens by 4 outputs, and a workgroup 32 by 32. Rows are dense.
#version 450
#include "common.glsl"
#include "elements.glsl"

#define SIDE 8
layout(local_size_x = SIDE, local_size_y = SIDE) in;

layout(constant_id = 0) const uint X_FORMAT = FORMAT_FP32;
layout(constant_id = 1) const uint WEIGHT_FORMAT = FORMAT_FP32;
layout(constant_id = 2) const uint BIAS_FORMAT = FORMAT_FP32;
layout(constant_id = 3) const uint Y_FORMAT = FORMAT_FP32;

layout(push_constant) uniform Sizes {
    uint tokens, outputs, depth;
    uint x_offset, weight_offset, bias_offset, y_offset;
    uint y_stride;
    uint has_bias;
} p;

layout(binding = 0) readonly buffer X { uint x[]; };
layout(binding = 1) readonly buffer Weight { uint weight[]; };
layout(binding = 2) readonly buffer Bias { uint bias[]; };
layout(binding = 3) buffer Y { uint y[]; };

shared vec4 x_tile[SIDE][SIDE];       // [depth][four tokens]
shared vec4 weight_tile[SIDE][SIDE];  // [depth][four outputs]

void main() {
    uvec2 local = gl_LocalInvocationID.xy;
    uint first_token = gl_GlobalInvocationID.y * 4;
    uint loaded_output = (gl_WorkGroupID.x * SIDE + local.y) * 4;

    mat4 sums = mat4(0);  // a token in each column
    for (uint first = 0; first < p.depth; first += SIDE) {
        // Neighbouring invocations read neighbouring channels. Rows past the last repeat it, and are never stored.
        uint channel = first + local.x;
        vec4 xs = vec4(0), weights = vec4(0);
        if (channel < p.depth) REPEAT(i, 4) {
            uint in_x = p.x_offset + min(first_token + i, p.tokens - 1) * p.depth + channel;
            uint in_weight = p.weight_offset + min(loaded_output + i, p.outputs - 1) * p.depth + channel;
            xs[i] = LOAD_ELEMENT(x, X_FORMAT, in_x);
            weights[i] = LOAD_ELEMENT(weight, WEIGHT_FORMAT, in_weight);
        }
        x_tile[local.x][local.y] = xs;
        weight_tile[local.x][local.y] = weights;
        barrier();
        REPEAT(c, SIDE) sums += outerProduct(weight_tile[c][local.x], x_tile[c][local.y]);
        barrier();
    }

    for (uint i = 0; i < 16; i++) {
        uint token = first_token + i / 4, row = gl_GlobalInvocationID.x * 4 + i % 4;
        if (token >= p.tokens || row >= p.outputs) continue;
        float value = sums[i / 4][i % 4];
        if (p.has_bias != 0) value += LOAD_ELEMENT(bias, BIAS_FORMAT, p.bias_offset + row);
        STORE_ELEMENT(y, Y_FORMAT, p.y_offset + token * p.y_stride + row, value)
    }
}
