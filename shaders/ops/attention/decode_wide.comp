// Attention on the matrix units for heads too wide for one subgroup's registers, as in MLA. It works with any fragment
// layout, and needs M = N = K. The grid is problem.glsl's, with one slice.
//
// The subgroups divide the head's channels among them. Each has a share of Q's depth and of V's columns, and brings
// just that share of K and V through a stage of its own in shared memory. So each finds a partial sum of every score.
// All invocations then add those up and do the softmax, a few scores each, and every subgroup multiplies P by its
// columns of V. Its share of the depth starts with those same columns, so where V is a view of K, K is read only once.
#version 450
#define KV_ACCESS workgroupcoherent readonly  // so that each prefetch is issued where it is written
layout(constant_id = 36) const uint DEALT_SPLITS = 0;  // see dealing.glsl
layout(constant_id = 37) const uint FEWEST_DEALT_TILES = 1;
#define CAN_DEAL
#include "matrix_problem.glsl"

layout(constant_id = 35) const bool VALUES_IN_KEYS = false;  // V is K's first columns

layout(binding = 0) writeonly buffer ResultQuads { vec4 result_quads[]; };

const uint ROW_TILES = BLOCK_ROWS / M;
const uint KEY_TILES = TILE_KEYS / K;
// A subgroup's share, in matrices and in chunks. Its depth has the chunks in COMMON with its columns, and then EXTRA.
const uint DEPTH_TILES = CEIL_DIV(HEAD_DIM, SUBGROUPS * K);
const uint COLUMN_TILES = SLICE_COLUMNS / SUBGROUPS / N;
const uint DEPTH_CHUNKS = DEPTH_TILES * K / 8;
const uint COLUMN_CHUNKS = COLUMN_TILES * N / 8;
const uint WIDEST_CHUNKS = MAX_OF(DEPTH_CHUNKS, COLUMN_CHUNKS);
const uint EXTRA_CHUNKS = WIDEST_CHUNKS - COLUMN_CHUNKS;
const uint COMMON_CHUNKS = DEPTH_CHUNKS - EXTRA_CHUNKS;
// The loads of each lane for K rows.
const uint DEPTH_PASSES = K * DEPTH_CHUNKS / SUBGROUP;
const uint COLUMN_PASSES = K * COLUMN_CHUNKS / SUBGROUP;
const uint COMMON_PASSES = K * COMMON_CHUNKS / SUBGROUP;

// A stage holds in turn K rows of operands, the partial scores, and at the end one accumulator. Strides are padded
// against bank conflicts, and count 16 bytes in a stage and elements elsewhere.
const uint STAGE_STRIDE = WIDEST_CHUNKS | 1;
const uint SCORE_STRIDE = TILE_KEYS / 4 + 2;
const uint STAGE_SIZE = MAX_OF(K * STAGE_STRIDE, BLOCK_ROWS * SCORE_STRIDE);
const uint PROB_STRIDE = TILE_KEYS + 8;
const uint FACTOR_STRIDE = N + 8;
shared uvec4 stages[SUBGROUPS * STAGE_SIZE];
struct Softmax {
    uvec4 alignment;
    float factors[BLOCK_ROWS * FACTOR_STRIDE];  // for each row's accumulator, N times over
    Operand probs[BLOCK_ROWS * PROB_STRIDE];
};
shared Softmax softmax;

MatA queries[ROW_TILES * DEPTH_TILES];
MatB values[KEY_TILES * COLUMN_TILES];
MatAcc qk[KEY_TILES * ROW_TILES], acc[ROW_TILES * COLUMN_TILES];
Chunk fetched_keys[KEY_TILES * DEPTH_PASSES], fetched_values[KEY_TILES * COLUMN_PASSES];
Slot slots[KEY_TILES];  // of the tile to fetch: a lane finds one in every K, and shuffles pass them on

// In the softmax, ROW_THREADS adjacent lanes share a row, and take its keys in turn.
const uint ROW_THREADS = THREADS / BLOCK_ROWS;
const uint THREAD_KEYS = TILE_KEYS / ROW_THREADS;
float row_max = LOWEST, row_sum = 0;  // a lane sums its own keys until the end

uint lane() { return gl_SubgroupInvocationID % SUBGROUP; }
uint softmax_row() { return (gl_SubgroupID * SUBGROUP + lane()) / ROW_THREADS; }
uint softmax_column(uint i) { return i * ROW_THREADS + lane() % ROW_THREADS; }
#define EACH_LANE_BIT_OF_SOFTMAX_ROW(i) REPEAT(i, 6) if ((1u << i) < ROW_THREADS)

uint stage_at(uint row, uint chunk) { return gl_SubgroupID * STAGE_SIZE + row * STAGE_STRIDE + chunk; }

// For shared memory only, since loads from buffers are in flight.
void stage_barrier() {
    controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease);
}

// What a lane loads in one pass: the row, the chunk in the stage, and the chunk in the head.
struct Place {
    uint row, staged, chunk;
};

