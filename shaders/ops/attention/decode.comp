// Fused attention for a few rows, at the speed of reading K and V, with no optional feature. A key group of
// THREADS_PER_KEY invocations takes a key's chunks in turn, so that reads are wide and contiguous, and every row uses
// each read. Q and the accumulators stay in registers; only partial dot products and P pass through shared memory.
// The accumulators are rescaled only when a score passes row_max by RESCALE_THRESHOLD. The grid is problem.glsl's.
#version 450
#define PROGRAM_FIRST_ID 29
layout(constant_id = 27) const uint DEALT_SPLITS = 0;  // see dealing.glsl
layout(constant_id = 28) const uint FEWEST_DEALT_TILES = 1;
#define CAN_DEAL
#include "problem.glsl"
#include "masking.glsl"
#include "chunks.glsl"

layout(constant_id = 26) const uint THREADS_PER_KEY = 16;  // a multiple of 4

const uint KEY_GROUPS = THREADS / THREADS_PER_KEY;
const uint THREAD_KEYS = TILE_KEYS / KEY_GROUPS;
const uint THREAD_KEY_CHUNKS = CEIL_DIV(KEY_CHUNKS, THREADS_PER_KEY);
const uint THREAD_VALUE_CHUNKS = SLICE_COLUMNS / 8 / THREADS_PER_KEY;
const uint SCORES = TILE_KEYS * BLOCK_ROWS;  // score s is key s / BLOCK_ROWS of row s % BLOCK_ROWS
const uint THREAD_SCORES = CEIL_DIV(SCORES, THREADS);
const float RESCALE_THRESHOLD = 8;

const uint PRODUCT_STRIDE = THREADS_PER_KEY + 4;
const uint PRODUCT_FLOATS = SCORES * PRODUCT_STRIDE;
const uint RESULT_FLOATS = KEY_GROUPS * SLICE_COLUMNS;
// Each invocation's part of each dot product; at the end, each key group's part of one row's result.
shared float partial_sums[MAX_OF(PRODUCT_FLOATS, RESULT_FLOATS)];
shared float probs[SCORES];
shared float scores[SCORES];
shared float row_factors[BLOCK_ROWS * 2];  // each row's rescale; at the end, its normalizing factor
shared int rescale_tile;  // the last tile with a score past the threshold

vec4 queries[BLOCK_ROWS * THREAD_KEY_CHUNKS * 2], acc[BLOCK_ROWS * THREAD_VALUE_CHUNKS * 2];
Chunk keys[THREAD_KEYS * THREAD_KEY_CHUNKS], values[THREAD_KEYS * THREAD_VALUE_CHUNKS];
Slot slots[THREAD_KEYS];
float row_max, row_sum;  // of the one row whose softmax this invocation takes part in

uint key_thread() { return gl_LocalInvocationID.x % THREADS_PER_KEY; }
uint thread_chunk(uint c) { return c * THREADS_PER_KEY + key_thread(); }
uint thread_key(uint u) { return u * KEY_GROUPS + gl_LocalInvocationID.x / THREADS_PER_KEY; }
uint thread_index(uint i) { return i * THREADS + gl_LocalInvocationID.x; }
bool has_key_chunk(uint c) { return (c + 1) * THREADS_PER_KEY <= KEY_CHUNKS || thread_chunk(c) < KEY_CHUNKS; }
#define EACH_THREAD_SCORE(i) REPEAT(i, THREAD_SCORES) if (SCORES % THREADS == 0 || thread_index(i) < SCORES)

void find_slots(int tile) { REPEAT(u, THREAD_KEYS) slots[u] = slot_of(tile + int(thread_key(u))); }

void fetch_keys() {
    REPEAT(u, THREAD_KEYS) REPEAT(c, THREAD_KEY_CHUNKS) {
        keys[u * THREAD_KEY_CHUNKS + c] = has_key_chunk(c) ? key_chunk(key_start(slots[u]), thread_chunk(c)) : ZEROS;
    }
}

void fetch_values() {
    REPEAT(u, THREAD_KEYS) REPEAT(c, THREAD_VALUE_CHUNKS) {
        uint index = value_index(thread_chunk(c));
        values[u * THREAD_VALUE_CHUNKS + c] = slots[u].bound ? value_chunk(value_start(slots[u]), index) : ZEROS;
    }
}

void load_queries() {
    REPEAT(r, BLOCK_ROWS) REPEAT(c, THREAD_KEY_CHUNKS) {
        Chunk chunk = has_key_chunk(c) ? query_chunk(row_at(first_row + r), thread_chunk(c)) : ZEROS;
        REPEAT(upper, 2) queries[(r * THREAD_KEY_CHUNKS + c) * 2 + upper] = quad_in(QUERY_FORMAT, chunk, upper);
    }
}

void multiply_keys() {
    REPEAT(u, THREAD_KEYS) {
        float qk[BLOCK_ROWS];
        REPEAT(c, THREAD_KEY_CHUNKS) {
            Chunk chunk = keys[u * THREAD_KEY_CHUNKS + c];
            vec4 low = unscaled_quad(KV_FORMAT, chunk, 0), high = unscaled_quad(KV_FORMAT, chunk, 1);
            REPEAT(r, BLOCK_ROWS) {
                uint at = (r * THREAD_KEY_CHUNKS + c) * 2;
                float product = dot(queries[at], low);
                REPEAT(d, 4) product = fma(queries[at + 1][d], high[d], product);
                product *= scale_in(KV_FORMAT, chunk);
                qk[r] = c == 0 ? product : qk[r] + product;
            }
        }
        REPEAT(r, BLOCK_ROWS) partial_sums[(thread_key(u) * BLOCK_ROWS + r) * PRODUCT_STRIDE + key_thread()] = qk[r];
    }
}

