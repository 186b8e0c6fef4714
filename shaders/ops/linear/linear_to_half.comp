// Rounds x to fp16 for the matrix units. A first pass finds each token's largest exponent, and a second prescales the
// token by it (see activations.glsl). token_scales gets the factors that undo that.
// Grid: (1, tokens).
#version 450
#include "common.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 64;

layout(push_constant) uniform Parameters {
    uint x_offset;
    uint tokens, vectors;  // a vector is 4 columns
    uint x_stride;
} p;

#define X_ID 2
#define X_BINDING 0
#include "activations.glsl"
#include "fp16.glsl"

layout(constant_id = 3) const uint CACHED = 8;  // vectors that an invocation keeps in registers between the two passes

layout(binding = 1) writeonly buffer Halves { uvec2 halves[]; };
layout(binding = 2) writeonly buffer TokenScales { float token_scales[]; };

shared uint token_exponent;

void store_vec4(uint vector, vec4 values) {
    uvec2 words = uvec2(pack_nearest(FORMAT_FP16, values.xy), pack_nearest(FORMAT_FP16, values.zw));
    if (vector < p.vectors) halves[gl_WorkGroupID.y * p.vectors + vector] = words;
}

void main() {
    uint token = gl_WorkGroupID.y, thread = gl_LocalInvocationID.x;
    vec4 cached[CACHED];
    REPEAT(i, CACHED) cached[i] = load_vec4(token, min(i * THREADS + thread, p.vectors - 1) * 4);
    if (thread == 0) token_exponent = MIN_EXPONENT;
    barrier();

    uint exponent = 0;
    REPEAT(i, CACHED) exponent = max(exponent, max_exponent(cached[i]));
    for (uint vector = CACHED * THREADS + thread; vector < p.vectors; vector += THREADS) {
        exponent = max(exponent, max_exponent(load_vec4(token, vector * 4)));
    }
    atomicMax(token_exponent, exponent);
    barrier();

    float prescale = prescale_for(token_exponent);
    if (thread == 0) token_scales[token] = unscale_for(token_exponent);
    REPEAT(i, CACHED) store_vec4(i * THREADS + thread, cached[i] * prescale);
    for (uint vector = CACHED * THREADS + thread; vector < p.vectors; vector += THREADS) {
        store_vec4(vector, load_vec4(token, vector * 4) * prescale);
    }
}
