// result[t, r] = sums[t, r] * factors[t] + addend[t, r], where the addend is a bias or the sum of earlier columns.
// Grid: (rows, tokens).
#version 450
#include "common.glsl"
#include "elements.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 0) const uint FORMAT = FORMAT_FP32;
layout(constant_id = 1) const bool ADD = false;
layout(constant_id = 2) const uint ADDEND_FORMAT = FORMAT_FP32;
layout(push_constant) uniform Sizes {
    uint rows;
    uint addend_offset, addend_token_stride, addend_row_stride;
    uint result_offset, result_token_stride, result_row_stride;
} p;

layout(binding = 0) readonly buffer Sums { float sums[]; };
layout(binding = 1) readonly buffer Factors { float factors[]; };
layout(binding = 2) readonly buffer Addend { uint addend[]; };
layout(binding = 3) buffer Result { uint result[]; };

void main() {
    uint row = gl_GlobalInvocationID.x, token = gl_GlobalInvocationID.y;
    if (row >= p.rows) return;
    float value = sums[token * p.rows + row] * factors[token];
    uint at = p.addend_offset + token * p.addend_token_stride + row * p.addend_row_stride;
    if (ADD) value += LOAD_ELEMENT(addend, ADDEND_FORMAT, at);
    STORE_ELEMENT(result, FORMAT, p.result_offset + token * p.result_token_stride + row * p.result_row_stride, value)
}