// Each subgroup has `width` adjacent chunks, after `before` others. Up to 8 lanes share a row, which is 128 bytes.
Place place_in(uint pass, uint width, uint before) {
    uint loaders = width % 8 == 0 ? 8 : width % 4 == 0 ? 4 : width % 2 == 0 ? 2 : 1;
    uint across = max(width / loaders, 1), chunk = pass % across * loaders + lane() % loaders;
    return Place(pass / across * (SUBGROUP / loaders) + lane() / loaders, before + chunk,
                 SUBGROUPS * before + gl_SubgroupID * width + chunk);
}

Place depth_place(uint pass) {
    uint extra = uint(pass >= COMMON_PASSES);
    return place_in(pass - extra * COMMON_PASSES, extra == 1 ? EXTRA_CHUNKS : COMMON_CHUNKS, extra * COMMON_CHUNKS);
}

Place column_place(uint pass) { return place_in(pass, COLUMN_CHUNKS, 0); }

// The depth is padded with zeros to whole matrices. A load past the head's end repeats its last chunk instead.
bool is_inside(uint pass) {
    const bool common_fits = SUBGROUPS * COMMON_CHUNKS <= KEY_CHUNKS, all_fit = SUBGROUPS * DEPTH_CHUNKS == KEY_CHUNKS;
    return (pass < COMMON_PASSES ? common_fits : all_fit) || depth_place(pass).chunk < KEY_CHUNKS;
}

uint depth_index(uint pass) { return is_inside(pass) ? depth_place(pass).chunk : KEY_CHUNKS - 1; }

void stage_depth(uint pass, uvec4 operands) {
    Place place = depth_place(pass);
    stages[stage_at(place.row, place.staged)] = operands & uvec4(is_inside(pass) ? ~0u : 0u);
}

void load_queries() {
    uvec4 operands[ROW_TILES * DEPTH_PASSES];
    REPEAT(r, ROW_TILES) REPEAT(i, DEPTH_PASSES) {
        Row row = row_at(first_row + r * M + depth_place(i).row);
        operands[r * DEPTH_PASSES + i] = query_chunk(row, depth_index(i)).low;
    }
    REPEAT(r, ROW_TILES) {
        REPEAT(i, DEPTH_PASSES) stage_depth(i, operands[r * DEPTH_PASSES + i]);
        stage_barrier();
        REPEAT(d, DEPTH_TILES) {
            coopMatLoad(queries[r * DEPTH_TILES + d], stages, stage_at(0, d * K / 8), STAGE_STRIDE, ROW_MAJOR);
        }
        stage_barrier();
    }
}

void find_slots(int tile) {
    REPEAT(c, KEY_TILES) slots[c] = slot_of(tile + int(c * K + lane() % K));
}

bool row_is_bound(uint c, uint row) { return !PART_OF_POOL || subgroupShuffle(uint(slots[c].bound), row) != 0; }

void fetch_keys() {
    REPEAT(c, KEY_TILES) REPEAT(i, DEPTH_PASSES) {
        uint row = depth_place(i).row, start = subgroupShuffle(key_start(slots[c]), row);
        fetched_keys[c * DEPTH_PASSES + i] = row_is_bound(c, row) ? key_chunk(start, depth_index(i)) : ZEROS;
    }
}

void fetch_values() {
    if (!VALUES_IN_KEYS) REPEAT(c, KEY_TILES) REPEAT(i, COLUMN_PASSES) {
        Place place = column_place(i);
        uint start = subgroupShuffle(value_start(slots[c]), place.row);
        fetched_values[c * COLUMN_PASSES + i] =
            row_is_bound(c, place.row) ? value_chunk(start, value_index(place.chunk)) : ZEROS;
    }
}

void load_values(uint c) {
    REPEAT(d, COLUMN_TILES) {
        coopMatLoad(values[c * COLUMN_TILES + d], stages, stage_at(0, d * N / 8), STAGE_STRIDE, ROW_MAJOR);
    }
}

void stage_keys(uint c) {
    REPEAT(i, DEPTH_PASSES) stage_depth(i, operands_in(fetched_keys[c * DEPTH_PASSES + i]));
}

void multiply_staged_keys(uint c) {
    stage_barrier();
    REPEAT(r, ROW_TILES) qk[c * ROW_TILES + r] = MatAcc(0);
    REPEAT(d, DEPTH_TILES) {
        MatB keys;
        coopMatLoad(keys, stages, stage_at(0, d * K / 8), STAGE_STRIDE, COLUMN_MAJOR);
        REPEAT(r, ROW_TILES) {
            qk[c * ROW_TILES + r] = coopMatMulAdd(queries[r * DEPTH_TILES + d], keys, qk[c * ROW_TILES + r]);
        }
    }
    if (VALUES_IN_KEYS) load_values(c);
    stage_barrier();
}

// Leaves the subgroup's partial scores in its stage. The next keys are fetched as soon as there are registers for them.
void multiply_keys() {
    REPEAT(c, KEY_TILES - 1) {
        stage_keys(c);
        multiply_staged_keys(c);
    }
    stage_keys(KEY_TILES - 1);
    fetch_keys();
    multiply_staged_keys(KEY_TILES - 1);
    REPEAT(c, KEY_TILES) REPEAT(r, ROW_TILES) {
        uint at = stage_at(0, r * M * SCORE_STRIDE + c * N / 4);
        coopMatStore(qk[c * ROW_TILES + r], stages, at, SCORE_STRIDE, ROW_MAJOR);
    }
}

