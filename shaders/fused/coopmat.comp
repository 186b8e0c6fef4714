// Fused attention on the matrix units. Each subgroup takes ROW_TILES × M rows, and keeps their scores and weighted
// values in registers; K and V pass through shared memory, each fetched while the other is multiplied.
#version 450
#extension GL_KHR_shader_subgroup_vote : require
#include "matrix.glsl"
#include "problem.glsl"
#include "masking.glsl"
#include "chunks.glsl"

layout(constant_id = 27) const uint M = 16;
layout(constant_id = 28) const uint N = 16;
layout(constant_id = 29) const uint K = 16;

#include "matrix_lanes.glsl"
#include "matrix_tiles.glsl"

layout(constant_id = 36) const uint PARKED_TILES = 0;  // of Q's depth, kept in shared memory for want of registers
layout(constant_id = 37) const uint KNOB = 0;

const uint SUBGROUP_ROWS = BLOCK_ROWS / SUBGROUPS;
const uint ROW_TILES = SUBGROUP_ROWS / M;
const uint SCORE_TILES = TILE_KEYS / N;
const uint WEIGHT_TILES = TILE_KEYS / K;
const uint COLUMN_TILES = SLICE_COLUMNS / N;
const uint PARKED_STRIDE = (PARKED_TILES * K / 8) | 1;

const float LARGEST_WEIGHT = 4096;  // well within fp16
const float LARGEST_QUICK_TOP = 4096;  // beyond it, rounding top × log2(e) would show in the weights

shared uvec4 parked_queries[uint(PARKED_TILES > 0) * BLOCK_ROWS * PARKED_STRIDE + 1];

MatA queries[ROW_TILES * DEPTH_TILES];
MatSum products[ROW_TILES * SCORE_TILES];
MatA weights[ROW_TILES * WEIGHT_TILES];
MatSum weighted[ROW_TILES * COLUMN_TILES];
float top[ROW_TILES * LANE_ROWS], sum[ROW_TILES * LANE_ROWS];  // a lane sums its own columns until the end

uint subgroup_row() { return first_row + gl_SubgroupID * SUBGROUP_ROWS; }
uint row_index(uint r, uint h) { return subgroup_row() + r * M + matrix_row(h); }
uint parked_at(uint r, uint d) { return (gl_SubgroupID * SUBGROUP_ROWS + r * M) * PARKED_STRIDE + d * K / 8; }

Operand query_element(uint start, uint first, uint e) {
    uint column = first + matrix_column(e);
    bool inside = first + N <= HEAD_DIM || column < HEAD_DIM;
    if (QUERY_IN_CHUNKS && PAIRED) {
        uint word = inside ? query[start / 2 + (first + matrix_column(e & ~1u)) / 2] : 0;
        return operand_in(word, e & 1);
    }
    uint bits = inside ? LOAD_BITS(query, OPERAND_FORMAT, start + column) : 0;
    return operand_in(bits, 0);
}

void load_queries() {
    REPEAT(r, ROW_TILES) {
        uint starts[LANE_ROWS];
        REPEAT(h, LANE_ROWS) starts[h] = query_start(row_at(row_index(r, h)));
        REPEAT(d, DEPTH_TILES) {
            REPEAT(part, PARTS) REPEAT(e, ELEMENTS) {
                put_operand(queries[r * DEPTH_TILES + d], part, e, query_element(starts[lane_row_of(e)], d * K + part * N, e))
            }
            close_operand(queries[r * DEPTH_TILES + d])
        }
    }
    REPEAT(r, ROW_TILES) REPEAT(d, PARKED_TILES) {
        coopMatStore(queries[r * DEPTH_TILES + d], parked_queries, parked_at(r, d), PARKED_STRIDE, ROW_MAJOR);
    }
}

void multiply_step(uint c, uint d) {
    MatB keys;
    coopMatLoad(keys, key_tile, c * N * KEY_STRIDE + d * K / 8, KEY_STRIDE, COLUMN_MAJOR);
    REPEAT(r, ROW_TILES) {
        products[r * SCORE_TILES + c] = coopMatMulAdd(queries[r * DEPTH_TILES + d], keys, products[r * SCORE_TILES + c]);
    }
}

