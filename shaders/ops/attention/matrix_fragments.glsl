// Gives each lane the rows and columns of its fragment: the elements of an M × N cooperative matrix that it holds.
//
// Vulkan leaves the layout of fragments to the driver, so the host probes it. If accumulators and A operands have the
// same layout (IN_REGISTERS), scores become P in place. Otherwise the host passes a layout of its own, and matrices
// are brought into it through shared memory.
#extension GL_KHR_shader_subgroup_shuffle : require

layout(constant_id = 29) const uint SUBGROUP = 32;
layout(constant_id = 30) const bool IN_REGISTERS = true;
// An element's flat index is row × N + column. Each of its bits comes from one bit of the lane's index, or of the
// element's index in the fragment. Nibble i says which bit of the flat index their bit i becomes.
layout(constant_id = 31) const uint LANE_BITS = 0x65421;
layout(constant_id = 32) const uint ELEMENT_BITS = 0x730;
layout(constant_id = 33) const uint LANE_ROWS = 2;  // the rows that a fragment touches
layout(constant_id = 34) const uint ROW_SHIFT = 2;

const uint SUBGROUPS = THREADS / SUBGROUP;
const uint ELEMENTS = M * N / SUBGROUP;
const uint TILES_PER_OPERAND = K / N;  // an A operand is this many M × N matrices side by side

// Functions of an element's index fold to constants once the caller's loop is unrolled. They have no loops of their
// own, which would cost the driver compile time at each use.
#define FLAT_BIT(bits, i) (1u << (((bits) >> (4 * (i))) & 15))
#define EACH_BIT(term) (term(0) | term(1) | term(2) | term(3) | term(4) | term(5) | term(6))

uint flat_index_of(uint index, uint bits) {
#define SPREAD_TERM(i) ((index >> i & 1) * FLAT_BIT(bits, i))
    return EACH_BIT(SPREAD_TERM);
}

uint element_flat_index(uint e) { return flat_index_of(e, ELEMENT_BITS); }

// Which of the fragment's rows holds element e. The bits of e that choose it are adjacent, from ROW_SHIFT up.
uint lane_row_of(uint e) { return (e >> ROW_SHIFT) % LANE_ROWS; }

uint first_row_of_lane, first_column_of_lane;

void locate_lane() {
    uint origin = flat_index_of(gl_SubgroupInvocationID % SUBGROUP, LANE_BITS);
    first_row_of_lane = origin / N;
    first_column_of_lane = origin % N;
}

// The matrix row of the fragment's row `index`.
uint matrix_row(uint index) { return first_row_of_lane + element_flat_index(index << ROW_SHIFT) / N; }
uint matrix_column(uint e) { return first_column_of_lane + element_flat_index(e) % N; }

// Butterfly reductions over the lanes that share a row: those whose indices differ only in column bits.
#define EACH_LANE_BIT_OF_A_ROW(i) REPEAT(i, 7) if ((1u << i) < SUBGROUP && FLAT_BIT(LANE_BITS, i) < N)

float reduce_row_max(float x) {
    EACH_LANE_BIT_OF_A_ROW(i) x = max(x, subgroupShuffleXor(x, 1u << i));
    return x;
}

float reduce_row_sum(float x) {
    EACH_LANE_BIT_OF_A_ROW(i) x += subgroupShuffleXor(x, 1u << i);
    return x;
}

// Rows are padded by 16 bytes against bank conflicts.
const uint ACC_STRIDE = N + 4;
const uint OPERAND_STRIDE = K + 8;
const uint RELAYOUT_ROWS = uint(!IN_REGISTERS) * SUBGROUPS * M;
struct Relayout {
    uvec4 alignment;  // matrices must start on 16 bytes, which an array of scalars does not promise
    float acc[RELAYOUT_ROWS * ACC_STRIDE + 4];
    Operand operands[RELAYOUT_ROWS * OPERAND_STRIDE + 8];
};
shared Relayout relayout;

uint relayout_row(uint e) { return gl_SubgroupID * M + matrix_row(lane_row_of(e)); }

// Where element e of an operand goes. As a sum of multiples, it shows the driver how the lane's run of elements is
// aligned, so that one store takes the run. For accumulators, wide loads would cost AMD more copies than they save.
uint operand_offset(uint flat_index) { return flat_index / N * OPERAND_STRIDE + flat_index % N; }
uint operand_index(uint e) {
    uint index = gl_SubgroupID * M * OPERAND_STRIDE + operand_offset(element_flat_index(e));
    REPEAT(i, 7) if ((1u << i) < SUBGROUP) {
        index += bitfieldExtract(gl_SubgroupInvocationID, int(i), 1) * operand_offset(FLAT_BIT(LANE_BITS, i));
    }
    return index;
}

// To read an accumulator: begin_reading, then read_element for each element, before beginning another.
void begin_reading(MatAcc acc) {
    if (IN_REGISTERS) return;
    subgroupBarrier();
    coopMatStore(acc, relayout.acc, gl_SubgroupID * M * ACC_STRIDE, ACC_STRIDE, ROW_MAJOR);
    subgroupBarrier();
}

#define read_element(matrix, e) \
    (IN_REGISTERS ? matrix[e] : relayout.acc[relayout_row(e) * ACC_STRIDE + matrix_column(e)])

// To fill an A operand: write_element for each element of each of its M × N parts, then end_writing.
#define write_element(operand, part, e, x) \
    { \
        if (IN_REGISTERS) operand[e] = x; \
        else relayout.operands[operand_index(e) + (part) * N] = x; \
    }

#define end_writing(operand) \
    if (!IN_REGISTERS) { \
        subgroupBarrier(); \
        coopMatLoad(operand, relayout.operands, gl_SubgroupID * M * OPERAND_STRIDE, OPERAND_STRIDE, ROW_MAJOR); \
        subgroupBarrier(); \
    }

// An accumulator with one factor along each row. Matrices of one type share a layout, so they multiply elementwise.
MatAcc row_factors(float factors[LANE_ROWS]) {
    MatAcc matrix;
    if (IN_REGISTERS) {
        REPEAT(e, ELEMENTS) matrix[e] = factors[lane_row_of(e)];
    } else {
        subgroupBarrier();
        REPEAT(e, ELEMENTS) relayout.acc[relayout_row(e) * ACC_STRIDE + matrix_column(e)] = factors[lane_row_of(e)];
        subgroupBarrier();
        coopMatLoad(matrix, relayout.acc, gl_SubgroupID * M * ACC_STRIDE, ACC_STRIDE, ROW_MAJOR);
    }
    return matrix;
}
