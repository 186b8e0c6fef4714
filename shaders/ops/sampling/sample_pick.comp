// Picks each row's token from the winners of sample_draw.comp's workgroups, of which there are at most THREADS.
// Grid: (1, rows).
#version 450
#include "contest.glsl"

layout(binding = 0) readonly buffer Winners { Candidate winners[]; };
layout(binding = 1) writeonly buffer Result { uint result[]; };
layout(binding = 2) buffer Counter { uint counter[]; };

layout(push_constant) uniform Parameters {
    uint result_offset, result_row, counter_offset, shares;
    float temperature;
    bool advance;  // the counter, so that the next replay draws anew
} p;

void main() {
    uint row = gl_WorkGroupID.y, thread = gl_LocalInvocationID.x;
    Candidate best = NOBODY;
    if (thread < p.shares) best = winners[row * p.shares + thread];
    best = winner_of_workgroup(best, p.temperature);
    if (thread == 0) {
        result[p.result_offset + row * p.result_row] = best.token;
        if (p.advance && row == 0) counter[p.counter_offset]++;
    }
}
