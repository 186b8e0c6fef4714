// Fused attention in fp32 arithmetic, with no optional feature. Both products are tiled like a GEMM: a step of Q and
// K, or of V, is staged in shared memory while the next is fetched, and each invocation sums a tile in registers.
// Invocations form a grid, ACROSS to a row: each has 4 × ROW_QUADS rows, and every ACROSS-th key and column quad.
#version 450
#include "problem.glsl"
#include "masking.glsl"
#include "chunks.glsl"

layout(constant_id = 27) const uint ACROSS = 16;
layout(constant_id = 28) const uint STEP_DEPTH = 16;  // a multiple of 8
layout(constant_id = 29) const uint STEP_KEYS = 16;

const uint ROW_QUADS = BLOCK_ROWS * ACROSS / THREADS / 4;
const uint OWN_ROWS = ROW_QUADS * 4;
const uint OWN_KEYS = TILE_KEYS / ACROSS;
const uint OWN_QUADS = SLICE_COLUMNS / 4 / ACROSS;
const uint DEPTH_STEPS = CEIL_DIV(HEAD_DIM, STEP_DEPTH);
const uint KEY_STEPS = TILE_KEYS / STEP_KEYS;
const uint STEP_CHUNKS = STEP_DEPTH / 8;
const uint SLICE_CHUNKS = SLICE_COLUMNS / 8;

// The stage holds Q as [depth quad][row] and then K as [depth quad][key], or else V as [key][column quad].
// The spare vectors keep neighbouring loaders out of each other's banks.
const uint QUERY_PITCH = BLOCK_ROWS + 2;
const uint KEY_PITCH = TILE_KEYS + 2;
const uint STAGED_KEYS = STEP_DEPTH / 4 * QUERY_PITCH;
const uint STAGED_PRODUCT = STAGED_KEYS + STEP_DEPTH / 4 * KEY_PITCH;
const uint STAGED_VALUES = STEP_KEYS * SLICE_COLUMNS / 4;
shared vec4 stage[LARGER(STAGED_PRODUCT, STAGED_VALUES)];
// One step's weights, as [row quad][key]. Before the weights are known, it passes maxima along the rows.
const uint WEIGHT_PITCH = LARGER(STEP_KEYS, ACROSS) + 1;
shared vec4 weights[BLOCK_ROWS / 4 * WEIGHT_PITCH];

const uint QUERY_LOADS = CEIL_DIV(BLOCK_ROWS * STEP_CHUNKS, THREADS);
const uint KEY_LOADS = CEIL_DIV(TILE_KEYS * STEP_CHUNKS, THREADS);
const uint VALUE_LOADS = CEIL_DIV(STEP_KEYS * SLICE_CHUNKS, THREADS);
Chunk fetched_queries[QUERY_LOADS], fetched_keys[KEY_LOADS], fetched_values[VALUE_LOADS];

float scores[OWN_ROWS * OWN_KEYS];  // first products, then weights
vec4 weighted[OWN_ROWS * OWN_QUADS];
float top[OWN_ROWS], sum[OWN_ROWS];  // an invocation sums its own keys until the end

uint across() { return gl_LocalInvocationID.x % ACROSS; }
uint own_row(uint r) { return gl_LocalInvocationID.x / ACROSS * OWN_ROWS + r; }
uint weights_of(uint quad) { return (gl_LocalInvocationID.x / ACROSS * ROW_QUADS + quad) * WEIGHT_PITCH; }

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
        stage[quad * QUERY_PITCH + load_index(i) / STEP_CHUNKS] = quad_in(QUERY_FORMAT, fetched_queries[i], upper);
    }
    EACH_LOAD(i, KEY_LOADS, TILE_KEYS * STEP_CHUNKS) REPEAT(upper, 2) {
        uint quad = load_index(i) % STEP_CHUNKS * 2 + upper;
        stage[STAGED_KEYS + quad * KEY_PITCH + load_index(i) / STEP_CHUNKS] =
            quad_in(KV_FORMAT, fetched_keys[i], upper);
    }
    barrier();
}

