// GEMM on the matrix units, for any fragment layout: each tile of weights is dequantized once into shared memory, and
// operands are read from there with coopMatLoad. The next tile is prefetched while this one is multiplied. x is fp16.
// Grid: (rows / ROWS, tokens / TOKENS, splits).
#version 450
#include "matrices.glsl"
#include "common.glsl"
#define RESIDUAL_ID 16
#include "product.glsl"

layout(constant_id = 15) const uint STEP_GROUPS = 1;  // the groups in a tile

const uint TOKENS = TOKEN_TILES * N;
const uint SUBGROUPS = THREADS / SUBGROUP;
const uint ROWS = SUBGROUPS * ROW_TILES * M;
const uint OCTETS = STEP_GROUPS * 4;
const uint STRIDE = OCTETS + 1;  // padded against bank conflicts
const uint LOADS = CEIL_DIV(TOKENS * OCTETS, THREADS);
const uint RUNS = CEIL_DIV(ROWS * STEP_GROUPS, THREADS);
#include "runs_fp16.glsl"

shared uvec4 weight_tile[ROWS * STRIDE];
shared uvec4 x_tile[TOKENS * STRIDE];
shared float result_tiles[SUBGROUPS * M * N];

uvec4 next_x[LOADS];
MatAcc acc[ROW_TILES * TOKEN_TILES];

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

void stage_tiles() {
    barrier();
    REPEAT(run, RUNS) {
        uint index = run * THREADS + gl_LocalInvocationID.x;
        if (index >= ROWS * STEP_GROUPS) continue;
        expand_run(run);
        REPEAT(sub, SUBBLOCKS) {
            Fp16Scales scales = fp16_scales(run, sub);
            REPEAT(o, 4 / SUBBLOCKS) {
                uint octet = sub * 4 / SUBBLOCKS + o;
                uvec4 words;
                REPEAT(i, 4) words[i] = packFloat2x16(dequantize_pair(run, octet * 4 + i, scales));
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
    REPEAT(mma, OCTETS * 8 / K) {
        MatA a[ROW_TILES];
        REPEAT(r, ROW_TILES) {
            uint at = (gl_SubgroupID * ROW_TILES + r) * M * STRIDE + mma * K / 8;
            coopMatLoad(a[r], weight_tile, at, STRIDE, ROW_MAJOR);
        }
        REPEAT(t, TOKEN_TILES) {
            MatB b;
            coopMatLoad(b, x_tile, t * N * STRIDE + mma * K / 8, STRIDE, COLUMN_MAJOR);
            REPEAT(r, ROW_TILES) acc[r * TOKEN_TILES + t] = coopMatMulAdd(a[r], b, acc[r * TOKEN_TILES + t]);
        }
    }
}

// Stores one accumulator. It goes through shared memory, since no lane knows which of its elements it holds.
void store_results(uint tile) {
    uint origin = gl_SubgroupID * M * N, r = tile / TOKEN_TILES, t = tile % TOKEN_TILES;
    barrier();
    REPEAT(i, ROW_TILES * TOKEN_TILES) if (i == tile) coopMatStore(acc[i], result_tiles, origin, M, COLUMN_MAJOR);
    barrier();
    [[dont_unroll]] for (uint i = gl_SubgroupInvocationID * 4; i < M * N; i += SUBGROUP * 4) {
        uint token = gl_WorkGroupID.y * TOKENS + t * N + i / M, at = origin + i;
        uint quad = (gl_WorkGroupID.x * ROWS + (gl_SubgroupID * ROW_TILES + r) * M + i % M) / 4;
        precise vec4 values =
            vec4(result_tiles[at], result_tiles[at + 1], result_tiles[at + 2], result_tiles[at + 3]) * p.weight_unscale;
        store_quad(token, quad, fma(values, vec4(token_scale(token)), load_bias(quad)));
    }
}

void main() {
    REPEAT(i, ROW_TILES * TOKEN_TILES) acc[i] = MatAcc(0);
    load_tiles(first_group());
    [[dont_unroll]] for (uint start = first_group(); start < end_group(); start += STEP_GROUPS) {
        stage_tiles();
        load_tiles(start + STEP_GROUPS);
        multiply();
    }
    [[dont_unroll]] for (uint tile = 0; tile < ROW_TILES * TOKEN_TILES; tile++) store_results(tile);
}
