// Fills A operands from each lane's registers, and reads accumulators back, for a known fragment layout.
//
// A dot product may take its terms in any order, so the K columns of one MMA (coopMatMulAdd) need not be adjacent in
// the weights. They are LANE_DEPTH columns from each of STEP_GROUPS groups, chosen so that all of a lane's A elements
// come from one group. Each lane then decodes whole runs: no weight passes through shared memory, and no scale is
// decoded twice.
#ifndef VKATTN_LINEAR_FRAGMENTS
#define VKATTN_LINEAR_FRAGMENTS

// From plan/fragments.py. Nibble i says which bit of the flat index comes from bit i of lane × elements + element.
// Rows, columns and tokens are renumbered there, so that those of one lane are consecutive.
layout(constant_id = 15) const uint A_LAYOUT = 0;  // flat index: row × K + column
layout(constant_id = 16) const uint B_LAYOUT = 0;  // column × N + token
layout(constant_id = 17) const uint ACC_LAYOUT = 0;  // row × N + token
layout(constant_id = 18) const uint LANE_ROWS = 2;  // an A fragment is LANE_ROWS rows by LANE_DEPTH columns
layout(constant_id = 19) const uint LANE_DEPTH = 4;

const uint LANE_RUNS = ROW_TILES * LANE_ROWS;
const uint LANE_QUADS = LANE_RUNS / 4;
const uint STEP_GROUPS = K / LANE_DEPTH;  // the groups that a subgroup works on at once
const uint LANE_TOKENS = N / STEP_GROUPS;  // of an accumulator's fragment, from lane_group() * LANE_TOKENS on
const uint SUBGROUP_QUADS = ROW_TILES * M / 4;
const uint OCTET_MMAS = 8 / LANE_DEPTH;  // the MMAs that use up an octet of each run
const uint A_ELEMENTS = M * K / SUBGROUP, B_ELEMENTS = K * N / SUBGROUP, ACC_ELEMENTS = M * N / SUBGROUP;

uint flat_bit(uint bits, uint index, uint bit) { return ((index >> bit) & 1u) << ((bits >> (4 * bit)) & 15u); }
uint flat_index_of(uint bits, uint index) {
    return flat_bit(bits, index, 0) | flat_bit(bits, index, 1) | flat_bit(bits, index, 2) |
           flat_bit(bits, index, 3) | flat_bit(bits, index, 4) | flat_bit(bits, index, 5) |
           flat_bit(bits, index, 6) | flat_bit(bits, index, 7);
}

// A lane's first A element, which of the STEP_GROUPS groups it decodes, and its first quad among the subgroup's.
uint a_lane_origin(uint lane) { return flat_index_of(A_LAYOUT, lane * A_ELEMENTS); }
uint group_of_lane(uint lane) { return a_lane_origin(lane) % K / LANE_DEPTH; }
uint lane_group() { return group_of_lane(gl_SubgroupInvocationID); }
uint lane_quad() { return a_lane_origin(gl_SubgroupInvocationID) / K / LANE_ROWS * LANE_QUADS; }

f16vec2 octet_pairs[LANE_RUNS * 4];  // [run, pair]: the current octet of each run, which a_operand reads

MatA a_operand(uint row_tile, uint mma) {
    MatA fragment = MatA(0);
    REPEAT(e, A_ELEMENTS) {
        uint at = flat_index_of(A_LAYOUT, e), column = mma * LANE_DEPTH + at % K;
        fragment[e] = octet_pairs[(row_tile * LANE_ROWS + at / K) * 4 + column / 2][column % 2];
    }
    return fragment;
}

vec4 lane_acc[LANE_TOKENS * LANE_QUADS];  // [token, quad]: what read_acc fills

void read_acc(uint row_tile, MatAcc fragment) {
    REPEAT(e, ACC_ELEMENTS) {
        uint at = flat_index_of(ACC_LAYOUT, e), run = row_tile * LANE_ROWS + at / N;
        lane_acc[at % N * LANE_QUADS + run / 4][run % 4] = fragment[e];
    }
}

#endif