void multiply_depth_step() {
    REPEAT(quad, STEP_DEPTH / 4) {
        vec4 keys[OWN_KEYS];
        REPEAT(c, OWN_KEYS) keys[c] = stage[STAGED_KEYS + quad * KEY_PITCH + c * ACROSS + across()];
        REPEAT(r, OWN_ROWS) {
            vec4 q = stage[quad * QUERY_PITCH + own_row(r)];
            REPEAT(d, 4) REPEAT(c, OWN_KEYS) scores[r * OWN_KEYS + c] = fma(q[d], keys[c][d], scores[r * OWN_KEYS + c]);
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
    REPEAT(c, OWN_KEYS) REPEAT(quad, ROW_QUADS) {
        uint key_index = c * ACROSS + across(), at = quad * 4 * OWN_KEYS + c;
        vec4 own = vec4(scores[at], scores[at + OWN_KEYS], scores[at + 2 * OWN_KEYS], scores[at + 3 * OWN_KEYS]);
        if (key_index / STEP_KEYS == step) weights[weights_of(quad) + key_index % STEP_KEYS] = own;
    }
    EACH_LOAD(i, VALUE_LOADS, STEP_KEYS * SLICE_CHUNKS) REPEAT(upper, 2) {
        uint row = load_index(i) / SLICE_CHUNKS * 2 + upper;
        stage[row * SLICE_CHUNKS + load_index(i) % SLICE_CHUNKS] = quad_in(KV_FORMAT, fetched_values[i], upper);
    }
    barrier();
}

void multiply_key_step() {
    REPEAT(j, STEP_KEYS) {
        vec4 values[OWN_QUADS];
        REPEAT(c, OWN_QUADS) values[c] = stage[j * SLICE_COLUMNS / 4 + c * ACROSS + across()];
        REPEAT(quad, ROW_QUADS) {
            vec4 weight = weights[weights_of(quad) + j];
            REPEAT(r, 4) REPEAT(c, OWN_QUADS) {
                uint at = (quad * 4 + r) * OWN_QUADS + c;
                weighted[at] = fma(vec4(weight[r]), values[c], weighted[at]);
            }
        }
    }
}

// Shows each invocation's `own` to the others of its rows, who then find it at weights_of(quad) + its place across.
void share_along_rows(float own[OWN_ROWS]) {
    REPEAT(quad, ROW_QUADS) {
        weights[weights_of(quad) + across()] =
            vec4(own[quad * 4], own[quad * 4 + 1], own[quad * 4 + 2], own[quad * 4 + 3]);
    }
    barrier();
}

void weigh(int tile) {
    if (!scores_are_adjusted() && !HAS_MASK && tile_is_inside(first_row, first_row + BLOCK_ROWS - 1, tile)) {
        REPEAT(i, OWN_ROWS * OWN_KEYS) scores[i] = scaled(scores[i]);
    } else {
        REPEAT(r, OWN_ROWS) {
            RowRules rules = rules_of(row_at(first_row + own_row(r)));
            REPEAT(c, OWN_KEYS) {
                scores[r * OWN_KEYS + c] = score_of(scores[r * OWN_KEYS + c], rules, tile + int(c * ACROSS + across()));
            }
        }
    }
    float new_top[OWN_ROWS];
    REPEAT(r, OWN_ROWS) {
        new_top[r] = top[r];
        REPEAT(c, OWN_KEYS) new_top[r] = max(new_top[r], scores[r * OWN_KEYS + c]);
    }
    share_along_rows(new_top);
    REPEAT(quad, ROW_QUADS) REPEAT(other, ACROSS) {
        vec4 tops = weights[weights_of(quad) + other];
        REPEAT(r, 4) new_top[quad * 4 + r] = max(new_top[quad * 4 + r], tops[r]);
    }
    REPEAT(r, OWN_ROWS) {
        float shrink = weight_of(top[r], new_top[r]);
        top[r] = new_top[r];
        sum[r] *= shrink;
        REPEAT(c, OWN_QUADS) weighted[r * OWN_QUADS + c] *= shrink;
        REPEAT(c, OWN_KEYS) {
            scores[r * OWN_KEYS + c] = weight_of(scores[r * OWN_KEYS + c], top[r]);
            sum[r] += scores[r * OWN_KEYS + c];
        }
    }
}

void store_rows() {
    barrier();
    share_along_rows(sum);
    REPEAT(quad, ROW_QUADS) {
        vec4 totals = vec4(0);
        REPEAT(other, ACROSS) totals += weights[weights_of(quad) + other];
        REPEAT(i, 4) if (first_row + own_row(quad * 4 + i) < p.rows) {
            uint r = quad * 4 + i;
            Row row = row_at(first_row + own_row(r));
            uint start = result_start(row, split);
            float factor = finish_row(row, start, top[r], totals[i], first_column == 0 && across() == 0);
            REPEAT(c, OWN_QUADS) {
                store_quad(start, column_of(c * ACROSS + across()), weighted[r * OWN_QUADS + c], factor);
            }
        }
    }
}

void main() {
    find_share();
    REPEAT(i, OWN_ROWS * OWN_QUADS) weighted[i] = vec4(0);
    REPEAT(r, OWN_ROWS) {
        top[r] = LOWEST;
        sum[r] = 0;
    }
    if (keys_begin < keys_end) fetch_depth_step(keys_begin, 0);
    [[dont_unroll]] for (int tile = keys_begin; tile < keys_end; tile += int(TILE_KEYS)) {
        REPEAT(i, OWN_ROWS * OWN_KEYS) scores[i] = 0;
        [[dont_unroll]] for (uint step = 0; step < DEPTH_STEPS; step++) {
            stage_depth_step();
            if (step + 1 < DEPTH_STEPS) fetch_depth_step(tile, step + 1);
            multiply_depth_step();
        }
        fetch_key_step(tile);
        weigh(tile);
        [[dont_unroll]] for (uint step = 0; step < KEY_STEPS; step++) {
            stage_key_step(step);
            if (step + 1 < KEY_STEPS) fetch_key_step(tile + int((step + 1) * STEP_KEYS));
            multiply_key_step();
        }
        fetch_depth_step(tile + int(TILE_KEYS), 0);
    }
    store_rows();
}
