// The reduction of split-K: adds the splits' partial results, always in the same order, the bias and the residual.
// Grid: (quads / THREADS, tokens).
#version 450
#include "common.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 64;

layout(push_constant) uniform Parameters {
    uint result_offset, bias_offset;
    uint rows, tokens, splits;
    uint result_stride;
    uint bias_format;
    bool has_bias;
    uint residual_offset, residual_stride;
} p;

#define RESULTS_ID 2
#define RESULTS_BINDING 1
#define RESIDUAL_ID 4
#define RESIDUAL_BINDING 3
#include "results.glsl"

layout(binding = 0) readonly buffer Partials { vec4 partials[]; };  // [split, token, quad]

const uint BATCH = 8;  // loads in flight

void main() {
    uint quads = CEIL_DIV(p.rows, 4), quad = gl_GlobalInvocationID.x, token = gl_WorkGroupID.y;
    if (quad >= quads) return;
    vec4 total = load_bias(quad);
    [[dont_unroll]] for (uint first = 0; first < p.splits; first += BATCH) {
        vec4 loaded[BATCH];
        REPEAT(i, BATCH) loaded[i] = partials[(min(first + i, p.splits - 1) * p.tokens + token) * quads + quad];
        REPEAT(i, BATCH) total += first + i < p.splits ? loaded[i] : vec4(0);
    }
    store_quad(token, quad, total);
}
