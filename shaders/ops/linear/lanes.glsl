// Fills and reads matrices lane by lane, in the driver's order of elements.
//
// The order of a sum is free, so the columns of one multiply are LANE_DEPTH columns from each of LANE_GROUPS groups.
// Each lane then decodes whole runs of its own: no weight passes through shared memory, and no scale is decoded twice.
#ifndef VKATTN_QUANT_LANES
#define VKATTN_QUANT_LANES

// From planning/lane_layout.py. Nibble i says which bit of a position comes from bit i of lane * elements + element.
// Rows, columns and tokens are numbered lane by lane.
layout(constant_id = 15) const uint WEIGHT_ORDER = 0;  // row * K + column
layout(constant_id = 16) const uint TOKEN_ORDER = 0;  // column * N + token
layout(constant_id = 17) const uint SUM_ORDER = 0;  // row * N + token
layout(constant_id = 18) const uint LANE_ROWS = 2;  // of one matrix
layout(constant_id = 19) const uint LANE_DEPTH = 4;

const uint LANE_RUNS = ROW_TILES * LANE_ROWS;
const uint LANE_QUADS = LANE_RUNS / 4;
const uint LANE_GROUPS = K / LANE_DEPTH;
const uint LANE_TOKENS = N / LANE_GROUPS;  // of one matrix of sums, from lane_group() * LANE_TOKENS on
const uint SUBGROUP_QUADS = ROW_TILES * M / 4;
const uint STEPS = 8 / LANE_DEPTH;  // multiplies per octet
const uint WEIGHT_ELEMENTS = M * K / LANES, TOKEN_ELEMENTS = K * N / LANES, SUM_ELEMENTS = M * N / LANES;

uint moved_bit(uint order, uint index, uint bit) { return ((index >> bit) & 1u) << ((order >> (4 * bit)) & 15u); }
uint position(uint order, uint index) {
    return moved_bit(order, index, 0) | moved_bit(order, index, 1) | moved_bit(order, index, 2) |
           moved_bit(order, index, 3) | moved_bit(order, index, 4) | moved_bit(order, index, 5) |
           moved_bit(order, index, 6) | moved_bit(order, index, 7);
}

uint first_weight(uint lane) { return position(WEIGHT_ORDER, lane * WEIGHT_ELEMENTS); }
uint group_of_lane(uint lane) { return first_weight(lane) % K / LANE_DEPTH; }
uint lane_group() { return group_of_lane(gl_SubgroupInvocationID); }
uint lane_quad() { return first_weight(gl_SubgroupInvocationID) / K / LANE_ROWS * LANE_QUADS; }

f16vec2 octet_pairs[LANE_RUNS * 4];  // [run, pair]

MatA weight_matrix(uint row_tile, uint step) {
    MatA matrix = MatA(0);
    REPEAT(e, WEIGHT_ELEMENTS) {
        uint at = position(WEIGHT_ORDER, e), column = step * LANE_DEPTH + at % K;
        matrix[e] = octet_pairs[(row_tile * LANE_ROWS + at / K) * 4 + column / 2][column % 2];
    }
    return matrix;
}

vec4 lane_sums[LANE_TOKENS * LANE_QUADS];  // [token, quad]

void take_sums(uint row_tile, MatSum matrix) {
    REPEAT(e, SUM_ELEMENTS) {
        uint at = position(SUM_ORDER, e), run = row_tile * LANE_ROWS + at / N;
        lane_sums[at % N * LANE_QUADS + run / 4][run % 4] = matrix[e];
    }
}

#endif
