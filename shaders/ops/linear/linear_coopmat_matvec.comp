// GEMV for a token or two that uses the matrix units as wide dot products, in half the instructions of
// linear_matvec.comp. It scales each run's dot product, and never dequantizes a weight:
//
//   - A holds the raw codes, as the fp16 1024 + code × 2^s (see runs_fp16.glsl). x is divided by 2^s to match.
//   - B is block-diagonal. Each of an MMA's STEP_GROUPS groups has its x in different columns of B, with zeros in the
//     others. So each run's dot product stays separate, and lands in the lane that holds that run's scales.
//   - One more MMA, with a constant A, gives the two corrections: what 1024 and CODE_ZERO added to each dot product,
//     and the sum of x, which the minimum multiplies.
//
// A workgroup's subgroups take the same rows and different groups, and add their totals at the end.
// Grid: (rows / rows of a subgroup, tokens / TOKENS, splits).
#version 450
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#include "matrices.glsl"
#include "common.glsl"
#define RESIDUAL_ID 21
#include "product.glsl"
#include "prologue.glsl"
#include "fragments.glsl"

layout(constant_id = 20) const uint TOKENS = 1;  // at most LANE_TOKENS

#define RUNS LANE_RUNS
#include "runs_fp16.glsl"

const uint SUBGROUPS = THREADS / SUBGROUP;
const uint LOADS = STEP_GROUPS * 8 / SUBGROUP;  // a lane's vectors of x (4 columns each), per token
const uint GROUP_STRIDE = 10;  // a group's 8 vectors, padded against bank conflicts
const uint ZEROS = TOKENS * STEP_GROUPS * GROUP_STRIDE;  // where B's off-diagonal blocks are read from
const uint TILE = ZEROS + 8;

shared uvec2 x_tiles[SUBGROUPS * TILE];  // [subgroup, token, group, vector], each subgroup's followed by zeros
shared vec4 partials[SUBGROUPS * TOKENS * SUBGROUP_QUADS];
shared float partial_squares[HAS_NORM ? SUBGROUPS * TOKENS : 1];

vec4 x_values[TOKENS * LOADS];
float x_unscales[TOKENS], x_squares[TOKENS];
vec4 totals[TOKENS * LANE_QUADS];

void load(uint start) {
    uint first_quad = gl_WorkGroupID.x * SUBGROUP_QUADS + lane_quad();
    uint group = min(start + lane_group(), psc(groups) - 1);
    REPEAT(t, TOKENS) REPEAT(i, LOADS) {
        uint vector = start * 8 + i * SUBGROUP + gl_SubgroupInvocationID;
        float squares = 0;
        x_values[t * LOADS + i] =
            load_input(gl_WorkGroupID.y * TOKENS + t, min(vector, psc(groups) * 8 - 1) * 4, squares);
        if (HAS_NORM && vector < psc(groups) * 8) x_squares[t] += squares;
    }
    REPEAT(q, LANE_QUADS) load_quad(q * 4, min(first_quad + q, last_quad()), group);
}

// This pair's codes enter A multiplied by 2^s, with s = mantissa_shift(pair), so its x is divided by 2^s.
uint x_to_fp16(vec2 values, float prescale, uint pair) {
    return pack_nearest(FORMAT_FP16, values * (prescale * uintBitsToFloat((127 - mantissa_shift(pair)) << 23)));
}

// Prescales this step's x into fp16's range, by token, and puts it in the subgroup's shared memory.
void stage_x() {
    subgroupBarrier();
    REPEAT(t, TOKENS) {
        uint exponent = MIN_EXPONENT;
        REPEAT(i, LOADS) exponent = max(exponent, max_exponent(x_values[t * LOADS + i]));
        // NVIDIA's driver 580 gives a second integer subgroupMax the result of the first. Its float one is slower.
        if (TOKENS == 1) exponent = subgroupMax(exponent);
        else exponent = floatBitsToUint(subgroupMax(uintBitsToFloat(exponent << 23))) >> 23;
        x_unscales[t] = unscale_for(exponent);
        REPEAT(i, LOADS) {
            uint vector = i * SUBGROUP + gl_SubgroupInvocationID, pair = vector % 8 * 2;
            vec4 values = x_values[t * LOADS + i];
            x_tiles[gl_SubgroupID * TILE + (t * STEP_GROUPS + vector / 8) * GROUP_STRIDE + vector % 8] =
                uvec2(x_to_fp16(values.xy, prescale_for(exponent), pair),
                      x_to_fp16(values.zw, prescale_for(exponent), pair + 1));
        }
    }
    subgroupBarrier();
}

MatB b_operand(uint first_column) {
    uint origin = flat_index_of(B_LAYOUT, gl_SubgroupInvocationID * B_ELEMENTS);
    MatB b = MatB(0);
    REPEAT(e, B_ELEMENTS) {
        uint at = flat_index_of(B_LAYOUT, e), column = first_column + at / N % LANE_DEPTH;
        uint group = origin / N / LANE_DEPTH + at / N / LANE_DEPTH;
        uint column_group = origin % N / LANE_TOKENS + at % N / LANE_TOKENS;
        uint token = (origin % LANE_TOKENS + at % LANE_TOKENS) % TOKENS;
        uint x_start = mix(ZEROS, (token * STEP_GROUPS + group) * GROUP_STRIDE, column_group == group);
        b[e] = unpackFloat2x16(x_tiles[gl_SubgroupID * TILE + x_start + column / 4][column / 2 % 2])[column % 2];
    }
    return b;
}

