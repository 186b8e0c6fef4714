// Deals a row's tokens out to BUCKETS, token t to bucket t % BUCKETS, and finds each bucket's highest rank and the sum
// of its weights against that. An invocation takes one bucket. Grid: (workgroups over the buckets, rows).
#version 450
#include "logits.glsl"

layout(constant_id = 1) const uint FORMAT = FORMAT_FP32;
layout(constant_id = 2) const uint BUCKETS = 2048;
layout(constant_id = 3) const bool WEIGHS = true;

layout(binding = 0) readonly buffer Logits { uint logits[]; };
layout(binding = 1) writeonly buffer Summaries { uvec2 summaries[]; };

layout(push_constant) uniform Parameters {
    uint logits_offset, logits_row, vocabulary;
    float temperature;
} p;

DEFINE_RANK_AT

const uint LOADS = 16;  // in flight

void main() {
    for (uint bucket = gl_GlobalInvocationID.x; bucket < BUCKETS; bucket += gl_NumWorkGroups.x * THREADS) {
        uint highest = NEVER;
        float sum = 0;
        for (uint first = bucket; first < p.vocabulary; first += LOADS * BUCKETS) {
            uint ranks[LOADS], before = highest;
            REPEAT(i, LOADS) ranks[i] = rank_at(first + i * BUCKETS);
            REPEAT(i, LOADS) highest = max(highest, ranks[i]);
            if (WEIGHS) {
                sum *= weight_of(before, highest, p.temperature);
                REPEAT(i, LOADS) sum += weight_of(ranks[i], highest, p.temperature);
            }
        }
        summaries[gl_WorkGroupID.y * BUCKETS + bucket] = uvec2(highest, floatBitsToUint(sum));
    }
}
