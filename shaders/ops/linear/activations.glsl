// Reads the activations x. An octet is 8 adjacent columns: 16 bytes of a 16-bit format, and a quarter of a group.
// A token past the last reads as the last, so callers need no bounds check.
#ifndef VKATTN_LINEAR_ACTIVATIONS
#define VKATTN_LINEAR_ACTIVATIONS
#include "elements.glsl"

layout(constant_id = X_ID) const uint X_FORMAT = FORMAT_FP16;
layout(binding = X_BINDING) readonly buffer Activations { uvec4 x[]; };

// These two are for 16-bit formats only.
uint first_octet_of(uint token) { return (p.x_offset + min(token, p.tokens - 1) * p.x_stride) / 8; }
uvec4 load_octet_bits(uint token, uint octet) { return x[first_octet_of(token) + octet]; }

mat2x4 load_octet(uint token, uint octet) {
    if (X_FORMAT == FORMAT_FP32) {
        uint at = (p.x_offset + min(token, p.tokens - 1) * p.x_stride) / 4 + octet * 2;
        return mat2x4(uintBitsToFloat(x[at]), uintBitsToFloat(x[at + 1]));
    }
    uvec4 bits = load_octet_bits(token, octet);
    return mat2x4(unpack_quad(X_FORMAT, bits.xy), unpack_quad(X_FORMAT, bits.zw));
}

layout(binding = X_BINDING) readonly buffer ActivationPairs { uvec2 x_pairs[]; };

vec4 load_vec4(uint token, uint first_column) {
    uint at = (p.x_offset + min(token, p.tokens - 1) * p.x_stride + first_column) / 4;
    return X_FORMAT == FORMAT_FP32 ? uintBitsToFloat(x[at]) : unpack_quad(X_FORMAT, x_pairs[at]);
}

// Before x is rounded to fp16, it is prescaled by the power of two that brings its largest magnitude into
// [2^14, 2^15), and the results are unscaled by the inverse. `exponent` is that magnitude's biased fp32 exponent.
// From MIN_EXPONENT up, both factors are normal numbers.
const uint MIN_EXPONENT = 24;
float prescale_for(uint exponent) { return uintBitsToFloat((268 - exponent) << 23); }
float unscale_for(uint exponent) { return uintBitsToFloat((exponent - 14) << 23); }

uint max_exponent(vec4 values) {
    vec4 sizes = abs(values);
    return floatBitsToUint(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w))) >> 23;
}

#endif
