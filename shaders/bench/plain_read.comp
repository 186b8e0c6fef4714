// The limit of memory: reads every word once. A workgroup writes only the sum of its words, to show that it did.
#version 450
#include "common.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint LOADS = 16;

layout(binding = 0) readonly buffer Source { uvec4 source[]; };
layout(binding = 1) writeonly buffer Sums { uint sums[]; };

shared uint total;

void main() {
    if (gl_LocalInvocationIndex == 0) total = 0;
    barrier();
    uvec4 sum = uvec4(0);
    REPEAT(i, LOADS) sum += source[(gl_WorkGroupID.x * LOADS + i) * gl_WorkGroupSize.x + gl_LocalInvocationIndex];
    atomicAdd(total, sum.x + sum.y + sum.z + sum.w);
    barrier();
    if (gl_LocalInvocationIndex == 0) sums[gl_WorkGroupID.x] = total;
}
