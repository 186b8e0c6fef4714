// GEMV for a few tokens, bound by the read of the weights. Each invocation keeps one group of x in registers and
// streams quads of rows past it, and the workgroup then adds its invocations' partial sums. All arithmetic is fp32.
// Grid: (quads / QUADS, tokens / TOKENS, splits).
#version 450
#ifdef SUBGROUPS
#extension GL_KHR_shader_subgroup_arithmetic : require
#endif
#include "common.glsl"
#define RESIDUAL_ID 13
#include "product.glsl"
#include "prologue.glsl"

layout(constant_id = 9) const uint TOKENS = 1;
layout(constant_id = 10) const uint QUADS = 8;
layout(constant_id = 11) const uint PARTIALS = 64;  // partial sums of a result: one per subgroup, or per invocation
layout(constant_id = 12) const bool PREFETCH = false;  // the next quad is loaded while this one is multiplied

#define RUNS 8  // the current quad, then the prefetched one
#include "runs.glsl"

shared vec4 partials[PARTIALS * QUADS * TOKENS];
shared float partial_squares[HAS_NORM ? PARTIALS * TOKENS : 1];

float xs[TOKENS * 32];
float x_sums[TOKENS * SUBBLOCKS], x_squares[TOKENS];

#ifdef SUBGROUPS
uint partial_count() { return gl_NumSubgroups; }
void add_partial(uint slot, vec4 values, bool first) {
    values = subgroupAdd(values);
    uint at = gl_SubgroupID * QUADS * TOKENS + slot;
    if (subgroupElect()) partials[at] = first ? values : partials[at] + values;
}
void store_squares(uint t) {
    float total = subgroupAdd(x_squares[t]);
    if (subgroupElect()) partial_squares[gl_SubgroupID * TOKENS + t] = total;
}
#else
uint partial_count() { return THREADS; }
void add_partial(uint slot, vec4 values, bool first) {
    uint at = gl_LocalInvocationID.x * QUADS * TOKENS + slot;
    partials[at] = first ? values : partials[at] + values;
}
void store_squares(uint t) { partial_squares[gl_LocalInvocationID.x * TOKENS + t] = x_squares[t]; }
#endif

void load_x(uint group, bool in_range) {
    REPEAT(t, TOKENS) {
        uint token = gl_WorkGroupID.y * TOKENS + t;
        float squares = 0;
        REPEAT(sub, SUBBLOCKS) x_sums[t * SUBBLOCKS + sub] = 0;
        REPEAT(octet, 4) {
            uint column = group * 32 + octet * 8;
            mat2x4 values = HAS_NORM || GATE_FORMAT != FORMAT_NONE
                                ? mat2x4(load_input(token, column, squares), load_input(token, column + 4, squares))
                                : load_octet(token, group * 4 + octet);
            REPEAT(i, 8) {
                xs[t * 32 + octet * 8 + i] = values[i / 4][i % 4];
                x_sums[t * SUBBLOCKS + octet * SUBBLOCKS / 4] += values[i / 4][i % 4];
            }
        }
        if (in_range) x_squares[t] += squares;
    }
}

vec4 sums[TOKENS];

// Scales each dot product and not each weight: Σ (scale × code − minimum) × x = scale × Σ code × x − minimum × Σ x.
void multiply() {
    REPEAT(r, 4) expand_run(r);
    REPEAT(t, TOKENS) sums[t] = vec4(0);
    REPEAT(sub, SUBBLOCKS) {
        vec4 dots[TOKENS];
        REPEAT(t, TOKENS) dots[t] = vec4(0);
        REPEAT(i, 32 / SUBBLOCKS) {
            uint column = sub * 32 / SUBBLOCKS + i;
            vec4 codes;
            REPEAT(r, 4) codes[r] = centered_code(r, column);
            REPEAT(t, TOKENS) dots[t] = fma(codes, vec4(xs[t * 32 + column]), dots[t]);
        }
        REPEAT(r, 4) {
            vec2 scales = scale_and_min(r, sub);
            REPEAT(t, TOKENS) {
                sums[t][r] += scales.x * dots[t][r] - (HAS_MINIMUM ? scales.y * x_sums[t * SUBBLOCKS + sub] : 0);
            }
        }
    }
}

void main() {
    uint first_quad = gl_WorkGroupID.x * QUADS;
    uint steps = min(QUADS, last_quad() + 1 - first_quad);
    REPEAT(t, TOKENS) x_squares[t] = 0;
    [[dont_unroll]] for (uint start = first_group(); start < end_group(); start += THREADS) {
        bool in_range = start + gl_LocalInvocationID.x < end_group();
        uint group = min(start + gl_LocalInvocationID.x, end_group() - 1);
        if (PREFETCH) load_quad(4, first_quad, group);
        load_x(group, in_range);
        [[dont_unroll]] for (uint step = 0; step < steps; step++) {
            if (PREFETCH) REPEAT(r, 4) move_run(r, 4 + r);
            uint ahead = step + uint(PREFETCH);
            if (ahead < steps) load_quad(PREFETCH ? 4 : 0, first_quad + ahead, group);
            multiply();
            REPEAT(t, TOKENS) add_partial(step * TOKENS + t, in_range ? sums[t] : vec4(0), start == first_group());
        }
    }
    if (HAS_NORM) REPEAT(t, TOKENS) store_squares(t);
    barrier();
    for (uint slot = gl_LocalInvocationID.x; slot < steps * TOKENS; slot += THREADS) {
        uint quad = first_quad + slot / TOKENS;
        vec4 total = vec4(0);
        float squares = 0;
        for (uint partial = 0; partial < partial_count(); partial++) {
            total += partials[partial * QUADS * TOKENS + slot];
            if (HAS_NORM) squares += partial_squares[partial * TOKENS + slot % TOKENS];
        }
        store_quad(gl_WorkGroupID.y * TOKENS + slot % TOKENS, quad, total * norm_factor(squares) + load_bias(quad));
    }
}
