#version 450
// Softmax along the keys of fp32 scores, in place. Padded keys become 0, and so does a row that is all -inf.

// The rows of a workgroup. Key-major scores take several, so that neighbouring invocations read neighbouring words.
layout(constant_id = 0) const uint group_rows = 1;
layout(constant_id = 1) const bool has_sinks = false;
layout(constant_id = 2) const bool has_lse = false;

layout(push_constant) uniform Push {
    uint first_group;
    uint rows, heads, q_len, kv_len, padded_kv;
    uint head_stride, query_stride, key_stride;
    uint sinks_offset;
} p;

#include "grid.glsl"

layout(binding = 0) buffer Scores { float scores[]; };
layout(binding = 1) readonly buffer Sinks { float sinks[]; };
layout(binding = 2) writeonly buffer Lse { float lse[]; };

shared float partial[GROUP_SIZE];

// The largest value, or the sum, among the invocations that share this one's row.
float across_row(float value, bool largest) {
    uint own = gl_LocalInvocationID.x;
    partial[own] = value;
    barrier();
    for (uint reach = GROUP_SIZE / 2; reach >= group_rows; reach /= 2) {
        if (own < reach) {
            float other = partial[own + reach];
            partial[own] = largest ? max(partial[own], other) : partial[own] + other;
        }
        barrier();
    }
    value = partial[own % group_rows];
    barrier();
    return value;
}

float weight(float score, float top) {
    precise float below = score - top;
    return below < -87.0 ? 0.0 : exp(below);
}

void main() {
    const float MINUS_INFINITY = uintBitsToFloat(0xFF800000u), LOWEST = uintBitsToFloat(0xFF7FFFFFu);
    uint row = group_index() * group_rows + gl_LocalInvocationID.x % group_rows;
    uint lane = gl_LocalInvocationID.x / group_rows, lanes = GROUP_SIZE / group_rows;
    uint head = row / p.q_len, first = head * p.head_stride + row % p.q_len * p.query_stride;
    // A surplus invocation has no keys, but must reach the barriers.
    bool live = row < p.rows;
    uint keys = live ? p.kv_len : 0;

    float sink = has_sinks ? sinks[p.sinks_offset + head % p.heads] : MINUS_INFINITY;
    if (sink > -LOWEST) sink = -LOWEST;
    float top = max(sink, LOWEST);
    for (uint key = lane; key < keys; key += lanes) top = max(top, scores[first + key * p.key_stride]);
    top = across_row(top, true);

    float total = has_sinks && lane == 0 ? weight(sink, top) : 0.0;
    for (uint key = lane; key < keys; key += lanes) total += weight(scores[first + key * p.key_stride], top);
    total = across_row(total, false);
    if (!live) return;

    float share = total == 0.0 ? 0.0 : 1.0 / total;
    for (uint key = lane; key < p.padded_kv; key += lanes) {
        uint at = first + key * p.key_stride;
        scores[at] = key < keys ? weight(scores[at], top) * share : 0.0;
    }
    if (has_lse && lane == 0) lse[row] = total == 0.0 ? MINUS_INFINITY : top + log(total);
}
