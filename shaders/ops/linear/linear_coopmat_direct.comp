// GEMM on the matrix units, for a known fragment layout: weights are dequantized in registers, straight into A operands
// (see fragments.glsl). Each subgroup takes different rows, and all share x, which is fp16 and double-buffered in
// shared memory. A step of the main loop takes STEP_GROUPS groups, an octet of each at a time.
// Grid: (rows / rows of a workgroup, tokens / TOKENS, splits).
#version 450
#include "matrices.glsl"
#include "common.glsl"
#define RESIDUAL_ID 21
#include "product.glsl"
#include "fragments.glsl"

layout(constant_id = 20) const uint OCTETS = 2;  // of each group, in one shared buffer

const uint TOKENS = TOKEN_TILES * N;

#define RUNS LANE_RUNS
#include "runs_fp16.glsl"

const uint OCTET_STRIDE = TOKENS * STEP_GROUPS + 8 / OCTETS;  // padded against bank conflicts
const uint STAGED = TOKENS * STEP_GROUPS * OCTETS;  // vectors in one buffer
const uint LOADS = CEIL_DIV(STAGED, THREADS);
shared uvec4 x_tiles[2 * OCTETS * OCTET_STRIDE];  // [buffer, octet, token, group]
shared float token_unscales[TOKENS];

uint x_starts[LOADS];
uvec4 next_x[LOADS];  // prefetched for the other buffer
Fp16Scales scales[LANE_RUNS * SUBBLOCKS];
MatA a[OCTET_MMAS * ROW_TILES];
MatAcc acc[ROW_TILES * TOKEN_TILES];
uint first_quad, lane_x, x_buffer;

// The [token, group] offset in x_tiles of the B element with this flat index.
uint x_slot(uint flat_index) { return flat_index % N * STEP_GROUPS + flat_index / N / LANE_DEPTH; }

void load_weights(uint start) {
    uint group = min(start + lane_group(), psc(groups) - 1);
    REPEAT(q, LANE_QUADS) load_quad(q * 4, min(first_quad + q, last_quad()), group);
}

// Whole runs of unquantized weights take too many registers, so they are loaded by the octet, two octets ahead.
void load_unquantized_octet(uint start, uint octet) {
    uint group = min(start + lane_group(), psc(groups) - 1);
    REPEAT(q, LANE_QUADS) {
        load_words(q * 4, address_of(min(first_quad + q, last_quad()), group), octet * (BITS / 4), BITS / 4);
    }
}

void locate_x() {
    REPEAT(i, LOADS) {
        uint index = i * THREADS + gl_LocalInvocationID.x;
        uint token = gl_WorkGroupID.y * TOKENS + index / OCTETS / STEP_GROUPS;
        x_starts[i] = first_octet_of(token) + index / OCTETS % STEP_GROUPS * 4 + index % OCTETS;
    }
}

void load_x(uint start, uint first_octet) {
    REPEAT(i, LOADS) {
        uint index = i * THREADS + gl_LocalInvocationID.x;
        bool in_range = psc(groups) % STEP_GROUPS == 0 || start + index / OCTETS % STEP_GROUPS < psc(groups);
        next_x[i] = uvec4(0);
        if ((STAGED % THREADS == 0 || index < STAGED) && in_range) {
            next_x[i] = x[x_starts[i] + (start * 4 + first_octet)];
        }
    }
}

void stage_x() {
    uint first = (x_buffer * OCTETS + gl_LocalInvocationID.x % OCTETS) * OCTET_STRIDE + gl_LocalInvocationID.x / OCTETS;
    REPEAT(i, LOADS) {
        uint index = i * THREADS + gl_LocalInvocationID.x;
        if (STAGED % THREADS == 0 || index < STAGED) {
            x_tiles[first + i * THREADS / OCTETS] = next_x[i];
        }
    }
    barrier();
}

void decode(uint octet) {
    if (octet == 0) REPEAT(run, LANE_RUNS) expand_run(run);
    if (octet == 0) REPEAT(run, LANE_RUNS) REPEAT(sub, SUBBLOCKS) scales[run * SUBBLOCKS + sub] = fp16_scales(run, sub);
    REPEAT(run, LANE_RUNS) REPEAT(i, 4) {
        octet_pairs[run * 4 + i] = dequantize_pair(run, octet * 4 + i, scales[run * SUBBLOCKS + octet * SUBBLOCKS / 4]);
    }
    REPEAT(mma, OCTET_MMAS) REPEAT(r, ROW_TILES) a[mma * ROW_TILES + r] = a_operand(r, mma);
}

