// Copies words between buffers for the Kompute back end, which can only bind and copy whole tensors.
#version 450

layout(local_size_x = 64) in;

layout(push_constant) uniform Move {
    uint source_word, target_word, count;
    uint first_mask, last_mask;  // the bits of the first and of the last word that are moved
    uint toggle;                 // 1: exclusive-or into the target
} p;

layout(binding = 0) readonly buffer Source { uint source[]; };
layout(binding = 1) buffer Target { uint target[]; };

void main() {
    for (uint i = gl_GlobalInvocationID.x; i < p.count; i += gl_NumWorkGroups.x * gl_WorkGroupSize.x) {
        uint word = source[p.source_word + i];
        uint mask = (i == 0 ? p.first_mask : ~0u) & (i == p.count - 1 ? p.last_mask : ~0u);
        if (p.toggle != 0 || mask != ~0u) {
            uint old = target[p.target_word + i];
            word = p.toggle != 0 ? old ^ word : (old & ~mask) | (word & mask);
        }
        target[p.target_word + i] = word;
    }
}
