// Copies up to four axes between any strides and formats, or fills them. Bool becomes 0 or 1.
// Grid: (invocations over the elements, or over their pairs with PAIRS; more of them).
#version 450
#include "common.glsl"
#include "elements.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint SOURCE_FORMAT = FORMAT_FP32;  // also stands for any 32-bit type, moved unchanged
layout(constant_id = 2) const uint TARGET_FORMAT = FORMAT_FP32;
layout(constant_id = 3) const bool PAIRS = false;  // the target's rows are whole words, so no atomics are needed
layout(constant_id = 4) const bool FILL = false;

layout(binding = 0) readonly buffer Source { uint source[]; };
layout(binding = 1) buffer Target { uint target[]; };

layout(push_constant) uniform Sizes {
    uint count, size1, size2, size3;
    uint source_offset, source0, source1, source2, source3;
    uint target_offset, target0, target1, target2, target3;
    uint fill_bits;  // one element of the target
} p;

uint converted(uint index) {
    if (FILL) return p.fill_bits;
    if (SOURCE_FORMAT == TARGET_FORMAT) return LOAD_BITS(source, SOURCE_FORMAT, index);
    float value = SOURCE_FORMAT == FORMAT_BOOL ? float(LOAD_BOOL(source, index)) : LOAD_ELEMENT(source, SOURCE_FORMAT, index);
    return TARGET_FORMAT == FORMAT_FP32 ? floatBitsToUint(value) : half_bits(TARGET_FORMAT, value);
}

void main() {
    uint flat_index = (gl_WorkGroupID.y * gl_NumWorkGroups.x * gl_WorkGroupSize.x + gl_GlobalInvocationID.x) * (PAIRS ? 2 : 1);
    if (flat_index >= p.count) return;
    uvec4 at = uvec4(flat_index / p.size3 / p.size2 / p.size1, flat_index / p.size3 / p.size2 % p.size1,
                     flat_index / p.size3 % p.size2, flat_index % p.size3);
    uint from = p.source_offset + at.x * p.source0 + at.y * p.source1 + at.z * p.source2 + at.w * p.source3;
    uint to = p.target_offset + at.x * p.target0 + at.y * p.target1 + at.z * p.target2 + at.w * p.target3;
    uint bits = converted(from);
    if (TARGET_FORMAT == FORMAT_FP32) target[to] = bits;
    else if (PAIRS) target[to >> 1] = bits | (converted(from + p.source3) << 16);
    else STORE_BITS(target, to >> 1, (to & 1u) * 16, 0xFFFFu, bits)
}
