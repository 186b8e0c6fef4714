// decode.comp on the matrix units, for devices whose fragment layouts are known. The grid is problem.glsl's.
//
// K and V go from memory straight into B operands, with no shared memory. Each lane loads whole 16-byte chunks and
// uses their elements as its fragment, which permutes the head's channels. That is harmless: Q is loaded with the same
// permutation as K, and the result's columns are put back in order when they are stored (channel_at).
// Each subgroup takes keys of its own, and their results are merged at the end.
#version 450
#define PROGRAM_FIRST_ID 42
layout(constant_id = 39) const bool MERGES_SPLITS = false;  // see merge_by_last.glsl
#define SPLITS_KEYS (PARTIAL || MERGES_SPLITS)
layout(constant_id = 40) const uint DEALT_SPLITS = 0;  // see dealing.glsl
layout(constant_id = 41) const uint FEWEST_DEALT_TILES = 1;
#define CAN_DEAL
#include "matrix_problem.glsl"

// The layout of a B operand, in the form of LANE_BITS and ELEMENT_BITS. The masks mark the bits of an element's row
// and column that come from the lane's index.
layout(constant_id = 35) const uint B_LANE_BITS = 0x21065;
layout(constant_id = 36) const uint B_ELEMENT_BITS = 0x374;
layout(constant_id = 37) const uint B_ROW_MASK = 6;
layout(constant_id = 38) const uint B_COLUMN_MASK = 7;

#define POPCOUNT(x) (((x) & 1) + ((x) >> 1 & 1) + ((x) >> 2 & 1) + ((x) >> 3 & 1))  // N = K is at most 16
const uint ROW_LANES = 1 << POPCOUNT(B_ROW_MASK);
const uint COLUMN_LANES = 1 << POPCOUNT(B_COLUMN_MASK);
const uint B_ROWS = K / ROW_LANES;  // in one lane's fragment of B
const uint B_COLUMNS = N / COLUMN_LANES;
const uint LANE_KEY_CHUNKS = CEIL_DIV(KEY_CHUNKS, ROW_LANES);
const uint LANE_VALUE_CHUNKS = SLICE_COLUMNS / 8 / COLUMN_LANES;
const uint DEPTH_TILES = LANE_KEY_CHUNKS * 8 / B_ROWS;
const uint COLUMN_TILES = SLICE_COLUMNS / N;
const uint SCORE_TILES = TILE_KEYS / SUBGROUPS / N;
const uint ROW_TILES = 1;

uint block_row(uint r) { return 0; }

#include "matrix_softmax.glsl"

float element_score(float product, RowTerms terms, int tile, uint r, uint c, uint e, bool masked) {
    return score_of(product, terms, tile + int(c * N + matrix_column(e)), masked);
}

const uint RESULT_STRIDE = SLICE_COLUMNS + 1;
shared float merged_acc[BLOCK_ROWS * RESULT_STRIDE];
shared vec2 subgroup_stats[SUBGROUPS * BLOCK_ROWS];  // row_max and row_sum

MatA queries[DEPTH_TILES];
Chunk keys[SCORE_TILES * B_COLUMNS * LANE_KEY_CHUNKS], values[SCORE_TILES * B_ROWS * LANE_VALUE_CHUNKS];

// Parallel bit extract and deposit (pext and pdep), on four bits.
#define BELOW(i) POPCOUNT(mask & ((1u << i) - 1))
uint extract_bits(uint x, uint mask) {
#define EXTRACT(i) (((x & mask) >> i & 1) << BELOW(i))
    return EXTRACT(0) | EXTRACT(1) | EXTRACT(2) | EXTRACT(3);
}

uint deposit_bits(uint x, uint mask) {
#define DEPOSIT(i) ((x >> BELOW(i) & mask >> i & 1) << i)
    return DEPOSIT(0) | DEPOSIT(1) | DEPOSIT(2) | DEPOSIT(3);
}

uint b_lane_origin() { return flat_index_of(gl_SubgroupInvocationID % SUBGROUP, B_LANE_BITS); }
uint b_row_of(uint e) { return extract_bits(flat_index_of(e, B_ELEMENT_BITS) / N, K - 1 - B_ROW_MASK); }
uint b_column_of(uint e) { return extract_bits(flat_index_of(e, B_ELEMENT_BITS) % N, N - 1 - B_COLUMN_MASK); }
int subgroup_tile(int tile) { return tile + int(gl_SubgroupID * SCORE_TILES * N); }

// Codes are dequantized two at a time with no integer conversion. q8_0's code + 128 goes into the mantissa of fp16's
// 16.0, which then reads as 18 + code / 64, and q4_0's code + 8 into that of 128.0, which reads as 129 + code / 8.
const bool DEQUANTIZES_PAIRS = IS_QUANTIZED(KV_FORMAT) && OPERAND_FORMAT == FORMAT_FP16;
const bool SWAPS_CODES = DEQUANTIZES_PAIRS && KV_FORMAT == FORMAT_Q8_0;  // a word's come out in the order 0, 2, 1, 3