MatB b_operands[OCTET_MMAS];
MatAcc dots[ROW_TILES], corrections;

void multiply(uint octet) {
    REPEAT(mma, OCTET_MMAS) b_operands[mma] = b_operand(octet * 8 + mma * LANE_DEPTH);
    REPEAT(run, LANE_RUNS) REPEAT(i, 4) {
        octet_pairs[run * 4 + i] = unpackFloat2x16(insert_pair(in_register(FP16_1024), run, octet * 4 + i));
    }
    REPEAT(mma, OCTET_MMAS) REPEAT(r, ROW_TILES) dots[r] = coopMatMulAdd(a_operand(r, mma), b_operands[mma], dots[r]);
    // The corrections' A: a lane's first row holds CODE_ZERO as a code, and the others 2^s, which restores x.
    REPEAT(run, LANE_ROWS) REPEAT(i, 4) {
        uint s = mantissa_shift(octet * 4 + i);
        uint zero_code = FP16_1024 + both_halves(CODE_ZERO << s), power = both_halves((15 + s) << 10);
        octet_pairs[run * 4 + i] = unpackFloat2x16(run == 0 ? zero_code : power);
    }
    REPEAT(mma, OCTET_MMAS) corrections = coopMatMulAdd(a_operand(0, mma), b_operands[mma], corrections);
}

void clear_acc() {
    REPEAT(r, ROW_TILES) dots[r] = MatAcc(0);
    corrections = MatAcc(0);
}

void apply_scales(uint sub, bool in_range) {
    vec2 correction[TOKENS];  // (what 1024 and CODE_ZERO added, the sum of x)
    read_acc(0, corrections);
    REPEAT(t, TOKENS) correction[t] = lane_acc[t * LANE_QUADS].xy;
    REPEAT(r, ROW_TILES) read_acc(r, dots[r]);
    REPEAT(run, LANE_RUNS) {
        vec2 scales = scale_and_min(run, sub);
        REPEAT(t, TOKENS) {
            float sum = scales.x * (lane_acc[t * LANE_QUADS + run / 4][run % 4] - correction[t].x);
            if (HAS_MINIMUM) sum -= scales.y * correction[t].y;
            if (in_range) totals[t * LANE_QUADS + run / 4][run % 4] += sum * x_unscales[t];
        }
    }
    clear_acc();
}

// Adds the totals of the lanes that share rows, by a butterfly over the lane bits that pick the group, and then those
// of the subgroups.
void store_totals() {
    REPEAT(i, TOKENS * LANE_QUADS) {
        REPEAT(bit, 7) {
            uint other = (1u << bit) % SUBGROUP;
            if (group_of_lane(other) != 0) totals[i] += subgroupShuffleXor(totals[i], other);
        }
        uint slot = i / LANE_QUADS * SUBGROUP_QUADS + lane_quad() + i % LANE_QUADS;
        if (lane_group() == 0) partials[gl_SubgroupID * TOKENS * SUBGROUP_QUADS + slot] = totals[i];
    }
    if (HAS_NORM) REPEAT(t, TOKENS) {
        float squares = subgroupAdd(x_squares[t]);
        if (gl_SubgroupInvocationID == 0) partial_squares[gl_SubgroupID * TOKENS + t] = squares;
    }
    barrier();
    uint slot = gl_LocalInvocationID.x, quad = gl_WorkGroupID.x * SUBGROUP_QUADS + slot % SUBGROUP_QUADS;
    if (slot >= TOKENS * SUBGROUP_QUADS) return;
    vec4 biases = load_bias(quad), total = vec4(0);
    float squares = 0;
    REPEAT(s, SUBGROUPS) {
        total += partials[s * TOKENS * SUBGROUP_QUADS + slot];
        if (HAS_NORM) squares += partial_squares[s * TOKENS + slot / SUBGROUP_QUADS];
    }
    store_quad(gl_WorkGroupID.y * TOKENS + slot / SUBGROUP_QUADS, quad, total * norm_factor(squares) + biases);
}

void main() {
    const uint STRIDE = SUBGROUPS * STEP_GROUPS;
    REPEAT(i, TOKENS * LANE_QUADS) totals[i] = vec4(0);
    REPEAT(t, TOKENS) x_squares[t] = 0;
    if (gl_SubgroupInvocationID < 8) x_tiles[gl_SubgroupID * TILE + ZEROS + gl_SubgroupInvocationID] = uvec2(0);
    [[dont_unroll]] for (uint first = first_group(); first < end_group(); first += STRIDE) {
        uint start = first + gl_SubgroupID * STEP_GROUPS;
        load(start);
        stage_x();
        bool in_range = psc(groups) % STRIDE == 0 || start + lane_group() < psc(groups);
        REPEAT(run, LANE_RUNS) expand_run(run);
        clear_acc();
        multiply(0);
        multiply(1);
        if (SUBBLOCKS == 2) apply_scales(0, in_range);
        multiply(2);
        multiply(3);
        apply_scales(SUBBLOCKS - 1, in_range);
    }
    store_totals();
}
