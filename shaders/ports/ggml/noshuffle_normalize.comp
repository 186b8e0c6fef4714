// Widens each token to fp32 and scales it by a power of two into fp16's range. `factors` undo the scaling.
// Grid: a workgroup per token.
#version 450
#include "common.glsl"
#include "elements.glsl"

const int TARGET_EXPONENT = 14;  // the largest magnitude lands in [2^14, 2^15), so that rounding cannot overflow

layout(local_size_x_id = 1) in;
layout(constant_id = 0) const uint FORMAT = FORMAT_FP32;
layout(constant_id = 1) const uint THREADS = 64;
layout(push_constant) uniform Sizes { uint k, x_offset, token_stride, column_stride; } p;

layout(binding = 0) readonly buffer Activations { uint x[]; };
layout(binding = 1) writeonly buffer Scaled { float scaled[]; };
layout(binding = 2) writeonly buffer Factors { float factors[]; };

shared uint largest;

float activation(uint column) {
    uint index = p.x_offset + gl_WorkGroupID.x * p.token_stride + column * p.column_stride;
    return LOAD_ELEMENT(x, FORMAT, index);
}

float power_of_two(int exponent) { return intBitsToFloat((127 + exponent) << 23); }

void main() {
    if (gl_LocalInvocationIndex == 0) largest = 0;
    barrier();
    uint thread_max = 0;
    for (uint c = gl_LocalInvocationIndex; c < p.k; c += THREADS) {
        thread_max = max(thread_max, floatBitsToUint(activation(c)) << 1);  // without the sign, bits sort as magnitudes
    }
    atomicMax(largest, thread_max);
    barrier();

    int exponent = max(int(largest >> 24) - 127 - TARGET_EXPONENT, -126);
    for (uint c = gl_LocalInvocationIndex; c < p.k; c += THREADS) {
        scaled[gl_WorkGroupID.x * p.k + c] = activation(c) * power_of_two(-exponent);
    }
    if (gl_LocalInvocationIndex == 0) factors[gl_WorkGroupID.x] = power_of_two(exponent);
}
