// decode.comp on the matrix units, for devices whose element orders are known. K and V go from memory straight into
// operands: a product does not care in which order depth is summed or columns are kept, so each lane reads whole
// chunks and calls them its elements. Each subgroup takes keys of its own, and they meet only at the end.
#version 450
#include "matrix_problem.glsl"

// The order of the right operand, as LANE_BITS and ELEMENT_BITS; and which bits of its row and column the lane sets.
layout(constant_id = 36) const uint RIGHT_LANE_BITS = 0x21065;
layout(constant_id = 37) const uint RIGHT_ELEMENT_BITS = 0x374;
layout(constant_id = 38) const uint LANE_ROW_MASK = 6;
layout(constant_id = 39) const uint LANE_COLUMN_MASK = 7;

#define ONES(x) (((x) & 1) + ((x) >> 1 & 1) + ((x) >> 2 & 1) + ((x) >> 3 & 1))  // N = K is at most 16
const uint ROW_LANES = 1 << ONES(LANE_ROW_MASK);
const uint COLUMN_LANES = 1 << ONES(LANE_COLUMN_MASK);
const uint OWN_ROWS = K / ROW_LANES;  // of one right operand
const uint OWN_COLUMNS = N / COLUMN_LANES;
const uint OWN_KEY_CHUNKS = CEIL_DIV(KEY_CHUNKS, ROW_LANES);
const uint OWN_VALUE_CHUNKS = SLICE_COLUMNS / 8 / COLUMN_LANES;
const uint DEPTH_TILES = OWN_KEY_CHUNKS * 8 / OWN_ROWS;
const uint COLUMN_TILES = SLICE_COLUMNS / N;
const uint SCORE_TILES = TILE_KEYS / SUBGROUPS / N;
const uint ROW_TILES = 1;

uint block_row(uint r) { return 0; }

#include "matrix_softmax.glsl"

const uint RESULT_PITCH = SLICE_COLUMNS + 1;
shared float joint[BLOCK_ROWS * RESULT_PITCH];
shared vec2 totals[SUBGROUPS * BLOCK_ROWS];  // top and sum

MatA queries[DEPTH_TILES];
Chunk keys[SCORE_TILES * OWN_COLUMNS * OWN_KEY_CHUNKS], values[SCORE_TILES * OWN_ROWS * OWN_VALUE_CHUNKS];

// The bits of x under the mask, pushed together; and the reverse.
#define BELOW(i) ONES(mask & ((1u << i) - 1))
uint gathered(uint x, uint mask) {
#define GATHER(i) (((x & mask) >> i & 1) << BELOW(i))
    return GATHER(0) | GATHER(1) | GATHER(2) | GATHER(3);
}

uint scattered(uint x, uint mask) {
#define SCATTER(i) ((x >> BELOW(i) & mask >> i & 1) << i)
    return SCATTER(0) | SCATTER(1) | SCATTER(2) | SCATTER(3);
}

uint right_place() { return spread(gl_SubgroupInvocationID % SUBGROUP, RIGHT_LANE_BITS); }
uint own_row_of(uint e) { return gathered(spread(e, RIGHT_ELEMENT_BITS) / N, K - 1 - LANE_ROW_MASK); }
uint own_column_of(uint e) { return gathered(spread(e, RIGHT_ELEMENT_BITS) % N, N - 1 - LANE_COLUMN_MASK); }
int subgroup_tile(int tile) { return tile + int(gl_SubgroupID * SCORE_TILES * N); }

// Codes become fp16 two at a time: under the exponent of 16, a biased code reads as 18 + code / 64.
// That pairs codes 0 and 2, then 1 and 3, of each word.
const bool PAIRS_CODES = KV_FORMAT == FORMAT_Q8_0 && OPERAND_FORMAT == FORMAT_FP16;

uvec4 chunk_operands(Chunk chunk) {
#ifndef BF16
    if (PAIRS_CODES) {
        uvec4 words = (uvec4(chunk.low.x, chunk.low.x >> 8, chunk.low.y, chunk.low.y >> 8) & 0x00FF00FFu) ^ 0x4C804C80u;
        f16vec2 scale = f16vec2(64 * scale_in(KV_FORMAT, chunk));
#define SCALED(word) packFloat2x16((unpackFloat2x16(word) - 18hf) * scale)
        return uvec4(SCALED(words.x), SCALED(words.y), SCALED(words.z), SCALED(words.w));
    }
#endif
    return operands_in(chunk);
}

