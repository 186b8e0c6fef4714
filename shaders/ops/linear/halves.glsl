// Conversions of fp16 that do not depend on the device, which may flush subnormals or round toward zero.
#ifndef VKATTN_QUANT_HALVES
#define VKATTN_QUANT_HALVES
#include "elements.glsl"

layout(constant_id = 1) const bool NATIVE_HALVES = false;  // the device is known to do neither

vec2 exact_halves(uint word) {
    if (NATIVE_HALVES) return unpackHalf2x16(word);
    uvec2 bits = uvec2(word << 16, word);
    uvec2 magnitude = (bits >> 3) & 0x0FFFE000u;
    vec2 normal = uintBitsToFloat(magnitude + (112u << 23));
    vec2 value = mix(normal, vec2(magnitude) * (1.0 / 137438953472.0), lessThan(magnitude, uvec2(1u << 23)));
    value = mix(value, uintBitsToFloat(magnitude | 0x70000000u), greaterThanEqual(magnitude, uvec2(31u << 23)));
    return uintBitsToFloat(floatBitsToUint(value) | (bits & 0x80000000u));
}

uint nearest_pair(uint format, vec2 pair) {
    return NATIVE_HALVES && format == FORMAT_FP16 ? packHalf2x16(pair) : pack_pair(format, pair);
}

#endif
