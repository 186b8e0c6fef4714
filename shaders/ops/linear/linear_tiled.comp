// GEMM with no optional feature, all in fp32. One group of columns at a time is dequantized into shared memory, and
// each invocation accumulates THREAD_QUADS quads of rows by THREAD_TOKENS tokens in registers.
// Grid: (rows / ROWS, tokens / TOKENS, splits).
#version 450
#include "common.glsl"
#define RESIDUAL_ID 12
#include "product.glsl"

layout(constant_id = 9) const uint ROWS = 64;
layout(constant_id = 10) const uint THREAD_QUADS = 1;
layout(constant_id = 11) const uint THREAD_TOKENS = 4;

const uint QUADS = ROWS / 4;
const uint ROW_THREADS = QUADS / THREAD_QUADS;
const uint TOKEN_THREADS = THREADS / ROW_THREADS;
const uint TOKENS = TOKEN_THREADS * THREAD_TOKENS;
const uint LOADS = CEIL_DIV(TOKENS * 4, THREADS);
const uint RUNS = CEIL_DIV(ROWS, THREADS);
#include "runs.glsl"

// A vector is four columns. Neighbouring invocations use neighbouring vectors.
shared vec4 weight_tile[8 * ROWS];  // [vector, row in its quad, quad]
shared vec4 x_tile[8 * TOKENS];  // [vector, token]

mat2x4 next_x[LOADS];
vec4 acc[THREAD_QUADS * THREAD_TOKENS];

void load_tiles(uint group) {
    REPEAT(run, RUNS) {
        uint index = run * THREADS + gl_LocalInvocationID.x;
        uint row = gl_WorkGroupID.x * ROWS + index % QUADS * 4 + index / QUADS;
        if (index < ROWS) load_run(run, min(row, p.rows - 1), group);
    }
    REPEAT(i, LOADS) {
        uint index = i * THREADS + gl_LocalInvocationID.x;
        next_x[i] = load_octet(gl_WorkGroupID.y * TOKENS + index % TOKENS, group * 4 + index / TOKENS % 4);
    }
}

void stage_tiles() {
    barrier();
    REPEAT(run, RUNS) {
        uint index = run * THREADS + gl_LocalInvocationID.x;
        if (index >= ROWS) continue;
        expand_run(run);
        REPEAT(sub, SUBBLOCKS) {
            vec2 scales = scale_and_min(run, sub);
            REPEAT(v, 8 / SUBBLOCKS) {
                uint vector = sub * 8 / SUBBLOCKS + v;
                vec4 codes;
                REPEAT(i, 4) codes[i] = centered_code(run, vector * 4 + i);
                weight_tile[vector * ROWS + index] = codes * scales.x - scales.y;
            }
        }
    }
    REPEAT(i, LOADS) {
        uint index = i * THREADS + gl_LocalInvocationID.x;
        if (index < TOKENS * 4) REPEAT(v, 2) x_tile[(index / TOKENS * 2 + v) * TOKENS + index % TOKENS] = next_x[i][v];
    }
    barrier();
}

void multiply(uint vector, uint row_thread, uint token_thread) {
    vec4 tokens[THREAD_TOKENS];
    REPEAT(t, THREAD_TOKENS) tokens[t] = x_tile[vector * TOKENS + t * TOKEN_THREADS + token_thread];
    REPEAT(q, THREAD_QUADS) REPEAT(r, 4) {
        vec4 row = weight_tile[vector * ROWS + r * QUADS + q * ROW_THREADS + row_thread];
        REPEAT(i, 4) REPEAT(t, THREAD_TOKENS) {
            acc[q * THREAD_TOKENS + t][r] = fma(row[i], tokens[t][i], acc[q * THREAD_TOKENS + t][r]);
        }
    }
}

void main() {
    uint row_thread = gl_LocalInvocationID.x % ROW_THREADS, token_thread = gl_LocalInvocationID.x / ROW_THREADS;
    REPEAT(i, THREAD_QUADS * THREAD_TOKENS) acc[i] = vec4(0);
    load_tiles(first_group());
    [[dont_unroll]] for (uint group = first_group(); group < end_group(); group++) {
        stage_tiles();
        load_tiles(min(group + 1, end_group() - 1));
        [[dont_unroll]] for (uint vector = 0; vector < 8; vector++) multiply(vector, row_thread, token_thread);
    }
    REPEAT(q, THREAD_QUADS) {
        uint quad = gl_WorkGroupID.x * QUADS + q * ROW_THREADS + row_thread;
        vec4 biases = load_bias(quad);
        REPEAT(t, THREAD_TOKENS) {
            uint token = gl_WorkGroupID.y * TOKENS + t * TOKEN_THREADS + token_thread;
            store_quad(token, quad, acc[q * THREAD_TOKENS + t] + biases);
        }
    }
}