// Which element of a row of K or V stands at `index` of matrix `tile`, along an axis whose `mask` bits the lane sets.
uint element_at(uint tile, uint index, uint mask) {
    uint lanes = 1 << ONES(mask);
    uint own = tile * (N / lanes) + gathered(index, N - 1 - mask);
    uint in_chunk = PAIRS_CODES ? (own & 4) | (own & 1) << 1 | (own >> 1 & 1) : own % 8;
    return (own / 8 * lanes + gathered(index, mask)) * 8 + in_chunk;
}

Operand operand_at(uvec4 operands, uint index) {
    uint word = index < 4 ? (index < 2 ? operands.x : operands.y) : (index < 6 ? operands.z : operands.w);
    OperandPair pair = operands_of(word);
    return index % 2 == 0 ? pair.x : pair.y;
}

void load_queries() {
    uint bits[DEPTH_TILES * USED_ELEMENTS];
    REPEAT(i, DEPTH_TILES * USED_ELEMENTS) {
        uint e = i % USED_ELEMENTS, depth = element_at(i / USED_ELEMENTS, matrix_column(e), LANE_ROW_MASK);
        uint at = query_start(row_at(first_row + matrix_row(lane_row_of(e)))) + min(depth, HEAD_DIM - 1);
        bits[i] = LOAD_BITS(query, OPERAND_FORMAT, at) * uint(depth < HEAD_DIM);
    }
    REPEAT(d, DEPTH_TILES) REPEAT(e, ELEMENTS) {
        queries[d][e] = operands_of(bits[d * USED_ELEMENTS + e % USED_ELEMENTS] * uint(e < USED_ELEMENTS)).x;
    }
}

void fetch_keys(int tile) {
    REPEAT(c, SCORE_TILES) REPEAT(n, OWN_COLUMNS) {
        uint key_index = c * N + right_place() % N + scattered(n, N - 1 - LANE_COLUMN_MASK);
        uint start = key_start(slot_of(subgroup_tile(tile) + int(key_index)));
        REPEAT(j, OWN_KEY_CHUNKS) {
            uint index = j * ROW_LANES + gathered(right_place() / N, LANE_ROW_MASK);
            bool inside = (j + 1) * ROW_LANES <= KEY_CHUNKS || index < KEY_CHUNKS;
            keys[(c * OWN_COLUMNS + n) * OWN_KEY_CHUNKS + j] = inside ? key_chunk(start, index) : ZEROS;
        }
    }
}

void fetch_values(int tile) {
    REPEAT(c, SCORE_TILES) REPEAT(k, OWN_ROWS) {
        uint key_index = c * K + right_place() / N + scattered(k, K - 1 - LANE_ROW_MASK);
        Slot slot = slot_of(subgroup_tile(tile) + int(key_index));
        REPEAT(j, OWN_VALUE_CHUNKS) {
            uint index = value_index(j * COLUMN_LANES + gathered(right_place() % N, LANE_COLUMN_MASK));
            values[(c * OWN_ROWS + k) * OWN_VALUE_CHUNKS + j] =
                slot.bound ? value_chunk(value_start(slot), index) : ZEROS;
        }
    }
}

void multiply_keys() {
    uvec4 operands[keys.length()];
    REPEAT(i, keys.length()) operands[i] = chunk_operands(keys[i]);
    REPEAT(c, SCORE_TILES) {
        products[c] = MatSum(0);
        REPEAT(d, DEPTH_TILES) {
            MatB right;
            REPEAT(e, OWN_ROWS * OWN_COLUMNS) {
                uint own = d * OWN_ROWS + own_row_of(e);
                uint chunk = (c * OWN_COLUMNS + own_column_of(e)) * OWN_KEY_CHUNKS + own / 8;
                right[e] = operand_at(operands[chunk], own % 8);
            }
            products[c] = coopMatMulAdd(queries[d], right, products[c]);
        }
    }
}

