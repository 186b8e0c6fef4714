// Copies the parameter block, and behind it the tables that have no binding of their own (side_inputs.glsl).
// Grid: (workgroups over the words).
#version 450

layout(local_size_x_id = 0) in;

layout(binding = 0) writeonly buffer Joined { uint joined[]; };

// `end` is where each source stops in `joined`.
#define EACH_SOURCE(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6)
#define BIND(i) layout(binding = 1 + i) readonly buffer Source##i { uint source##i[]; };
EACH_SOURCE(BIND)
#define PUSH(i) uint source##i##_offset, end##i;
layout(push_constant) uniform Sizes { uint joined_offset; EACH_SOURCE(PUSH) } p;

void main() {
    for (uint at = gl_GlobalInvocationID.x; at < p.end6; at += gl_NumWorkGroups.x * gl_WorkGroupSize.x) {
        uint start = 0;
#define COPY(i) \
    if (at >= start && at < p.end##i) joined[p.joined_offset + at] = source##i[p.source##i##_offset + at - start]; \
    start = p.end##i;
        EACH_SOURCE(COPY)
    }
}