void multiply_keys() {
    REPEAT(i, ROW_TILES * SCORE_TILES) products[i] = MatSum(0);
    REPEAT(d, (KNOB & 1) != 0 ? PARKED_TILES : DEPTH_TILES) {
        if (d < PARKED_TILES) REPEAT(r, ROW_TILES) {
            coopMatLoad(queries[r * DEPTH_TILES + d], parked_queries, parked_at(r, d), PARKED_STRIDE, ROW_MAJOR);
        }
        REPEAT(c, SCORE_TILES) multiply_step(c, d);
    }
    if ((KNOB & 1) != 0) REPEAT(c, SCORE_TILES) REPEAT(d, DEPTH_TILES) if (d >= PARKED_TILES) multiply_step(c, d);
}

// Weighs a tile that hides nothing against the tops as they stand, with no search for maxima. Afterwards the sums
// tell whether that held: if a weight grew too large, nothing has changed and the result is false.
bool weigh_quickly() {
    multiply_keys();
    float tile_sum[ROW_TILES * LANE_ROWS];
    REPEAT(c, SCORE_TILES) REPEAT(r, ROW_TILES) {
        open_sums(products[r * SCORE_TILES + c]);
        REPEAT(e, ELEMENTS) {
            uint row = r * LANE_ROWS + lane_row_of(e);
            float weight = exp2(fma(sum_at(products[r * SCORE_TILES + c], e), p.scale * LOG2_E, top[row] * -LOG2_E));
            tile_sum[row] = c == 0 && element_place(e) % N == 0 ? weight : tile_sum[row] + weight;
            put_operand(weights[r * WEIGHT_TILES + c / PARTS], c % PARTS, e, Operand(weight))
        }
        if (c % PARTS == PARTS - 1) close_operand(weights[r * WEIGHT_TILES + c / PARTS])
    }
    float total = tile_sum[0];
    REPEAT(row, ROW_TILES * LANE_ROWS) if (row > 0) total += tile_sum[row];
    if (!subgroupAll(total < LARGEST_WEIGHT)) return false;
    REPEAT(row, ROW_TILES * LANE_ROWS) sum[row] += tile_sum[row];
    return true;
}

// Weighs any tile, and raises the tops to its maxima. Returns whether they allow weigh_quickly.
bool weigh_carefully(int tile) {
    multiply_keys();
    bool moderate = true;
    REPEAT(r, ROW_TILES) {
        RowRules rules[LANE_ROWS];
        float scores[SCORE_TILES * ELEMENTS], new_top[LANE_ROWS], shrink[LANE_ROWS];
        REPEAT(h, LANE_ROWS) {
            rules[h] = rules_of(row_at(row_index(r, h)));
            new_top[h] = top[r * LANE_ROWS + h];
        }
        REPEAT(c, SCORE_TILES) {
            open_sums(products[r * SCORE_TILES + c]);
            REPEAT(e, ELEMENTS) {
                uint h = lane_row_of(e);
                float product = sum_at(products[r * SCORE_TILES + c], e);
                scores[c * ELEMENTS + e] = score_of(product, rules[h], tile + int(c * N + matrix_column(e)));
                new_top[h] = max(new_top[h], scores[c * ELEMENTS + e]);
            }
        }
        bool outgrown = false;
        REPEAT(h, LANE_ROWS) outgrown = outgrown || new_top[h] - top[r * LANE_ROWS + h] > 2;
        if (subgroupAny(outgrown)) {
            REPEAT(h, LANE_ROWS) {
                new_top[h] = row_wide_max(new_top[h]);
                shrink[h] = weight_of(top[r * LANE_ROWS + h], new_top[h]);
                top[r * LANE_ROWS + h] = new_top[h];
                sum[r * LANE_ROWS + h] *= shrink[h];
            }
            MatSum factors = row_factors(shrink);
            REPEAT(d, COLUMN_TILES) REPEAT(e, factors.length()) weighted[r * COLUMN_TILES + d][e] *= factors[e];
        }
        REPEAT(c, SCORE_TILES) {
            REPEAT(e, ELEMENTS) {
                float weight = weight_of(scores[c * ELEMENTS + e], top[r * LANE_ROWS + lane_row_of(e)]);
                sum[r * LANE_ROWS + lane_row_of(e)] += weight;
                put_operand(weights[r * WEIGHT_TILES + c / PARTS], c % PARTS, e, Operand(weight))
            }
            if (c % PARTS == PARTS - 1) close_operand(weights[r * WEIGHT_TILES + c / PARTS])
        }
        REPEAT(h, LANE_ROWS) moderate = moderate && abs(top[r * LANE_ROWS + h]) < LARGEST_QUICK_TOP;
    }
    return subgroupAll(moderate);
}