void multiply(uint staged_octet) {
    REPEAT(t, TOKEN_TILES) REPEAT(mma, OCTET_MMAS) {
        MatB b = MatB(0);
        REPEAT(e, B_ELEMENTS) {
            uint at = flat_index_of(B_LAYOUT, e), column = mma * LANE_DEPTH + at / N % LANE_DEPTH;
            uvec4 octet = x_tiles[staged_octet * OCTET_STRIDE + t * N * STEP_GROUPS + lane_x + x_slot(at)];
            b[e] = unpackFloat2x16(octet[column / 2])[column % 2];
        }
        REPEAT(r, ROW_TILES) {
            acc[t * ROW_TILES + r] = coopMatMulAdd(a[mma * ROW_TILES + r], b, acc[t * ROW_TILES + r]);
        }
    }
}

// A load that followed each store would be waited for alone, so those of several tiles are issued first.
const uint RESIDUAL_TILES = TOKEN_TILES % 4 == 0 ? 4 : 2 - TOKEN_TILES % 2;
const uint TILE_QUADS = LANE_TOKENS * LANE_QUADS;
vec4 residuals[RESIDUAL_TILES * TILE_QUADS];

void load_residuals(uint first_tile) {
    REPEAT(t, RESIDUAL_TILES) REPEAT(i, LANE_TOKENS) REPEAT(q, LANE_QUADS) {
        uint token = gl_WorkGroupID.y * TOKENS + (first_tile + t) * N + lane_group() * LANE_TOKENS + i;
        residuals[t * TILE_QUADS + i * LANE_QUADS + q] = load_residual(token, first_quad + q);
    }
}

void store_results() {
    vec4 biases[LANE_QUADS];
    REPEAT(q, LANE_QUADS) biases[q] = load_bias(first_quad + q);
    REPEAT(batch, TOKEN_TILES / RESIDUAL_TILES) {
        load_residuals(batch * RESIDUAL_TILES);
        REPEAT(tile, RESIDUAL_TILES) {
            uint t = batch * RESIDUAL_TILES + tile;
            REPEAT(r, ROW_TILES) read_acc(r, acc[t * ROW_TILES + r]);
            REPEAT(i, LANE_TOKENS) {
                uint token = t * N + lane_group() * LANE_TOKENS + i;
                vec4 scale = vec4(token_unscales[token]);
                REPEAT(q, LANE_QUADS) {
                    precise vec4 quad = lane_acc[i * LANE_QUADS + q] * p.weight_unscale;
                    vec4 sum = fma(quad, scale, biases[q]), added = residuals[tile * TILE_QUADS + i * LANE_QUADS + q];
                    store_finished(gl_WorkGroupID.y * TOKENS + token, first_quad + q, finished(sum, added));
                }
            }
        }
    }
}

// Multiplies one octet of the groups from `start` on, and prefetches what follows it. The next step starts at `next`.
void process_octet(uint octet, uint start, uint next) {
    if (octet % OCTETS == 0) load_x(octet + OCTETS < 4 ? start : next, (octet + OCTETS) % 4);
    decode(octet);
    if (UNQUANTIZED) load_unquantized_octet(octet < 2 ? start : next, (octet + 2) % 4);
    if (!UNQUANTIZED && octet == 3) load_weights(next);  // the last octet is decoded, so the runs are free
    multiply(x_buffer * OCTETS + octet % OCTETS);
    if ((octet + 1) % OCTETS == 0) {
        x_buffer ^= 1;
        stage_x();
    }
}

void main() {
    first_quad = (gl_WorkGroupID.x * (THREADS / SUBGROUP) + gl_SubgroupID) * SUBGROUP_QUADS + lane_quad();
    lane_x = x_slot(flat_index_of(B_LAYOUT, gl_SubgroupInvocationID * B_ELEMENTS));
    x_buffer = 0;
    REPEAT(i, ROW_TILES * TOKEN_TILES) acc[i] = MatAcc(0);

    if (UNQUANTIZED) REPEAT(octet, 2) load_unquantized_octet(first_group(), octet);
    else load_weights(first_group());
    locate_x();
    load_x(first_group(), 0);
    for (uint t = gl_LocalInvocationID.x; t < TOKENS; t += THREADS) {
        token_unscales[t] = token_scale(gl_WorkGroupID.y * TOKENS + t);
    }
    stage_x();
    [[dont_unroll]] for (uint start = first_group(); start < end_group(); start += STEP_GROUPS) {
        uint next = start + STEP_GROUPS < end_group() ? start + STEP_GROUPS : start;
        REPEAT(octet, 4) process_octet(octet, start, next);
    }
    store_results();
}
