// Softmax along the keys, between qk_cross and qkv_cross. A workgroup takes one row of texels, and with
// TO_PACK 4 each component is a different query. A row of -inf gives zeros. The grid is (rows, heads) workgroups.
#version 450
#include "access.glsl"
#include "common.glsl"
#include "packs.glsl"

#define THREADS 32
layout(local_size_x = THREADS) in;

layout(push_constant) uniform Sizes {
    int keys;
} p;

TO_INPUT(0, scores);
TO_OUTPUT(1, probs);

shared vec4 maxima[THREADS];
shared vec4 sums[THREADS];

ivec3 texel(int key) { return ivec3(key, gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x, 0); }

vec4 score_at(int key) { return vec4(to_load(scores, texel(key), ivec2(p.keys, 0))); }

// Exactly 0 far below the maximum, whatever the driver's exp makes of -inf.
vec4 prob_of(vec4 score, vec4 row_max) {
    vec4 gap = score - row_max;
    return mix(exp(gap), vec4(0), lessThan(gap, vec4(-87)));
}

void main() {
    int thread = int(gl_LocalInvocationID.x);

    // Starting from the lowest finite value keeps -inf minus -inf out of a hidden row.
    vec4 row_max = vec4(uintBitsToFloat(0xFF7FFFFFu));
    for (int key = thread; key < p.keys; key += THREADS) row_max = max(row_max, score_at(key));
    maxima[thread] = row_max;
    barrier();
    [[dont_unroll]] for (int other = 0; other < THREADS; other++) row_max = max(row_max, maxima[other]);

    vec4 row_sum = vec4(0);
    for (int key = thread; key < p.keys; key += THREADS) row_sum += prob_of(score_at(key), row_max);
    sums[thread] = row_sum;
    barrier();
    row_sum = vec4(0);
    [[dont_unroll]] for (int other = 0; other < THREADS; other++) row_sum += sums[other];

    vec4 divisor = mix(row_sum, vec4(1), equal(row_sum, vec4(0)));
    for (int key = thread; key < p.keys; key += THREADS) {
        to_store(probs, texel(key), ivec2(p.keys, 0), to_float(prob_of(score_at(key), row_max) / divisor));
    }
}
