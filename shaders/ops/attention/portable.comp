// Fused attention in fp32 arithmetic, with no optional feature. Both products are tiled like a GEMM: a step of Q and
// K, or of V, is staged in shared memory while the next is fetched, and each invocation sums a tile in registers.
// An invocation has THREAD_ROWS rows, and takes their keys and their quads (four columns) in turn with the others of
// its THREADS_PER_ROW. The grid is problem.glsl's.
#version 450
#define PROGRAM_FIRST_ID 29
#include "problem.glsl"
#include "masking.glsl"
#include "chunks.glsl"

layout(constant_id = 26) const uint THREADS_PER_ROW = 16;
layout(constant_id = 27) const uint STEP_DEPTH = 16;  // a multiple of 8
layout(constant_id = 28) const uint STEP_KEYS = 16;

const uint ROW_QUADS = BLOCK_ROWS * THREADS_PER_ROW / THREADS / 4;
const uint THREAD_ROWS = ROW_QUADS * 4;
const uint THREAD_KEYS = TILE_KEYS / THREADS_PER_ROW;
const uint THREAD_QUADS = SLICE_COLUMNS / 4 / THREADS_PER_ROW;
const uint DEPTH_STEPS = CEIL_DIV(HEAD_DIM, STEP_DEPTH);
const uint KEY_STEPS = TILE_KEYS / STEP_KEYS;
const uint STEP_CHUNKS = STEP_DEPTH / 8;
const uint SLICE_CHUNKS = SLICE_COLUMNS / 8;

// The stage holds Q as [depth quad][row] and then K as [depth quad][key], or else V as [key][column quad].
// The spare vectors keep neighbouring loaders out of each other's banks.
const uint QUERY_STRIDE = BLOCK_ROWS + 2;
const uint KEY_STRIDE = TILE_KEYS + 2;
const uint STAGED_KEYS = STEP_DEPTH / 4 * QUERY_STRIDE;
const uint STAGED_PRODUCT = STAGED_KEYS + STEP_DEPTH / 4 * KEY_STRIDE;
const uint STAGED_VALUES = STEP_KEYS * SLICE_COLUMNS / 4;
shared vec4 stage[MAX_OF(STAGED_PRODUCT, STAGED_VALUES)];
// One step's P, as [row quad][key]. Before P is known, it passes maxima along the rows.
const uint PROB_STRIDE = MAX_OF(STEP_KEYS, THREADS_PER_ROW) + 1;
shared vec4 probs[BLOCK_ROWS / 4 * PROB_STRIDE];

const uint QUERY_LOADS = CEIL_DIV(BLOCK_ROWS * STEP_CHUNKS, THREADS);
const uint KEY_LOADS = CEIL_DIV(TILE_KEYS * STEP_CHUNKS, THREADS);
const uint VALUE_LOADS = CEIL_DIV(STEP_KEYS * SLICE_CHUNKS, THREADS);
Chunk fetched_queries[QUERY_LOADS], fetched_keys[KEY_LOADS], fetched_values[VALUE_LOADS];

float scores[THREAD_ROWS * THREAD_KEYS];  // first Q·Kᵀ, then P
vec4 acc[THREAD_ROWS * THREAD_QUADS];
float row_max[THREAD_ROWS], row_sum[THREAD_ROWS];  // an invocation sums its own keys until the end

uint row_thread() { return gl_LocalInvocationID.x % THREADS_PER_ROW; }
uint thread_row(uint r) { return gl_LocalInvocationID.x / THREADS_PER_ROW * THREAD_ROWS + r; }
uint probs_start(uint quad) { return (gl_LocalInvocationID.x / THREADS_PER_ROW * ROW_QUADS + quad) * PROB_STRIDE; }

uint load_index(uint i) { return i * THREADS + gl_LocalInvocationID.x; }
#define EACH_LOAD(i, loads, count) REPEAT(i, loads) if ((i + 1) * THREADS <= (count) || load_index(i) < (count))

void fetch_depth_step(int tile, uint step) {
    EACH_LOAD(i, QUERY_LOADS, BLOCK_ROWS * STEP_CHUNKS) {
        uint index = step * STEP_CHUNKS + load_index(i) % STEP_CHUNKS;
        Row row = row_at(first_row + load_index(i) / STEP_CHUNKS);
        fetched_queries[i] = KEY_CHUNKS % STEP_CHUNKS == 0 || index < KEY_CHUNKS ? query_chunk(row, index) : ZEROS;
    }
    EACH_LOAD(i, KEY_LOADS, TILE_KEYS * STEP_CHUNKS) {
        uint index = step * STEP_CHUNKS + load_index(i) % STEP_CHUNKS;
        uint start = key_start(slot_of(tile + int(load_index(i) / STEP_CHUNKS)));
        fetched_keys[i] = KEY_CHUNKS % STEP_CHUNKS == 0 || index < KEY_CHUNKS ? key_chunk(start, index) : ZEROS;
    }
}