void multiply_values() {
    uvec4 operands[values.length()];
    REPEAT(i, values.length()) operands[i] = chunk_operands(values[i]);
    REPEAT(c, SCORE_TILES) REPEAT(d, COLUMN_TILES) {
        MatB right;
        REPEAT(e, OWN_ROWS * OWN_COLUMNS) {
            uint own = d * OWN_COLUMNS + own_column_of(e);
            right[e] = operand_at(operands[(c * OWN_ROWS + own_row_of(e)) * OWN_VALUE_CHUNKS + own / 8], own % 8);
        }
        weighted[d] = coopMatMulAdd(weights[c], right, weighted[d]);
    }
}

// The top and the sum of a row over all subgroups.
vec2 joint_totals(uint row) {
    vec2 joined = vec2(LOWEST, 0);
    REPEAT(s, SUBGROUPS) joined.x = max(joined.x, totals[s * BLOCK_ROWS + row].x);
    REPEAT(s, SUBGROUPS) {
        vec2 part = totals[s * BLOCK_ROWS + row];
        joined.y += part.y * weight_of(part.x, joined.x);
    }
    return joined;
}

uint joint_place(uint i) {
    uint e = i % USED_ELEMENTS;
    uint column = element_at(i / USED_ELEMENTS, matrix_column(e), LANE_COLUMN_MASK);
    return matrix_row(lane_row_of(e)) * RESULT_PITCH + column;
}

// The subgroups add their rows in turn, so that the sum is the same every time.
void join_subgroups() {
    REPEAT(h, USED_ROWS) {
        float total = row_wide_sum(sum[h]);
        if (first_column_of_lane == 0) totals[gl_SubgroupID * BLOCK_ROWS + matrix_row(h)] = vec2(top[h], total);
    }
    barrier();
    float share[USED_ROWS], own[COLUMN_TILES * USED_ELEMENTS];
    REPEAT(h, USED_ROWS) share[h] = weight_of(top[h], joint_totals(matrix_row(h)).x);
    REPEAT(d, COLUMN_TILES) REPEAT(e, USED_ELEMENTS) {
        own[d * USED_ELEMENTS + e] = weighted[d][e] * share[lane_row_of(e)];
    }
    [[dont_unroll]] for (uint turn = 0; turn < SUBGROUPS; turn++) {
        if (turn == gl_SubgroupID) {  // all reads before any write, or each would wait for the last
            REPEAT(i, COLUMN_TILES * USED_ELEMENTS) own[i] += joint[joint_place(i)];
            REPEAT(i, COLUMN_TILES * USED_ELEMENTS) joint[joint_place(i)] = own[i];
        }
        barrier();
    }
}

void store_rows() {
    const uint pairs = SLICE_COLUMNS / 2;
    for (uint i = gl_LocalInvocationID.x; i < min(BLOCK_ROWS, p.rows - first_row) * pairs; i += THREADS) {
        uint r = i / pairs, column = i % pairs * 2;
        Row row = row_at(first_row + r);
        uint start = result_start(row, split);
        vec2 joined = joint_totals(r);
        float factor = finish_row(row, start, joined.x, joined.y, first_column + column == 0);
        vec2 pair = vec2(joint[r * RESULT_PITCH + column], joint[r * RESULT_PITCH + column + 1]);
        store_pair(start, first_column + column, finished(pair, factor));
    }
}

void main() {
    find_share();
    find_lane();
    begin_softmax();
    for (uint i = gl_LocalInvocationID.x; i < joint.length(); i += THREADS) joint[i] = 0;
    if (keys_begin < keys_end) {
        int tile = keys_begin;
        fetch_keys(tile);
        fetch_values(tile);
        load_queries();
        [[dont_unroll]] do {
            multiply_keys();
            fetch_keys(tile + int(TILE_KEYS));
            weigh_carefully(subgroup_tile(tile), false, 0);
            multiply_values();
            tile += int(TILE_KEYS);
            fetch_values(tile);
        } while (tile < keys_end);
    }
    join_subgroups();
    store_rows();
}
