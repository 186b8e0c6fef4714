// fp16 conversions that give the same bits on every device. Built-in ones may flush subnormals or round toward zero.
#ifndef VKATTN_LINEAR_FP16
#define VKATTN_LINEAR_FP16
#include "elements.glsl"

layout(constant_id = 1) const bool NATIVE_HALVES = false;  // this device's are known to do neither

vec2 unpack_fp16_exactly(uint word) {
    if (NATIVE_HALVES) return unpackHalf2x16(word);
    uvec2 bits = uvec2(word << 16, word);
    uvec2 magnitude = (bits >> 3) & 0x0FFFE000u;
    vec2 normal = uintBitsToFloat(magnitude + (112u << 23));
    vec2 value = mix(normal, vec2(magnitude) * (1.0 / 137438953472.0), lessThan(magnitude, uvec2(1u << 23)));
    value = mix(value, uintBitsToFloat(magnitude | 0x70000000u), greaterThanEqual(magnitude, uvec2(31u << 23)));
    return uintBitsToFloat(floatBitsToUint(value) | (bits & 0x80000000u));
}

uint pack_nearest(uint format, vec2 pair) {
    return NATIVE_HALVES && format == FORMAT_FP16 ? packHalf2x16(pair) : pack_pair(format, pair);
}

#endif
