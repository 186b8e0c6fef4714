// Reads the bias, adds the residual and writes the result, a quad of rows at a time.
#ifndef VKATTN_LINEAR_RESULTS
#define VKATTN_LINEAR_RESULTS
#include "common.glsl"
#include "fp16.glsl"

layout(constant_id = RESULTS_ID) const uint RESULT_FORMAT = FORMAT_FP32;
layout(constant_id = RESULTS_ID + 1) const bool WHOLE_QUADS = false;  // 4 divides the rows, strides and offsets
layout(constant_id = RESIDUAL_ID) const uint RESIDUAL_FORMAT = FORMAT_NONE;

layout(binding = RESULTS_BINDING) buffer Result { uint result[]; };
layout(binding = RESULTS_BINDING) writeonly buffer ResultPairs { uvec2 result_pairs[]; };
layout(binding = RESULTS_BINDING) writeonly buffer ResultVectors { vec4 result_vectors[]; };
layout(binding = RESULTS_BINDING + 1) readonly buffer Bias { uint bias[]; };
layout(binding = RESIDUAL_BINDING) readonly buffer Residual { uint residual[]; };
layout(binding = RESIDUAL_BINDING) readonly buffer ResidualVectors { vec4 residual_vectors[]; };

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

void store_quad(uint token, uint quad, vec4 values) {
    if (token >= p.tokens || quad * 4 >= p.rows) return;
    uint at = p.result_offset + (gl_WorkGroupID.z * p.tokens + token) * p.result_stride + quad * 4;
    uint residual_at = p.residual_offset + token * p.residual_stride + quad * 4;
    if (RESIDUAL_FORMAT == FORMAT_FP32 && WHOLE_QUADS) {
        values += residual_vectors[residual_at / 4];
    } else if (RESIDUAL_FORMAT != FORMAT_NONE) {
        REPEAT(r, 4) values[r] += LOAD_ELEMENT(residual, RESIDUAL_FORMAT, residual_at + min(r, p.rows - 1 - quad * 4));
    }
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

#endif
