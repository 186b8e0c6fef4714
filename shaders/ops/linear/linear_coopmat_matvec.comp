// Weights times a token or two, with the matrix units as wide dot products, for half the instructions of
// linear_matvec.comp. Codes go in unscaled, as the fp16 1024 + code. Each group gets columns of the token matrix to
// itself, which are zero elsewhere, so its sums come out apart, in the lane that has its scales. One more matrix gives
// what the 1024 adds, and the sum of x for the minimums. Subgroups share the same rows and take turns along them.
// Grid: (rows / rows of a subgroup, tokens / TOKENS, splits).
#version 450
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#include "matrices.glsl"
#include "common.glsl"
#include "product.glsl"
#include "lanes.glsl"

layout(constant_id = 20) const uint TOKENS = 1;  // at most LANE_TOKENS

#define RUNS LANE_RUNS
#include "half_runs.glsl"

const uint SUBGROUPS = THREADS / LANES;
const uint LOADS = LANE_GROUPS * 8 / LANES;  // of four columns, per token
const uint GROUP_STRIDE = 10;  // a group is 8 of these fours; the spare ones avoid bank conflicts
const uint ZEROS = TOKENS * LANE_GROUPS * GROUP_STRIDE;
const uint TILE = ZEROS + 8;

shared uvec2 x_tiles[SUBGROUPS * TILE];  // [subgroup, token, group, four], then zeros
shared vec4 parts[SUBGROUPS * TOKENS * SUBGROUP_QUADS];

vec4 x_values[TOKENS * LOADS];
float x_losses[TOKENS];
vec4 totals[TOKENS * LANE_QUADS];

void load(uint start) {
    uint first_quad = gl_WorkGroupID.x * SUBGROUP_QUADS + lane_quad();
    uint group = min(start + lane_group(), psc(groups) - 1);
    REPEAT(t, TOKENS) REPEAT(i, LOADS) {
        uint four = min(start * 8 + i * LANES + gl_SubgroupInvocationID, psc(groups) * 8 - 1);
        x_values[t * LOADS + i] = load_four(gl_WorkGroupID.y * TOKENS + t, four * 4);
    }
    REPEAT(q, LANE_QUADS) load_quad(q * 4, min(first_quad + q, last_quad()), group);
}

// A code that sits higher in its mantissa meets an x that is as much smaller.
uint half_x(vec2 values, float gain, uint pair) {
    return nearest_pair(FORMAT_FP16, values * (gain * uintBitsToFloat((127 - pair_place(pair)) << 23)));
}

void publish_x() {
    subgroupBarrier();
    REPEAT(t, TOKENS) {
        uint exponent = LEAST_EXPONENT;
        REPEAT(i, LOADS) exponent = max(exponent, largest_exponent(x_values[t * LOADS + i]));
        exponent = subgroupMax(exponent);
        x_losses[t] = loss_for(exponent);
        REPEAT(i, LOADS) {
            uint four = i * LANES + gl_SubgroupInvocationID, pair = four % 8 * 2;
            vec4 values = x_values[t * LOADS + i];
            x_tiles[gl_SubgroupID * TILE + (t * LANE_GROUPS + four / 8) * GROUP_STRIDE + four % 8] =
                uvec2(half_x(values.xy, gain_for(exponent), pair), half_x(values.zw, gain_for(exponent), pair + 1));
        }
    }
    subgroupBarrier();
}

MatB token_matrix(uint first_column) {
    uint lane_at = position(TOKEN_ORDER, gl_SubgroupInvocationID * TOKEN_ELEMENTS);
    MatB matrix = MatB(0);
    REPEAT(e, TOKEN_ELEMENTS) {
        uint at = position(TOKEN_ORDER, e), column = first_column + at / N % LANE_DEPTH;
        uint group = lane_at / N / LANE_DEPTH + at / N / LANE_DEPTH;
        uint owner = lane_at % N / LANE_TOKENS + at % N / LANE_TOKENS;
        uint token = (lane_at % LANE_TOKENS + at % LANE_TOKENS) % TOKENS;
        uint run = mix(ZEROS, (token * LANE_GROUPS + group) * GROUP_STRIDE, owner == group);
        matrix[e] = unpackFloat2x16(x_tiles[gl_SubgroupID * TILE + run + column / 4][column / 2 % 2])[column % 2];
    }
    return matrix;
}

