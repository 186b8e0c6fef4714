// Rounds tokens to fp16 for the matrix units, each times the power of two that brings its largest value near 2^15.
// Grid: (1, tokens).
#version 450
#include "common.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 64;

layout(push_constant) uniform Parameters {
    uint x_offset;
    uint tokens, fours;
    uint x_stride;
} p;

#define X_ID 2
#define X_BINDING 0
#include "activations.glsl"
#include "halves.glsl"

layout(constant_id = 3) const uint HELD = 8;  // vectors that an invocation keeps in registers between the two passes

layout(binding = 1) writeonly buffer Halves { uvec2 halves[]; };
layout(binding = 2) writeonly buffer TokenScales { float token_scales[]; };

shared uint top_exponent;

void store_four(uint four, vec4 values) {
    uvec2 words = uvec2(nearest_pair(FORMAT_FP16, values.xy), nearest_pair(FORMAT_FP16, values.zw));
    if (four < p.fours) halves[gl_WorkGroupID.y * p.fours + four] = words;
}

void main() {
    uint token = gl_WorkGroupID.y, thread = gl_LocalInvocationID.x;
    vec4 held[HELD];
    REPEAT(i, HELD) held[i] = load_four(token, min(i * THREADS + thread, p.fours - 1) * 4);
    if (thread == 0) top_exponent = LEAST_EXPONENT;
    barrier();

    uint exponent = 0;
    REPEAT(i, HELD) exponent = max(exponent, largest_exponent(held[i]));
    for (uint four = HELD * THREADS + thread; four < p.fours; four += THREADS) {
        exponent = max(exponent, largest_exponent(load_four(token, four * 4)));
    }
    atomicMax(top_exponent, exponent);
    barrier();

    float gain = gain_for(top_exponent);
    if (thread == 0) token_scales[token] = loss_for(top_exponent);
    REPEAT(i, HELD) store_four(i * THREADS + thread, held[i] * gain);
    for (uint four = HELD * THREADS + thread; four < p.fours; four += THREADS) {
        store_four(four, load_four(token, four * 4) * gain);
    }
}