uvec4 chunk_operands(Chunk chunk) {
#ifndef BF16
    if (DEQUANTIZES_PAIRS) {
        const bool nibbles = KV_FORMAT == FORMAT_Q4_0;
        uvec4 words = nibbles ? ((chunk.low.xxxx >> uvec4(0, 4, 8, 12)) & 0x000F000Fu) ^ 0x58085808u
                              : ((chunk.low.xxyy >> uvec4(0, 8, 0, 8)) & 0x00FF00FFu) ^ 0x4C804C80u;
        f16vec2 scale = f16vec2((nibbles ? 8 : 64) * scale_in(KV_FORMAT, chunk));
        float16_t zero = float16_t(nibbles ? 129.0 : 18.0);
#define SCALED(word) packFloat2x16((unpackFloat2x16(word) - zero) * scale)
        return uvec4(SCALED(words.x), SCALED(words.y), SCALED(words.z), SCALED(words.w));
    }
#endif
    return operands_in(chunk);
}

// The channel of K or V at `index` of matrix `tile`: along B's rows for K (B_ROW_MASK), its columns for V.
uint channel_at(uint tile, uint index, uint mask) {
    uint lanes = 1 << POPCOUNT(mask);
    uint local = tile * (N / lanes) + extract_bits(index, N - 1 - mask);
    uint in_chunk = SWAPS_CODES ? (local & 4) | (local & 1) << 1 | (local >> 1 & 1) : local % 8;
    return (local / 8 * lanes + extract_bits(index, mask)) * 8 + in_chunk;
}

Operand operand_at(uvec4 operands, uint index) {
    uint word = index < 4 ? (index < 2 ? operands.x : operands.y) : (index < 6 ? operands.z : operands.w);
    OperandPair pair = operands_of(word);
    return index % 2 == 0 ? pair.x : pair.y;
}

void load_queries() {
    uint bits[DEPTH_TILES * USED_ELEMENTS];
    REPEAT(i, DEPTH_TILES * USED_ELEMENTS) {
        uint e = i % USED_ELEMENTS, depth = channel_at(i / USED_ELEMENTS, matrix_column(e), B_ROW_MASK);
        uint at = query_start(row_at(first_row + matrix_row(lane_row_of(e)))) + min(depth, HEAD_DIM - 1);
        bits[i] = LOAD_BITS(query, OPERAND_FORMAT, at) * uint(depth < HEAD_DIM);
    }
    REPEAT(d, DEPTH_TILES) REPEAT(e, ELEMENTS) {
        queries[d][e] = operands_of(bits[d * USED_ELEMENTS + e % USED_ELEMENTS] * uint(e < USED_ELEMENTS)).x;
    }
}

void fetch_keys(int tile) {
    REPEAT(c, SCORE_TILES) REPEAT(n, B_COLUMNS) {
        uint key_index = c * N + b_lane_origin() % N + deposit_bits(n, N - 1 - B_COLUMN_MASK);
        uint start = key_start(slot_of(subgroup_tile(tile) + int(key_index)));
        REPEAT(j, LANE_KEY_CHUNKS) {
            uint index = j * ROW_LANES + extract_bits(b_lane_origin() / N, B_ROW_MASK);
            bool inside = (j + 1) * ROW_LANES <= KEY_CHUNKS || index < KEY_CHUNKS;
            keys[(c * B_COLUMNS + n) * LANE_KEY_CHUNKS + j] = inside ? key_chunk(start, index) : ZEROS;
        }
    }
}

void fetch_values(int tile) {
    REPEAT(c, SCORE_TILES) REPEAT(k, B_ROWS) {
        uint key_index = c * K + b_lane_origin() / N + deposit_bits(k, K - 1 - B_ROW_MASK);
        Slot slot = slot_of(subgroup_tile(tile) + int(key_index));
        REPEAT(j, LANE_VALUE_CHUNKS) {
            uint index = value_index(j * COLUMN_LANES + extract_bits(b_lane_origin() % N, B_COLUMN_MASK));
            values[(c * B_ROWS + k) * LANE_VALUE_CHUNKS + j] =
                slot.bound ? value_chunk(value_start(slot), index) : ZEROS;
        }
    }
}

void multiply_keys() {
    uvec4 operands[keys.length()];
    REPEAT(i, keys.length()) operands[i] = chunk_operands(keys[i]);
    REPEAT(c, SCORE_TILES) {
        qk[c] = MatAcc(0);
        REPEAT(d, DEPTH_TILES) {
            MatB b;
            REPEAT(e, B_ROWS * B_COLUMNS) {
                uint local = d * B_ROWS + b_row_of(e);
                uint chunk = (c * B_COLUMNS + b_column_of(e)) * LANE_KEY_CHUNKS + local / 8;
                b[e] = operand_at(operands[chunk], local % 8);
            }
            qk[c] = coopMatMulAdd(queries[d], b, qk[c]);
        }
    }
}