void multiply_values() {
    REPEAT(c, WEIGHT_TILES) REPEAT(d, COLUMN_TILES) {
        MatB values;
        coopMatLoad(values, value_tile, c * K * VALUE_STRIDE + d * N / 8, VALUE_STRIDE, ROW_MAJOR);
        REPEAT(r, ROW_TILES) {
            weighted[r * COLUMN_TILES + d] = coopMatMulAdd(weights[r * WEIGHT_TILES + c], values, weighted[r * COLUMN_TILES + d]);
        }
    }
}

// A padding mask is read a tile ahead, a key to a lane: most tiles it leaves alone or hides whole.
const bool SKIMS_MASK = HAS_MASK && MASK_IS_PER_KEY;
const uint MASK_PASSES = CEIL_DIV(TILE_KEYS, SUBGROUP);
float mask_terms[MASK_PASSES];

void fetch_mask(int tile) {
    uint start = p.mask_offset + item * extras.mask_strides.x;
    REPEAT(i, MASK_PASSES) mask_terms[i] = mask_term(start, tile + int((i * SUBGROUP + gl_SubgroupInvocationID) % TILE_KEYS));
}

void store_rows(uint r) {
    uint starts[LANE_ROWS];
    float factors[LANE_ROWS];
    REPEAT(h, LANE_ROWS) {
        Row row = row_at(row_index(r, h));
        bool writer = row_index(r, h) < p.rows && first_column == 0 && lane_place() % N == 0;
        starts[h] = result_start(row, split);
        factors[h] = finish_row(row, starts[h], top[r * LANE_ROWS + h], row_wide_sum(sum[r * LANE_ROWS + h]), writer);
    }
    REPEAT(d, COLUMN_TILES) {
        open_sums(weighted[r * COLUMN_TILES + d]);
        REPEAT(e, ELEMENTS) if (!PAIRED || e % 2 == 0) {
            uint h = lane_row_of(e), column = first_column + d * N + matrix_column(e);
            vec2 pair = vec2(sum_at(weighted[r * COLUMN_TILES + d], e), sum_at(weighted[r * COLUMN_TILES + d], e + uint(PAIRED)));
            pair = finished(pair, factors[h]);
            if (row_index(r, h) >= p.rows || (VALUE_DIM % SLICE_COLUMNS != 0 && column >= VALUE_DIM)) continue;
            if (PAIRED && RESULT_IN_PAIRS && !PARTIAL) result[(starts[h] + column) / 2] = pack_operands(pair);
            else if (PAIRED) store_pair(starts[h], column, pair);
            else STORE_ELEMENT(result, RESULT_FORMAT, starts[h] + column, pair.x)
        }
    }
}

void main() {
    find_share();
    REPEAT(i, ROW_TILES * COLUMN_TILES) weighted[i] = MatSum(0);
    REPEAT(row, ROW_TILES * LANE_ROWS) {
        top[row] = LOWEST;
        sum[row] = 0;
    }
    if (keys_begin < keys_end) {
        fetch_keys(keys_begin);
        if (SKIMS_MASK) fetch_mask(keys_begin);
        load_queries();
        publish_keys();
    }

    bool tops_are_moderate = false;
    [[dont_unroll]] for (int tile = keys_begin; tile < keys_end; tile += int(TILE_KEYS)) {
        fetch_values(tile);
        uint last_row = subgroup_row() + SUBGROUP_ROWS - 1;
        bool reached = tile_is_reached(subgroup_row(), last_row, tile);
        bool plain = !scores_are_adjusted() && tops_are_moderate && tile_is_inside(subgroup_row(), last_row, tile);
        if (SKIMS_MASK) {
            bool neutral = true, hidden = true;
            REPEAT(i, MASK_PASSES) {
                neutral = neutral && mask_terms[i] == 0;
                hidden = hidden && mask_terms[i] < LOWEST;
            }
            plain = subgroupAll(neutral) && plain;
            reached = !subgroupAll(hidden) && reached;
            fetch_mask(tile + int(TILE_KEYS));
        }
        if (reached && !(plain && weigh_quickly())) tops_are_moderate = weigh_carefully(tile);
        publish_values();
        fetch_keys(tile + int(TILE_KEYS));
        if (reached) multiply_values();
        publish_keys();
    }
    REPEAT(r, ROW_TILES) store_rows(r);
}
