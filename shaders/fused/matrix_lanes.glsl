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

const uint SUBGROUPS = THREADS / SUBGROUP;
const uint ELEMENTS = M * N / SUBGROUP;
const uint PARTS = K / N;  // an operand is this many M × N matrices side by side
const bool PAIRED = (ELEMENT_BITS & 15) == 0 && ELEMENTS > 1;  // elements 2i and 2i + 1 are neighbours in a row

// Everything that takes an element's index folds to a constant once the caller's loop is unrolled.
uint place_bit(uint bits, uint i) { return 1u << ((bits >> (4 * i)) & 15); }

uint spread(uint index, uint bits, uint count) {
    uint place = 0;
    REPEAT(i, 7) if ((1u << i) < count) place |= ((index >> i) & 1) * place_bit(bits, i);
    return place;
}

uint lane_place() { return spread(gl_SubgroupInvocationID, LANE_BITS, SUBGROUP); }
uint element_place(uint e) { return spread(e, ELEMENT_BITS, ELEMENTS); }

// Which of the lane's rows an element is in.
uint lane_row_of(uint e) {
    uint index = 0, next = 1;
    REPEAT(i, 7) if ((1u << i) < ELEMENTS && place_bit(ELEMENT_BITS, i) >= N) {
        index |= ((e >> i) & 1) * next;
        next *= 2;
    }
    return index;
}

// The matrix row of the lane's row `index`.
uint matrix_row(uint index) {
    uint place = 0;
    REPEAT(i, 7) if ((1u << i) < ELEMENTS && place_bit(ELEMENT_BITS, i) >= N) {
        place |= (index & 1) * place_bit(ELEMENT_BITS, i);
        index >>= 1;
    }
    return lane_place() / N + place / N;
}

uint matrix_column(uint e) { return lane_place() % N + element_place(e) % N; }

#define EACH_LANE_BIT_OF_A_ROW(i) REPEAT(i, 7) if ((1u << i) < SUBGROUP && place_bit(LANE_BITS, i) < N)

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
shared float sum_exchange[EXCHANGES * SUM_STRIDE + 4];
shared Operand operand_exchange[EXCHANGES * OPERAND_STRIDE + 8];

uint exchange_row(uint e) { return gl_SubgroupID * M + matrix_row(lane_row_of(e)); }

// To read sums: open them, then take sum_at of each element before opening others.
void open_sums(MatSum sums) {
    if (IN_REGISTERS) return;
    subgroupBarrier();
    coopMatStore(sums, sum_exchange, gl_SubgroupID * M * SUM_STRIDE, SUM_STRIDE, ROW_MAJOR);
    subgroupBarrier();
}

#define sum_at(sums, e) (IN_REGISTERS ? sums[e] : sum_exchange[exchange_row(e) * SUM_STRIDE + matrix_column(e)])

// To make an operand: put each element of each part, then close it.
#define put_operand(operand, part, e, x) \
    { \
        if (IN_REGISTERS) operand[e] = x; \
        else operand_exchange[exchange_row(e) * OPERAND_STRIDE + (part) * N + matrix_column(e)] = x; \
    }

#define close_operand(operand) \
    if (!IN_REGISTERS) { \
        subgroupBarrier(); \
        coopMatLoad(operand, operand_exchange, gl_SubgroupID * M * OPERAND_STRIDE, OPERAND_STRIDE, ROW_MAJOR); \
        subgroupBarrier(); \
    }

// Sums that hold one factor in each row. Matrices of one type share their order, so they multiply element by element.
MatSum row_factors(float factors[LANE_ROWS]) {
    MatSum matrix;
    if (IN_REGISTERS) {
        REPEAT(e, ELEMENTS) matrix[e] = factors[lane_row_of(e)];
    } else {
        subgroupBarrier();
        REPEAT(e, ELEMENTS) sum_exchange[exchange_row(e) * SUM_STRIDE + matrix_column(e)] = factors[lane_row_of(e)];
        subgroupBarrier();
        coopMatLoad(matrix, sum_exchange, gl_SubgroupID * M * SUM_STRIDE, SUM_STRIDE, ROW_MAJOR);
    }
    return matrix;
}