void multiply_values() {
    uvec4 operands[values.length()];
    REPEAT(i, values.length()) operands[i] = chunk_operands(values[i]);
    REPEAT(c, SCORE_TILES) REPEAT(d, COLUMN_TILES) {
        MatB b;
        REPEAT(e, B_ROWS * B_COLUMNS) {
            uint local = d * B_COLUMNS + b_column_of(e);
            b[e] = operand_at(operands[(c * B_ROWS + b_row_of(e)) * LANE_VALUE_CHUNKS + local / 8], local % 8);
        }
        acc[d] = coopMatMulAdd(probs[c], b, acc[d]);
    }
}

// row_max and row_sum over all subgroups.
vec2 merged_stats(uint row) {
    vec2 stats = vec2(LOWEST, 0);
    REPEAT(s, SUBGROUPS) stats.x = max(stats.x, subgroup_stats[s * BLOCK_ROWS + row].x);
    REPEAT(s, SUBGROUPS) {
        vec2 part = subgroup_stats[s * BLOCK_ROWS + row];
        stats.y += part.y * prob_of(part.x, stats.x);
    }
    return stats;
}

uint merged_index(uint i) {
    uint e = i % USED_ELEMENTS;
    uint column = channel_at(i / USED_ELEMENTS, matrix_column(e), B_COLUMN_MASK);
    return matrix_row(lane_row_of(e)) * RESULT_STRIDE + column;
}

// The subgroups add their rows in turn, so that the sum is the same every time.
void merge_subgroups() {
    REPEAT(h, USED_ROWS) {
        float total = reduce_row_sum(row_sum[h]);
        if (first_column_of_lane == 0) {
            subgroup_stats[gl_SubgroupID * BLOCK_ROWS + matrix_row(h)] = vec2(row_max[h], total);
        }
    }
    barrier();
    float rescale[USED_ROWS], lane_acc[COLUMN_TILES * USED_ELEMENTS];
    REPEAT(h, USED_ROWS) rescale[h] = prob_of(row_max[h], merged_stats(matrix_row(h)).x);
    REPEAT(d, COLUMN_TILES) REPEAT(e, USED_ELEMENTS) {
        lane_acc[d * USED_ELEMENTS + e] = acc[d][e] * rescale[lane_row_of(e)];
    }
    [[dont_unroll]] for (uint turn = 0; turn < SUBGROUPS; turn++) {
        if (turn == gl_SubgroupID) {  // all reads before any write, or each would wait for the last
            REPEAT(i, COLUMN_TILES * USED_ELEMENTS) lane_acc[i] += merged_acc[merged_index(i)];
            REPEAT(i, COLUMN_TILES * USED_ELEMENTS) merged_acc[merged_index(i)] = lane_acc[i];
        }
        barrier();
    }
}

void store_rows() {
    const uint pairs = SLICE_COLUMNS / 2;
    for (uint i = gl_LocalInvocationID.x; i < min(BLOCK_ROWS, end_row - first_row) * pairs; i += THREADS) {
        uint r = i / pairs, column = i % pairs * 2;
        Row row = row_at(first_row + r);
        uint start = result_start(row, split);
        vec2 stats = merged_stats(r);
        float factor = finish_row(row, start, stats.x, stats.y, first_column + column == 0);
        vec2 pair = vec2(merged_acc[r * RESULT_STRIDE + column], merged_acc[r * RESULT_STRIDE + column + 1]);
        store_pair(start, first_column + column, normalized(pair, factor));
    }
}

vec4 split_quad(uint row, uint quad) {
    uint at = row * RESULT_STRIDE + 4 * quad;
    return vec4(merged_acc[at], merged_acc[at + 1], merged_acc[at + 2], merged_acc[at + 3]);
}

#include "merge_by_last.glsl"

void main() {
    if (!find_work()) return;
    locate_lane();
    begin_softmax();
    for (uint i = gl_LocalInvocationID.x; i < merged_acc.length(); i += THREADS) merged_acc[i] = 0;
    if (keys_begin < keys_end) {
        int tile = keys_begin;
        fetch_keys(tile);
        fetch_values(tile);
        load_queries();
        [[dont_unroll]] do {
            int next = next_shown(tile + int(TILE_KEYS));
            multiply_keys();
            fetch_keys(next);
            softmax_general_path(subgroup_tile(tile), false, 0, 0);
            multiply_values();
            tile = next;
            fetch_values(tile);
        } while (tile < keys_end);
    }
    merge_subgroups();
    if (MERGES_SPLITS) merge_by_last();
    else store_rows();
}
