// Reads the bias, applies the activation, adds the residual and writes the result, a quad of rows at a time.
#ifndef VKATTN_LINEAR_RESULTS
#define VKATTN_LINEAR_RESULTS
#include "common.glsl"
#include "fp16.glsl"
#include "sigmoid.glsl"

layout(constant_id = RESULTS_ID) const uint RESULT_FORMAT = FORMAT_FP32;
layout(constant_id = RESULTS_ID + 1) const bool WHOLE_QUADS = false;  // 4 divides the rows, strides and offsets
layout(constant_id = RESIDUAL_ID) const uint RESIDUAL_FORMAT = FORMAT_NONE;
const uint RESULT_PLAIN = 0, RESULT_SILU = 1, RESULT_GELU_TANH = 2, RESULT_GELU = 3, RESULT_RELU = 4;
layout(constant_id = RESIDUAL_ID + 1) const uint RESULT_ACTIVATION = RESULT_PLAIN;

layout(binding = RESULTS_BINDING) buffer Result { uint result[]; };
layout(binding = RESULTS_BINDING) writeonly buffer ResultPairs { uvec2 result_pairs[]; };
layout(binding = RESULTS_BINDING) writeonly buffer ResultVectors { vec4 result_vectors[]; };
layout(binding = RESULTS_BINDING + 1) readonly buffer Bias { uint bias[]; };
layout(binding = RESIDUAL_BINDING) readonly buffer Residual { uint residual[]; };
layout(binding = RESIDUAL_BINDING) readonly buffer ResidualVectors { vec4 residual_vectors[]; };
layout(binding = RESIDUAL_BINDING) readonly buffer ResidualPairs { uvec2 residual_pairs[]; };

vec4 load_bias(uint quad) {
    vec4 values = vec4(0);
    if (p.has_bias) {
        REPEAT(r, 4) {
            uint index = p.bias_offset + min(quad * 4 + r, p.rows - 1);
            values[r] = LOAD_ELEMENT(bias, p.bias_format, index);
        }
    }
    return values;
}

vec4 activated_result(vec4 x) {
    if (RESULT_ACTIVATION == RESULT_RELU) return mix(x, vec4(0), lessThan(x, vec4(0)));
    if (RESULT_ACTIVATION != RESULT_GELU) return sigmoid_weighted(x, RESULT_ACTIVATION == RESULT_GELU_TANH);
    // The normal distribution's tail, by formula 26.2.17 of Abramowitz and Stegun, which is off by 7.5e-8 at most.
    vec4 t = 1 / (1 + 0.2316419 * abs(x));
    vec4 series = t * (0.127414796 + t * (-0.142248368 + t * (0.710706871 + t * (-0.726576013 + t * 0.530702714))));
    vec4 tail = series * exp2(-0.721347520 * x * x);
    return x * mix(1 - tail, tail, lessThan(x, vec4(0)));
}

// Past the last token or quad, it reads that one.
vec4 load_residual(uint token, uint quad) {
    uint row = min(quad, (p.rows - 1) / 4) * 4;
    uint at = p.residual_offset + min(token, p.tokens - 1) * p.residual_stride + row;
    vec4 values = vec4(0);
    if (RESIDUAL_FORMAT == FORMAT_FP32 && WHOLE_QUADS) {
        values = residual_vectors[at / 4];
    } else if (RESIDUAL_FORMAT != FORMAT_NONE && WHOLE_QUADS) {
        values = unpack_quad(RESIDUAL_FORMAT, residual_pairs[at / 4]);
    } else if (RESIDUAL_FORMAT != FORMAT_NONE) {
        REPEAT(r, 4) values[r] = LOAD_ELEMENT(residual, RESIDUAL_FORMAT, at + min(r, p.rows - 1 - row));
    }
    return values;
}

vec4 finished(vec4 values, vec4 residuals) {
    if (RESULT_ACTIVATION != RESULT_PLAIN) values = activated_result(values);
    return RESIDUAL_FORMAT == FORMAT_NONE ? values : values + residuals;
}

void store_finished(uint token, uint quad, vec4 values) {
    if (token >= p.tokens || quad * 4 >= p.rows) return;
    uint at = p.result_offset + (gl_WorkGroupID.z * p.tokens + token) * p.result_stride + quad * 4;
    if (!WHOLE_QUADS) {
        [[dont_unroll]] for (uint r = 0; r < min(4, p.rows - quad * 4); r++) {
            STORE_ELEMENT(result, RESULT_FORMAT, at + r, values[r])
        }
    } else if (RESULT_FORMAT == FORMAT_FP32) {
        result_vectors[at / 4] = values;
    } else {
        result_pairs[at / 4] = uvec2(pack_nearest(RESULT_FORMAT, values.xy), pack_nearest(RESULT_FORMAT, values.zw));
    }
}

void store_quad(uint token, uint quad, vec4 values) {
    store_finished(token, quad, finished(values, load_residual(token, quad)));
}

#endif