void stage_depth_step() {
    barrier();
    EACH_LOAD(i, QUERY_LOADS, BLOCK_ROWS * STEP_CHUNKS) REPEAT(upper, 2) {
        uint quad = load_index(i) % STEP_CHUNKS * 2 + upper;
        stage[quad * QUERY_STRIDE + load_index(i) / STEP_CHUNKS] = quad_in(QUERY_FORMAT, fetched_queries[i], upper);
    }
    EACH_LOAD(i, KEY_LOADS, TILE_KEYS * STEP_CHUNKS) REPEAT(upper, 2) {
        uint quad = load_index(i) % STEP_CHUNKS * 2 + upper;
        stage[STAGED_KEYS + quad * KEY_STRIDE + load_index(i) / STEP_CHUNKS] =
            quad_in(KV_FORMAT, fetched_keys[i], upper);
    }
    barrier();
}

void multiply_depth_step() {
    REPEAT(quad, STEP_DEPTH / 4) {
        vec4 keys[THREAD_KEYS];
        REPEAT(c, THREAD_KEYS) keys[c] = stage[STAGED_KEYS + quad * KEY_STRIDE + c * THREADS_PER_ROW + row_thread()];
        REPEAT(r, THREAD_ROWS) {
            vec4 q = stage[quad * QUERY_STRIDE + thread_row(r)];
            REPEAT(d, 4) REPEAT(c, THREAD_KEYS) {
                scores[r * THREAD_KEYS + c] = fma(q[d], keys[c][d], scores[r * THREAD_KEYS + c]);
            }
        }
    }
}

void fetch_key_step(int first_key) {
    EACH_LOAD(i, VALUE_LOADS, STEP_KEYS * SLICE_CHUNKS) {
        uint index = value_index(load_index(i) % SLICE_CHUNKS);
        Slot slot = slot_of(first_key + int(load_index(i) / SLICE_CHUNKS));
        fetched_values[i] = slot.bound ? value_chunk(value_start(slot), index) : ZEROS;
    }
}

// A row has the lower quads of all chunks, then the upper ones.
uint column_of(uint quad) { return first_column + quad % SLICE_CHUNKS * 8 + quad / SLICE_CHUNKS * 4; }

void stage_key_step(uint step) {
    barrier();
    REPEAT(c, THREAD_KEYS) REPEAT(quad, ROW_QUADS) {
        uint key_index = c * THREADS_PER_ROW + row_thread(), at = quad * 4 * THREAD_KEYS + c;
        vec4 own = vec4(scores[at], scores[at + THREAD_KEYS], scores[at + 2 * THREAD_KEYS],
                        scores[at + 3 * THREAD_KEYS]);
        if (key_index / STEP_KEYS == step) probs[probs_start(quad) + key_index % STEP_KEYS] = own;
    }
    EACH_LOAD(i, VALUE_LOADS, STEP_KEYS * SLICE_CHUNKS) REPEAT(upper, 2) {
        uint row = load_index(i) / SLICE_CHUNKS * 2 + upper;
        stage[row * SLICE_CHUNKS + load_index(i) % SLICE_CHUNKS] = quad_in(KV_FORMAT, fetched_values[i], upper);
    }
    barrier();
}

void multiply_key_step() {
    REPEAT(j, STEP_KEYS) {
        vec4 values[THREAD_QUADS];
        REPEAT(c, THREAD_QUADS) values[c] = stage[j * SLICE_COLUMNS / 4 + c * THREADS_PER_ROW + row_thread()];
        REPEAT(quad, ROW_QUADS) {
            vec4 prob = probs[probs_start(quad) + j];
            REPEAT(r, 4) REPEAT(c, THREAD_QUADS) {
                uint at = (quad * 4 + r) * THREAD_QUADS + c;
                acc[at] = fma(vec4(prob[r]), values[c], acc[at]);
            }
        }
    }
}

// Passes one value per row to the other invocations of those rows, at probs_start(quad) + row_thread().
void share_along_rows(float own[THREAD_ROWS]) {
    REPEAT(quad, ROW_QUADS) {
        probs[probs_start(quad) + row_thread()] =
            vec4(own[quad * 4], own[quad * 4 + 1], own[quad * 4 + 2], own[quad * 4 + 3]);
    }
    barrier();
}

