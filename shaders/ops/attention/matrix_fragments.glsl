// Lets each lane work on its own elements of an M × N matrix, knowing their rows and columns.
//
// Which lane holds which element is up to the driver. The host probes it and, if sums and operands agree, passes
// it here (IN_REGISTERS). Otherwise it passes an order of its own, and matrices go through shared memory to get it.
#extension GL_KHR_shader_subgroup_shuffle : require

layout(constant_id = 30) const uint SUBGROUP = 32;
layout(constant_id = 31) const bool IN_REGISTERS = true;
// Nibble i names the bit of row × N + column that bit i of the lane, or of the element's index, stands for.
layout(constant_id = 32) const uint LANE_BITS = 0x65421;
layout(constant_id = 33) const uint ELEMENT_BITS = 0x730;
layout(constant_id = 34) const uint LANE_ROWS = 2;  // how many rows a lane has elements of
layout(constant_id = 35) const uint ROW_SHIFT = 2;

const uint SUBGROUPS = THREADS / SUBGROUP;
const uint ELEMENTS = M * N / SUBGROUP;
const uint PARTS = K / N;  // an operand is this many M × N matrices side by side

// What takes an element's index folds to a constant once the caller's loop is unrolled. There are no loops here,
// since each use would be one more for the driver to unroll.
#define PLACE_BIT(bits, i) (1u << (((bits) >> (4 * (i))) & 15))
#define EACH_BIT(term) (term(0) | term(1) | term(2) | term(3) | term(4) | term(5) | term(6))

uint spread(uint index, uint bits) {
#define SPREAD_TERM(i) ((index >> i & 1) * PLACE_BIT(bits, i))
    return EACH_BIT(SPREAD_TERM);
}

uint element_place(uint e) { return spread(e, ELEMENT_BITS); }

// The bits of an element's index that choose its row are neighbours, from ROW_SHIFT up.
uint lane_row_of(uint e) { return (e >> ROW_SHIFT) % LANE_ROWS; }

uint first_row_of_lane, first_column_of_lane;

void find_lane() {
    uint place = spread(gl_SubgroupInvocationID % SUBGROUP, LANE_BITS);
    first_row_of_lane = place / N;
    first_column_of_lane = place % N;
}

// The matrix row of the lane's row `index`.
uint matrix_row(uint index) { return first_row_of_lane + element_place(index << ROW_SHIFT) / N; }
uint matrix_column(uint e) { return first_column_of_lane + element_place(e) % N; }

#define EACH_LANE_BIT_OF_A_ROW(i) REPEAT(i, 7) if ((1u << i) < SUBGROUP && PLACE_BIT(LANE_BITS, i) < N)

float row_wide_max(float x) {
    EACH_LANE_BIT_OF_A_ROW(i) x = max(x, subgroupShuffleXor(x, 1u << i));
    return x;
}

float row_wide_sum(float x) {
    EACH_LANE_BIT_OF_A_ROW(i) x += subgroupShuffleXor(x, 1u << i);
    return x;
}

// Rows are padded by 16 bytes against bank conflicts.
const uint SUM_STRIDE = N + 4;
const uint OPERAND_STRIDE = K + 8;
const uint EXCHANGES = uint(!IN_REGISTERS) * SUBGROUPS * M;
struct Exchange {
    uvec4 alignment;  // matrices must start on 16 bytes, which an array of scalars does not promise
    float sums[EXCHANGES * SUM_STRIDE + 4];
    Operand operands[EXCHANGES * OPERAND_STRIDE + 8];
};
shared Exchange exchange;

uint exchange_row(uint e) { return gl_SubgroupID * M + matrix_row(lane_row_of(e)); }

// To read sums: open them, then take sum_at of each element before opening others.
void open_sums(MatSum sums) {
    if (IN_REGISTERS) return;
    subgroupBarrier();
    coopMatStore(sums, exchange.sums, gl_SubgroupID * M * SUM_STRIDE, SUM_STRIDE, ROW_MAJOR);
    subgroupBarrier();
}

#define sum_at(matrix, e) (IN_REGISTERS ? matrix[e] : exchange.sums[exchange_row(e) * SUM_STRIDE + matrix_column(e)])

// To make an operand: put each element of each part, then close it.
#define put_operand(operand, part, e, x) \
    { \
        if (IN_REGISTERS) operand[e] = x; \
        else exchange.operands[exchange_row(e) * OPERAND_STRIDE + (part) * N + matrix_column(e)] = x; \
    }

#define close_operand(operand) \
    if (!IN_REGISTERS) { \
        subgroupBarrier(); \
        coopMatLoad(operand, exchange.operands, gl_SubgroupID * M * OPERAND_STRIDE, OPERAND_STRIDE, ROW_MAJOR); \
        subgroupBarrier(); \
    }

// Sums that hold one factor in each row. Matrices of one type share their order, so they multiply element by element.
MatSum row_factors(float factors[LANE_ROWS]) {
    MatSum matrix;
    if (IN_REGISTERS) {
        REPEAT(e, ELEMENTS) matrix[e] = factors[lane_row_of(e)];
    } else {
        subgroupBarrier();
        REPEAT(e, ELEMENTS) exchange.sums[exchange_row(e) * SUM_STRIDE + matrix_column(e)] = factors[lane_row_of(e)];
        subgroupBarrier();
        coopMatLoad(matrix, exchange.sums, gl_SubgroupID * M * SUM_STRIDE, SUM_STRIDE, ROW_MAJOR);
    }
    return matrix;
}