MatB tokens[STEPS];
MatSum dots[ROW_TILES], x_sums;

void multiply(uint octet) {
    REPEAT(step, STEPS) tokens[step] = token_matrix(octet * 8 + step * LANE_DEPTH);
    REPEAT(run, LANE_RUNS) REPEAT(i, 4) {
        octet_pairs[run * 4 + i] = unpackFloat2x16(with_pair(in_register(HALF_BASE), run, octet * 4 + i));
    }
    REPEAT(step, STEPS) REPEAT(r, ROW_TILES) dots[r] = coopMatMulAdd(weight_matrix(r, step), tokens[step], dots[r]);
    REPEAT(run, LANE_ROWS) REPEAT(i, 4) {
        uint at = pair_place(octet * 4 + i);
        uint center = HALF_BASE + both_halves(CODE_CENTER << at), one = both_halves((15 + at) << 10);
        octet_pairs[run * 4 + i] = unpackFloat2x16(run == 0 ? center : one);
    }
    REPEAT(step, STEPS) x_sums = coopMatMulAdd(weight_matrix(0, step), tokens[step], x_sums);
}

void clear_sums() {
    REPEAT(r, ROW_TILES) dots[r] = MatSum(0);
    x_sums = MatSum(0);
}

void apply_scales(uint span, bool inside) {
    vec2 x_sum[TOKENS];  // times the bias of the codes, and plain
    take_sums(0, x_sums);
    REPEAT(t, TOKENS) x_sum[t] = lane_sums[t * LANE_QUADS].xy;
    REPEAT(r, ROW_TILES) take_sums(r, dots[r]);
    REPEAT(run, LANE_RUNS) {
        vec2 scales = span_scales(run, span);
        REPEAT(t, TOKENS) {
            float sum = scales.x * (lane_sums[t * LANE_QUADS + run / 4][run % 4] - x_sum[t].x);
            if (HAS_MINIMUM) sum -= scales.y * x_sum[t].y;
            if (inside) totals[t * LANE_QUADS + run / 4][run % 4] += sum * x_losses[t];
        }
    }
    clear_sums();
}

void store_totals() {
    REPEAT(i, TOKENS * LANE_QUADS) {
        REPEAT(bit, 7) {
            uint other = (1u << bit) % LANES;
            if (group_of_lane(other) != 0) totals[i] += subgroupShuffleXor(totals[i], other);
        }
        uint slot = i / LANE_QUADS * SUBGROUP_QUADS + lane_quad() + i % LANE_QUADS;
        if (lane_group() == 0) parts[gl_SubgroupID * TOKENS * SUBGROUP_QUADS + slot] = totals[i];
    }
    barrier();
    uint slot = gl_LocalInvocationID.x, quad = gl_WorkGroupID.x * SUBGROUP_QUADS + slot % SUBGROUP_QUADS;
    if (slot >= TOKENS * SUBGROUP_QUADS) return;
    vec4 total = load_bias(quad);
    REPEAT(s, SUBGROUPS) total += parts[s * TOKENS * SUBGROUP_QUADS + slot];
    store_quad(gl_WorkGroupID.y * TOKENS + slot / SUBGROUP_QUADS, quad, total);
}

void main() {
    const uint STRIDE = SUBGROUPS * LANE_GROUPS;
    REPEAT(i, TOKENS * LANE_QUADS) totals[i] = vec4(0);
    if (gl_SubgroupInvocationID < 8) x_tiles[gl_SubgroupID * TILE + ZEROS + gl_SubgroupInvocationID] = uvec2(0);
    [[dont_unroll]] for (uint round = first_group(); round < end_group(); round += STRIDE) {
        uint start = round + gl_SubgroupID * LANE_GROUPS;
        load(start);
        publish_x();
        bool inside = psc(groups) % STRIDE == 0 || start + lane_group() < psc(groups);
        clear_sums();
        multiply(0);
        multiply(1);
        if (SPANS == 2) apply_scales(0, inside);
        multiply(2);
        multiply(3);
        apply_scales(SPANS - 1, inside);
    }
    store_totals();
}
