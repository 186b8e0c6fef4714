// Rounds x to fp16 for the matrix units. A first pass finds each token's largest exponent, and a second prescales the
// token by it (see activations.glsl). token_scales gets the factors that undo that, and a norm's (prologue.glsl).
// Without TO_HALF it only applies the prologue, and stores fp32: for the products that cannot do so themselves.
// Grid: (1, tokens).
#version 450
#include "common.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 64;

layout(push_constant) uniform Parameters {
    uint x_offset;
    uint tokens, vectors;  // a vector is 4 columns
    uint x_stride;
    uint norm_offset, gate_offset, gate_stride;
    float inverse_depth, eps;
} p;

#define X_ID 2
#define X_BINDING 0
#define PROLOGUE_ID 5
#define PROLOGUE_BINDING 3
#include "activations.glsl"
#include "prologue.glsl"
#include "fp16.glsl"

layout(constant_id = 3) const uint CACHED = 8;  // vectors that an invocation keeps in registers between the two passes
layout(constant_id = 4) const bool TO_HALF = true;

layout(binding = 1) writeonly buffer Halves { uvec2 halves[]; };
layout(binding = 1) writeonly buffer Floats { vec4 stored_floats[]; };
layout(binding = 2) writeonly buffer TokenScales { float token_scales[]; };

const uint SUMMERS = THREADS < 16 ? THREADS : 16;
shared uint token_exponent;
shared float partial_squares[HAS_NORM ? THREADS : 1];

void store_vec4(uint vector, vec4 values) {
    if (vector >= p.vectors) return;
    uint at = gl_WorkGroupID.y * p.vectors + vector;
    if (TO_HALF) halves[at] = uvec2(pack_nearest(FORMAT_FP16, values.xy), pack_nearest(FORMAT_FP16, values.zw));
    else stored_floats[at] = values;
}

// The sum of `partial_squares`, in two rounds.
float total_squares() {
    uint thread = gl_LocalInvocationID.x;
    if (thread < SUMMERS) {
        float sum = 0;
        REPEAT(i, THREADS / SUMMERS) sum += partial_squares[i * SUMMERS + thread];
        partial_squares[thread] = sum;
    }
    barrier();
    float total = 0;
    REPEAT(i, SUMMERS) total += partial_squares[i];
    return total;
}

void main() {
    uint token = gl_WorkGroupID.y, thread = gl_LocalInvocationID.x;
    vec4 cached[CACHED];
    float squares = 0;
    REPEAT(i, CACHED) {
        float more = 0;
        cached[i] = load_input(token, min(i * THREADS + thread, p.vectors - 1) * 4, more);
        if (i * THREADS + thread < p.vectors) squares += more;
    }
    if (thread == 0) token_exponent = MIN_EXPONENT;
    barrier();

    uint exponent = 0;
    REPEAT(i, CACHED) exponent = max(exponent, max_exponent(cached[i]));
    for (uint vector = CACHED * THREADS + thread; vector < p.vectors; vector += THREADS) {
        exponent = max(exponent, max_exponent(load_input(token, vector * 4, squares)));
    }
    atomicMax(token_exponent, exponent);
    if (HAS_NORM) partial_squares[thread] = squares;
    barrier();

    float factor = HAS_NORM ? norm_factor(total_squares()) : 1;
    float prescale = TO_HALF ? prescale_for(token_exponent) : factor;
    if (TO_HALF && thread == 0) token_scales[token] = unscale_for(token_exponent) * factor;
    REPEAT(i, CACHED) store_vec4(i * THREADS + thread, cached[i] * prescale);
    for (uint vector = CACHED * THREADS + thread; vector < p.vectors; vector += THREADS) {
        store_vec4(vector, load_input(token, vector * 4, squares) * prescale);
    }
}
