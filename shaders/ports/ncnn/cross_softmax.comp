// Softmax along the keys, between qk_cross and qkv_cross. A workgroup takes one row of texels, and with
// TO_PACK 4 each component is a different query. A row of -inf gives zeros. The grid is (rows, heads) workgroups.
#version 450
#include "access.glsl"
#include "common.glsl"
#include "packs.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 32;
#define SHARES THREADS
#include "shares.glsl"

layout(push_constant) uniform Sizes {
    int keys;
} p;

TO_INPUT(0, scores);
TO_OUTPUT(1, probs);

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
    for (int key = thread; key < p.keys; key += int(THREADS)) row_max = max(row_max, score_at(key));
    row_max = join_shares(row_max, true);

    vec4 row_sum = vec4(0);
    for (int key = thread; key < p.keys; key += int(THREADS)) row_sum += prob_of(score_at(key), row_max);
    row_sum = total_of_shares(row_sum);

    vec4 divisor = mix(row_sum, vec4(1), equal(row_sum, vec4(0)));
    for (int key = thread; key < p.keys; key += int(THREADS)) {
        to_store(probs, texel(key), ivec2(p.keys, 0), to_float(prob_of(score_at(key), row_max) / divisor));
    }
}
