// Weights times many tokens on the matrix units, decoded straight into the matrices (see lanes.glsl). Each subgroup
// has rows of its own. x is fp16, and goes through two shared buffers in turn.
// Grid: (rows / rows of a workgroup, tokens / TOKENS, splits).
#version 450
#include "matrices.glsl"
#include "common.glsl"
#include "product.glsl"
#include "lanes.glsl"

layout(constant_id = 20) const uint OCTETS = 2;  // of each group, in one shared buffer

const uint TOKENS = TOKEN_TILES * N;

#define RUNS LANE_RUNS
#include "half_runs.glsl"

const uint PLANE = TOKENS * LANE_GROUPS + 8 / OCTETS;  // the padding spreads stores over the banks
const uint STAGED = TOKENS * LANE_GROUPS * OCTETS;
const uint LOADS = CEIL_DIV(STAGED, THREADS);
shared uvec4 x_tiles[2 * OCTETS * PLANE];  // [buffer, octet, token, group]
shared float tile_scales[TOKENS];

uint x_starts[LOADS];
uvec4 next_x[LOADS];
HalfScales scales[LANE_RUNS * SPANS];
MatA decoded[STEPS * ROW_TILES];
MatSum sums[ROW_TILES * TOKEN_TILES];
uint first_quad, lane_x, tile;

uint x_slot(uint token_position) { return token_position % N * LANE_GROUPS + token_position / N / LANE_DEPTH; }

void load_weights(uint start) {
    uint group = min(start + lane_group(), psc(groups) - 1);
    REPEAT(q, LANE_QUADS) load_quad(q * 4, min(first_quad + q, last_quad()), group);
}

// Whole runs of plain weights take too many registers.
void load_plain_octet(uint start, uint octet) {
    uint group = min(start + lane_group(), psc(groups) - 1);
    REPEAT(q, LANE_QUADS) {
        load_words(q * 4, place_of(min(first_quad + q, last_quad()), group), octet * (BITS / 4), BITS / 4);
    }
}

void find_x() {
    REPEAT(i, LOADS) {
        uint index = i * THREADS + gl_LocalInvocationID.x;
        uint token = gl_WorkGroupID.y * TOKENS + index / OCTETS / LANE_GROUPS;
        x_starts[i] = first_octet_of(token) + index / OCTETS % LANE_GROUPS * 4 + index % OCTETS;
    }
}

void load_x(uint start, uint first_octet) {
    REPEAT(i, LOADS) {
        uint index = i * THREADS + gl_LocalInvocationID.x;
        bool inside = psc(groups) % LANE_GROUPS == 0 || start + index / OCTETS % LANE_GROUPS < psc(groups);
        next_x[i] = uvec4(0);
        if ((STAGED % THREADS == 0 || index < STAGED) && inside) next_x[i] = x[x_starts[i] + (start * 4 + first_octet)];
    }
}

void publish_x() {
    uint first = (tile * OCTETS + gl_LocalInvocationID.x % OCTETS) * PLANE + gl_LocalInvocationID.x / OCTETS;
    REPEAT(i, LOADS) {
        uint index = i * THREADS + gl_LocalInvocationID.x;
        if (STAGED % THREADS == 0 || index < STAGED) {
            x_tiles[first + i * THREADS / OCTETS] = next_x[i];
        }
    }
    barrier();
}

void decode(uint octet) {
    if (octet == 0) REPEAT(run, LANE_RUNS) REPEAT(span, SPANS) scales[run * SPANS + span] = half_scales(run, span);
    REPEAT(run, LANE_RUNS) REPEAT(i, 4) {
        octet_pairs[run * 4 + i] = half_pair(run, octet * 4 + i, scales[run * SPANS + octet * SPANS / 4]);
    }
    REPEAT(step, STEPS) REPEAT(r, ROW_TILES) decoded[step * ROW_TILES + r] = weight_matrix(r, step);
}

void multiply(uint plane) {
    REPEAT(t, TOKEN_TILES) REPEAT(step, STEPS) {
        MatB matrix = MatB(0);
        REPEAT(e, TOKEN_ELEMENTS) {
            uint at = position(TOKEN_ORDER, e), column = step * LANE_DEPTH + at / N % LANE_DEPTH;
            uvec4 octet = x_tiles[plane * PLANE + t * N * LANE_GROUPS + lane_x + x_slot(at)];
            matrix[e] = unpackFloat2x16(octet[column / 2])[column % 2];
        }
        REPEAT(r, ROW_TILES) {
            sums[t * ROW_TILES + r] = coopMatMulAdd(decoded[step * ROW_TILES + r], matrix, sums[t * ROW_TILES + r]);
        }
    }
}

void store_sums() {
    vec4 biases[LANE_QUADS];
    REPEAT(q, LANE_QUADS) biases[q] = load_bias(first_quad + q);
    REPEAT(t, TOKEN_TILES) {
        REPEAT(r, ROW_TILES) take_sums(r, sums[t * ROW_TILES + r]);
        REPEAT(i, LANE_TOKENS) {
            uint token = t * N + lane_group() * LANE_TOKENS + i;
            vec4 scale = vec4(tile_scales[token]);
            REPEAT(q, LANE_QUADS) {
                precise vec4 quad = lane_sums[i * LANE_QUADS + q] * p.weight_loss;
                store_quad(gl_WorkGroupID.y * TOKENS + token, first_quad + q, fma(quad, scale, biases[q]));
            }
        }
    }
}

void take_octet(uint octet, uint start, uint next) {
    if (octet % OCTETS == 0) load_x(octet + OCTETS < 4 ? start : next, (octet + OCTETS) % 4);
    decode(octet);
    if (PLAIN) load_plain_octet(octet < 2 ? start : next, (octet + 2) % 4);
    if (!PLAIN && octet == 3) load_weights(next);  // their registers are free now
    multiply(tile * OCTETS + octet % OCTETS);
    if ((octet + 1) % OCTETS == 0) {
        tile ^= 1;
        publish_x();
    }
}

void main() {
    first_quad = (gl_WorkGroupID.x * (THREADS / LANES) + gl_SubgroupID) * SUBGROUP_QUADS + lane_quad();
    lane_x = x_slot(position(TOKEN_ORDER, gl_SubgroupInvocationID * TOKEN_ELEMENTS));
    tile = 0;
    REPEAT(i, ROW_TILES * TOKEN_TILES) sums[i] = MatSum(0);

    if (PLAIN) REPEAT(octet, 2) load_plain_octet(first_group(), octet);
    else load_weights(first_group());
    find_x();
    load_x(first_group(), 0);
    for (uint t = gl_LocalInvocationID.x; t < TOKENS; t += THREADS) {
        tile_scales[t] = token_scale(gl_WorkGroupID.y * TOKENS + t);
    }
    publish_x();
    [[dont_unroll]] for (uint start = first_group(); start < end_group(); start += LANE_GROUPS) {
        uint next = start + LANE_GROUPS < end_group() ? start + LANE_GROUPS : start;
        REPEAT(octet, 4) take_octet(octet, start, next);
    }
    store_sums();
}
