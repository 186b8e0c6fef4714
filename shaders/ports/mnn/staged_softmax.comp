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

shared float partial[THREADS];

// The largest value, or the sum, among the invocations that share this one's row.
float reduce_row(float value, bool is_max) {
    uint thread = gl_LocalInvocationID.x;
    partial[thread] = value;
    barrier();
    for (uint stride = THREADS / 2; stride >= group_rows; stride /= 2) {
        if (thread < stride) {
            float other = partial[thread + stride];
            partial[thread] = is_max ? max(partial[thread], other) : partial[thread] + other;
        }
        barrier();
    }
    value = partial[thread % group_rows];
    barrier();
    return value;
}

float prob_of(float score, float row_max) {
    precise float difference = score - row_max;
    return difference < -87.0 ? 0.0 : exp(difference);
}

void main() {
    const float MINUS_INFINITY = uintBitsToFloat(0xFF800000u), LOWEST = uintBitsToFloat(0xFF7FFFFFu);
    uint row = workgroup_index() * group_rows + gl_LocalInvocationID.x % group_rows;
    uint row_thread = gl_LocalInvocationID.x / group_rows, row_threads = THREADS / group_rows;
    uint head = row / p.q_len, first = head * p.head_stride + row % p.q_len * p.query_stride;
    // An out-of-range invocation has no keys, but must reach the barriers.
    bool in_range = row < p.rows;
    uint keys = in_range ? p.kv_len : 0;

    float sink = has_sinks ? sinks[p.sinks_offset + head % p.heads] : MINUS_INFINITY;
    if (sink > -LOWEST) sink = -LOWEST;
    float row_max = max(sink, LOWEST);
    for (uint key = row_thread; key < keys; key += row_threads) {
        row_max = max(row_max, scores[first + key * p.key_stride]);
    }
    row_max = reduce_row(row_max, true);

    float row_sum = has_sinks && row_thread == 0 ? prob_of(sink, row_max) : 0.0;
    for (uint key = row_thread; key < keys; key += row_threads) {
        row_sum += prob_of(scores[first + key * p.key_stride], row_max);
    }
    row_sum = reduce_row(row_sum, false);
    if (!in_range) return;

    float inverse_sum = row_sum == 0.0 ? 0.0 : 1.0 / row_sum;
    for (uint key = row_thread; key < p.padded_kv; key += row_threads) {
        uint at = first + key * p.key_stride;
        scores[at] = key < keys ? prob_of(scores[at], row_max) * inverse_sum : 0.0;
    }
    if (has_lse && row_thread == 0) lse[row] = row_sum == 0.0 ? MINUS_INFINITY : row_max + log(row_sum);
}
