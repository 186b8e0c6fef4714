// Weights times many tokens on the matrix units, for any order of elements: each tile of weights is decoded once into
// shared memory. The next tile is loaded while this one is multiplied. x is fp16.
// Grid: (rows / ROWS, tokens / TOKENS, splits).
#version 450
#include "matrices.glsl"
#include "common.glsl"
#include "product.glsl"

layout(constant_id = 15) const uint STEP_GROUPS = 1;

const uint TOKENS = TOKEN_TILES * N;
const uint SUBGROUPS = THREADS / LANES;
const uint ROWS = SUBGROUPS * ROW_TILES * M;
const uint OCTETS = STEP_GROUPS * 4;
const uint STRIDE = OCTETS + 1;  // the spare vector avoids bank conflicts
const uint LOADS = CEIL_DIV(TOKENS * OCTETS, THREADS);
const uint RUNS = CEIL_DIV(ROWS * STEP_GROUPS, THREADS);
#include "half_runs.glsl"

shared uvec4 weight_tile[ROWS * STRIDE];
shared uvec4 x_tile[TOKENS * STRIDE];
shared float finished[SUBGROUPS * M * N];

uvec4 next_x[LOADS];
MatSum sums[ROW_TILES * TOKEN_TILES];

void load_tiles(uint start) {
    REPEAT(run, RUNS) {
        uint index = run * THREADS + gl_LocalInvocationID.x;
        uint row = min(gl_WorkGroupID.x * ROWS + index % ROWS, p.rows - 1);
        load_run(run, row, min(start + index / ROWS, end_group() - 1));
    }
    REPEAT(i, LOADS) {
        uint index = i * THREADS + gl_LocalInvocationID.x, octet = start * 4 + index % OCTETS;
        next_x[i] = uvec4(0);
        if (octet < end_group() * 4) next_x[i] = load_octet_bits(gl_WorkGroupID.y * TOKENS + index / OCTETS, octet);
    }
}

void publish_tiles() {
    barrier();
    REPEAT(run, RUNS) {
        uint index = run * THREADS + gl_LocalInvocationID.x;
        if (index >= ROWS * STEP_GROUPS) continue;
        REPEAT(span, SPANS) {
            HalfScales scales = half_scales(run, span);
            REPEAT(o, 4 / SPANS) {
                uint octet = span * 4 / SPANS + o;
                uvec4 words;
                REPEAT(i, 4) words[i] = packFloat2x16(half_pair(run, octet * 4 + i, scales));
                weight_tile[index % ROWS * STRIDE + index / ROWS * 4 + octet] = words;
            }
        }
    }
    REPEAT(i, LOADS) {
        uint index = i * THREADS + gl_LocalInvocationID.x;
        if (index < TOKENS * OCTETS) x_tile[index / OCTETS * STRIDE + index % OCTETS] = next_x[i];
    }
    barrier();
}

void multiply() {
    REPEAT(step, OCTETS * 8 / K) {
        MatA rows[ROW_TILES];
        REPEAT(r, ROW_TILES) {
            uint at = (gl_SubgroupID * ROW_TILES + r) * M * STRIDE + step * K / 8;
            coopMatLoad(rows[r], weight_tile, at, STRIDE, ROW_MAJOR);
        }
        REPEAT(t, TOKEN_TILES) {
            MatB tokens;
            coopMatLoad(tokens, x_tile, t * N * STRIDE + step * K / 8, STRIDE, COLUMN_MAJOR);
            REPEAT(r, ROW_TILES) sums[r * TOKEN_TILES + t] = coopMatMulAdd(rows[r], tokens, sums[r * TOKEN_TILES + t]);
        }
    }
}

void store_sums(uint tile) {
    uint origin = gl_SubgroupID * M * N, r = tile / TOKEN_TILES, t = tile % TOKEN_TILES;
    barrier();
    REPEAT(i, ROW_TILES * TOKEN_TILES) if (i == tile) coopMatStore(sums[i], finished, origin, M, COLUMN_MAJOR);
    barrier();
    [[dont_unroll]] for (uint i = gl_SubgroupInvocationID * 4; i < M * N; i += LANES * 4) {
        uint token = gl_WorkGroupID.y * TOKENS + t * N + i / M, at = origin + i;
        uint quad = (gl_WorkGroupID.x * ROWS + (gl_SubgroupID * ROW_TILES + r) * M + i % M) / 4;
        precise vec4 values = vec4(finished[at], finished[at + 1], finished[at + 2], finished[at + 3]) * p.weight_loss;
        store_quad(token, quad, fma(values, vec4(token_scale(token)), load_bias(quad)));
    }
}

void main() {
    REPEAT(i, ROW_TILES * TOKEN_TILES) sums[i] = MatSum(0);
    load_tiles(first_group());
    [[dont_unroll]] for (uint start = first_group(); start < end_group(); start += STEP_GROUPS) {
        publish_tiles();
        load_tiles(start + STEP_GROUPS);
        multiply();
    }
    [[dont_unroll]] for (uint tile = 0; tile < ROW_TILES * TOKEN_TILES; tile++) store_sums(tile);
}