void update_row_max() {
    uint row = gl_LocalInvocationID.x % BLOCK_ROWS;
    float new_max = row_max;
    REPEAT(j, TILE_KEYS) new_max = max(new_max, scores[j * BLOCK_ROWS + row]);
    float rescale = prob_of(row_max, new_max);
    row_max = new_max;
    row_sum *= rescale;
    if (gl_LocalInvocationID.x < BLOCK_ROWS) row_factors[row] = rescale;
    EACH_THREAD_SCORE(i) probs[thread_index(i)] = prob_of(scores[thread_index(i)], row_max);
    barrier();
    REPEAT(r, BLOCK_ROWS) REPEAT(i, THREAD_VALUE_CHUNKS * 2) acc[r * THREAD_VALUE_CHUNKS * 2 + i] *= row_factors[r];
}

void softmax(RowTerms terms, int tile) {
    barrier();
    EACH_THREAD_SCORE(i) {
        vec4 product = vec4(0);
        REPEAT(quad, THREADS_PER_KEY / 4) {
            uint at = thread_index(i) * PRODUCT_STRIDE + quad * 4;
            vec4 four = vec4(partial_sums[at], partial_sums[at + 1], partial_sums[at + 2], partial_sums[at + 3]);
            product = quad == 0 ? four : product + four;
        }
        product.xy += product.zw;
        int key_index = tile + int(thread_index(i) / BLOCK_ROWS);
        float score = score_of(product.x + product.y, in_span(terms, key_index), key_index, true);
        scores[thread_index(i)] = score;
        probs[thread_index(i)] = prob_of(score, row_max);
        if (score - row_max > RESCALE_THRESHOLD) atomicMax(rescale_tile, tile);
    }
    barrier();
    if (rescale_tile == tile) update_row_max();
    EACH_THREAD_SCORE(i) row_sum += probs[thread_index(i)];
}

void multiply_values() {
    REPEAT(u, THREAD_KEYS) REPEAT(c, THREAD_VALUE_CHUNKS) {
        Chunk chunk = values[u * THREAD_VALUE_CHUNKS + c];
        vec4 low = unscaled_quad(KV_FORMAT, chunk, 0), high = unscaled_quad(KV_FORMAT, chunk, 1);
        REPEAT(r, BLOCK_ROWS) {
            vec4 prob = vec4(probs[thread_key(u) * BLOCK_ROWS + r] * scale_in(KV_FORMAT, chunk));
            uint at = (r * THREAD_VALUE_CHUNKS + c) * 2;
            acc[at] = fma(prob, low, acc[at]);
            acc[at + 1] = fma(prob, high, acc[at + 1]);
        }
    }
}

void store_rows() {
    const uint summers = SCORES < THREADS ? SCORES : THREADS;
    barrier();
    if (gl_LocalInvocationID.x < summers) scores[gl_LocalInvocationID.x] = row_sum;
    barrier();
    if (gl_LocalInvocationID.x < BLOCK_ROWS) {
        float total = 0;
        REPEAT(i, summers / BLOCK_ROWS) total += scores[i * BLOCK_ROWS + gl_LocalInvocationID.x];
        Row row = row_at(first_row + gl_LocalInvocationID.x);
        bool writer = first_column == 0 && first_row + gl_LocalInvocationID.x < end_row;
        row_factors[gl_LocalInvocationID.x] = finish_row(row, result_start(row, split), row_max, total, writer);
    }
    if (PARTIAL && keys_begin >= keys_end) return;  // the merge skips a part whose sum is 0
    REPEAT(r, BLOCK_ROWS) {
        REPEAT(c, THREAD_VALUE_CHUNKS) REPEAT(e, 8) {
            partial_sums[gl_LocalInvocationID.x / THREADS_PER_KEY * SLICE_COLUMNS + thread_chunk(c) * 8 + e] =
                acc[(r * THREAD_VALUE_CHUNKS + c) * 2 + e / 4][e % 4];
        }
        barrier();
        REPEAT(i, CEIL_DIV(SLICE_COLUMNS / 2, THREADS)) if (thread_index(i) < SLICE_COLUMNS / 2) {
            uint column = thread_index(i) * 2;
            vec2 pair = vec2(0);
            REPEAT(key_group, KEY_GROUPS) {
                uint at = key_group * SLICE_COLUMNS + column;
                pair += vec2(partial_sums[at], partial_sums[at + 1]);
            }
            if (first_row + r < end_row) {
                uint start = result_start(row_at(first_row + r), split);
                store_pair(start, first_column + column, normalized(pair, row_factors[r]));
            }
        }
        barrier();
    }
}

void main() {
    if (!find_work()) return;
    if (gl_LocalInvocationID.x == 0) rescale_tile = -1;
    REPEAT(i, BLOCK_ROWS * THREAD_VALUE_CHUNKS * 2) acc[i] = vec4(0);
    row_max = LOWEST;
    row_sum = 0;
    if (keys_begin < keys_end) {
        find_slots(keys_begin);
        fetch_keys();
        fetch_values();
        load_queries();
        multiply_keys();
    }
    RowTerms terms = terms_of(row_at(first_row + gl_LocalInvocationID.x % BLOCK_ROWS));
    [[dont_unroll]] for (int tile = keys_begin, next; tile < keys_end; tile = next) {
        next = next_shown(tile + int(TILE_KEYS));
        find_slots(next);
        fetch_keys();
        softmax(terms, tile);
        multiply_values();
        fetch_values();
        multiply_keys();  // the next tile's: here it needs fewer registers than at the loop's start
    }
    store_rows();
}
