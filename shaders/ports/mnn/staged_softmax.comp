#version 450
// Softmax along the keys of fp32 scores, in place. Padded keys become 0, and so does a row that is all -inf.
// SHARES invocations share a row, and each takes 4 keys at a time.

layout(constant_id = 0) const bool has_sinks = false;
layout(constant_id = 1) const bool has_lse = false;
layout(constant_id = 2) const bool aligned = false;  // each 4 keys are one aligned vector
layout(constant_id = 3) const uint SHARES = 64;

layout(push_constant) uniform Push {
    uint first_group;
    uint rows, heads, q_len, kv_len, padded_kv;
    uint head_stride, query_stride, key_stride;
    uint sinks_offset;
} p;

#define THREADS_ID 4
#include "grid.glsl"
#include "shares.glsl"

layout(binding = 0) buffer Scores { float scores[]; };
layout(binding = 0) buffer ScoreQuads { vec4 score_quads[]; };
layout(binding = 1) readonly buffer Sinks { float sinks[]; };
layout(binding = 2) writeonly buffer Lse { float lse[]; };

#define MINUS_INFINITY uintBitsToFloat(0xFF800000u)
#define LOWEST uintBitsToFloat(0xFF7FFFFFu)
const uvec4 IOTA = uvec4(0, 1, 2, 3);

uint first;  // of the row

vec4 load_scores(uint key) {
    uvec4 at = first + min(key + IOTA, p.padded_kv - 1) * p.key_stride;
    vec4 values = aligned ? score_quads[at.x / 4] : vec4(scores[at.x], scores[at.y], scores[at.z], scores[at.w]);
    return mix(vec4(MINUS_INFINITY), values, lessThan(key + IOTA, uvec4(p.kv_len)));
}

void store_probs(uint key, vec4 probs) {
    probs = mix(vec4(0), probs, lessThan(key + IOTA, uvec4(p.kv_len)));
    if (aligned) score_quads[(first + key) / 4] = probs;
    else REPEAT(i, 4) if (key + i < p.padded_kv) scores[first + (key + i) * p.key_stride] = probs[i];
}

vec4 probs_of(vec4 values, float row_max) {
    precise vec4 difference = values - row_max;
    return mix(exp(difference), vec4(0), lessThan(difference, vec4(-87)));
}

void main() {
    uint row = workgroup_index() * GROUP_SUMS + own_sum(), head = row / p.q_len;
    first = head * p.head_stride + row % p.q_len * p.query_stride;
    // An out-of-range invocation has no keys, but must reach the barriers.
    bool in_range = row < p.rows;
    uint keys = in_range ? p.padded_kv : 0, start = own_share() * 4;

    float sink = has_sinks ? sinks[p.sinks_offset + head % p.heads] : MINUS_INFINITY;
    if (sink > -LOWEST) sink = -LOWEST;
    vec4 maxima = vec4(max(sink, LOWEST));
    for (uint key = start; key < keys; key += SHARES * 4) maxima = max(maxima, load_scores(key));
    float row_max = join_shares(vec4(max(max(maxima.x, maxima.y), max(maxima.z, maxima.w))), true).x;

    vec4 sums = vec4(has_sinks && start == 0 ? probs_of(vec4(sink), row_max).x : 0.0, 0, 0, 0);
    for (uint key = start; key < keys; key += SHARES * 4) sums += probs_of(load_scores(key), row_max);
    float row_sum = total_of_shares(vec4(sums.x + sums.y + (sums.z + sums.w))).x;

    float inverse_sum = row_sum == 0.0 ? 0.0 : 1.0 / row_sum;
    for (uint key = start; key < keys; key += SHARES * 4) {
        store_probs(key, probs_of(load_scores(key), row_max) * inverse_sum);
    }
    if (has_lse && in_range && start == 0) lse[row] = row_sum == 0.0 ? MINUS_INFINITY : row_max + log(row_sum);
}