void share_factor(float factor) {
    REPEAT(i, N / ROW_THREADS) softmax.factors[softmax_row() * FACTOR_STRIDE + softmax_column(i)] = factor;
}

void update_softmax(RowTerms terms, int tile) {
    float scores[THREAD_KEYS], new_max = row_max;
    REPEAT(i, THREAD_KEYS) {
        uint column = softmax_column(i), at = softmax_row() * SCORE_STRIDE + column / 4;
        float product = 0;
        REPEAT(s, SUBGROUPS) product += uintBitsToFloat(stages[s * STAGE_SIZE + at][column % 4]);
        scores[i] = score_of(product, terms, tile + int(column), true);
        new_max = max(new_max, scores[i]);
    }
    EACH_LANE_BIT_OF_SOFTMAX_ROW(i) new_max = max(new_max, subgroupShuffleXor(new_max, 1u << i));
    float rescale = prob_of(row_max, new_max);
    share_factor(rescale);
    row_max = new_max;
    row_sum *= rescale;
    REPEAT(i, THREAD_KEYS) {
        float prob = prob_of(scores[i], new_max);
        row_sum += prob;
        softmax.probs[softmax_row() * PROB_STRIDE + softmax_column(i)] = to_operand(prob);
    }
}

void multiply_values() {
    REPEAT(r, ROW_TILES) {
        MatAcc factors;
        coopMatLoad(factors, softmax.factors, r * M * FACTOR_STRIDE, FACTOR_STRIDE, ROW_MAJOR);
        REPEAT(d, COLUMN_TILES) REPEAT(e, ELEMENTS) acc[r * COLUMN_TILES + d][e] *= factors[e];
    }
    REPEAT(c, KEY_TILES) {
        if (!VALUES_IN_KEYS) {
            REPEAT(i, COLUMN_PASSES) {
                Place place = column_place(i);
                stages[stage_at(place.row, place.staged)] = operands_in(fetched_values[c * COLUMN_PASSES + i]);
            }
            stage_barrier();
            load_values(c);
            stage_barrier();
        }
        REPEAT(r, ROW_TILES) {
            MatA probs;
            coopMatLoad(probs, softmax.probs, r * M * PROB_STRIDE + c * K, PROB_STRIDE, ROW_MAJOR);
            REPEAT(d, COLUMN_TILES) {
                uint at = r * COLUMN_TILES + d;
                acc[at] = coopMatMulAdd(probs, values[c * COLUMN_TILES + d], acc[at]);
            }
        }
    }
}

void walk_tiles() {
    int tile = keys_begin;
    find_slots(tile);
    fetch_keys();
    load_queries();
    fetch_values();
    RowTerms terms = terms_of(row_at(first_row + softmax_row()));
    [[dont_unroll]] do {
        int next = next_shown(tile + int(TILE_KEYS));
        find_slots(next);
        RowTerms tile_terms = in_span(terms, tile);
        multiply_keys();
        barrier();
        update_softmax(tile_terms, tile);
        barrier();
        multiply_values();
        fetch_values();
        tile = next;
    } while (tile < keys_end);
}

// The accumulators go through the stage, so that rows are written in whole vectors under any fragment layout.
void store_rows() {
    EACH_LANE_BIT_OF_SOFTMAX_ROW(i) row_sum += subgroupShuffleXor(row_sum, 1u << i);
    Row row = row_at(first_row + softmax_row());
    bool writer = first_row + softmax_row() < end_row && softmax_column(0) == 0;
    barrier();
    share_factor(finish_row(row, result_start(row, split), row_max, row_sum, writer));
    barrier();
    const uint quads = N / 4;
    REPEAT(r, ROW_TILES) REPEAT(d, COLUMN_TILES) {
        coopMatStore(acc[r * COLUMN_TILES + d], stages, stage_at(0, 0), SCORE_STRIDE, ROW_MAJOR);
        stage_barrier();
        REPEAT(pass, M * quads / SUBGROUP) {
            uint staged_row = pass * (SUBGROUP / quads) + lane() / quads, index = r * M + staged_row;
            uint column = (gl_SubgroupID * COLUMN_TILES + d) * N + lane() % quads * 4;
            uint start = result_start(row_at(first_row + index), split);
            vec4 quad = uintBitsToFloat(stages[stage_at(0, staged_row * SCORE_STRIDE + lane() % quads)]);
            if (first_row + index < end_row && column < VALUE_DIM) {
                if (PARTIAL) result_quads[(start + column) / 4] = quad;
                else store_quad(start, column, quad, softmax.factors[index * FACTOR_STRIDE]);
            }
        }
        stage_barrier();
    }
}

void main() {
    if (!find_work()) return;
    REPEAT(i, ROW_TILES * COLUMN_TILES) acc[i] = MatAcc(0);
    if (keys_begin < keys_end) walk_tiles();
    store_rows();
}
