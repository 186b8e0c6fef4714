// Advances each item's length, ahead of the writes that fill the new slots. An invocation takes an item at a time.
#version 450
#include "lengths.glsl"

layout(local_size_x_id = 0) in;

layout(binding = 0) buffer Lengths { uint lengths[]; };
layout(binding = 1) readonly buffer Counts { int counts[]; };
layout(binding = 2) writeonly buffer Positions { uint positions[]; };  // the old lengths again, for the caller to keep

layout(push_constant) uniform Sizes {
    uint items, new_tokens, capacity, counts_offset, counts_stride;
    bool has_counts;
} p;

void main() {
    for (uint item = gl_GlobalInvocationID.x; item < p.items; item += gl_NumWorkGroups.x * gl_WorkGroupSize.x) {
        uint length = lengths[item], count = p.new_tokens;
        if (p.has_counts) count = uint(clamp(counts[p.counts_offset + item * p.counts_stride], 0, int(count)));
        positions[item] = length;
        OLD_LENGTH(item) = length;
        if (length + count <= p.capacity) lengths[item] = length + count;
        else atomicOr(OVERFLOW_FLAG, 1);
    }
}