void softmax(int tile) {
    bool may_be_plain = !has_score_terms() && !PART_OF_POOL && (!HAS_MASK || MASK_KIND == MASK_CLASSIFIED);
    if (may_be_plain && tile_is_visible(first_row, first_row + BLOCK_ROWS - 1, tile) && is_open(tile)) {
        REPEAT(i, THREAD_ROWS * THREAD_KEYS) scores[i] = scaled(scores[i]);
    } else {
        REPEAT(r, THREAD_ROWS) {
            RowTerms terms = terms_of(row_at(first_row + thread_row(r)));
            REPEAT(c, THREAD_KEYS) {
                int key_index = tile + int(c * THREADS_PER_ROW + row_thread());
                if (c * THREADS_PER_ROW % 64 == 0) terms = in_span(terms, key_index);
                scores[r * THREAD_KEYS + c] = score_of(scores[r * THREAD_KEYS + c], terms, key_index, true);
            }
        }
    }
    float new_max[THREAD_ROWS];
    REPEAT(r, THREAD_ROWS) {
        new_max[r] = row_max[r];
        REPEAT(c, THREAD_KEYS) new_max[r] = max(new_max[r], scores[r * THREAD_KEYS + c]);
    }
    share_along_rows(new_max);
    REPEAT(quad, ROW_QUADS) REPEAT(other, THREADS_PER_ROW) {
        vec4 maxima = probs[probs_start(quad) + other];
        REPEAT(r, 4) new_max[quad * 4 + r] = max(new_max[quad * 4 + r], maxima[r]);
    }
    REPEAT(r, THREAD_ROWS) {
        float rescale = prob_of(row_max[r], new_max[r]);
        row_max[r] = new_max[r];
        row_sum[r] *= rescale;
        REPEAT(c, THREAD_QUADS) acc[r * THREAD_QUADS + c] *= rescale;
        REPEAT(c, THREAD_KEYS) {
            scores[r * THREAD_KEYS + c] = prob_of(scores[r * THREAD_KEYS + c], row_max[r]);
            row_sum[r] += scores[r * THREAD_KEYS + c];
        }
    }
}

void store_rows() {
    barrier();
    share_along_rows(row_sum);
    REPEAT(quad, ROW_QUADS) {
        vec4 totals = vec4(0);
        // Unrolled past 16, the loads are all held at once, and spill on Intel.
        const uint unrolled = THREADS_PER_ROW < 16 ? THREADS_PER_ROW : 16;
        REPEAT(other, unrolled) totals += probs[probs_start(quad) + other];
        [[dont_unroll]] for (uint at = unrolled; at < THREADS_PER_ROW; at++) totals += probs[probs_start(quad) + at];
        REPEAT(i, 4) if (first_row + thread_row(quad * 4 + i) < end_row) {
            uint r = quad * 4 + i;
            Row row = row_at(first_row + thread_row(r));
            uint start = result_start(row, split);
            float factor = finish_row(row, start, row_max[r], totals[i], first_column == 0 && row_thread() == 0);
            REPEAT(c, THREAD_QUADS) {
                store_quad(start, column_of(c * THREADS_PER_ROW + row_thread()), acc[r * THREAD_QUADS + c], factor);
            }
        }
    }
}

void main() {
    if (!find_work()) return;
    REPEAT(i, THREAD_ROWS * THREAD_QUADS) acc[i] = vec4(0);
    REPEAT(r, THREAD_ROWS) {
        row_max[r] = LOWEST;
        row_sum[r] = 0;
    }
    if (keys_begin < keys_end) fetch_depth_step(keys_begin, 0);
    [[dont_unroll]] for (int tile = keys_begin; tile < keys_end;) {
        REPEAT(i, THREAD_ROWS * THREAD_KEYS) scores[i] = 0;
        [[dont_unroll]] for (uint step = 0; step < DEPTH_STEPS; step++) {
            stage_depth_step();
            if (step + 1 < DEPTH_STEPS) fetch_depth_step(tile, step + 1);
            multiply_depth_step();
        }
        fetch_key_step(tile);
        softmax(tile);
        [[dont_unroll]] for (uint step = 0; step < KEY_STEPS; step++) {
            stage_key_step(step);
            if (step + 1 < KEY_STEPS) fetch_key_step(tile + int((step + 1) * STEP_KEYS));
            multiply_key_step();
        }
        tile = next_shown(tile + int(TILE_KEYS));
        fetch_depth_step(tile, 0);
    }
    store_rows();
}
