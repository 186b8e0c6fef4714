// Fused attention for a few rows, at the speed of reading K and V, with no optional feature. LANES invocations share
// a key, each with every LANES-th chunk of it, so that reads are wide and contiguous; every row uses each read.
// Q and the weighted values stay in registers, and only partial products and weights pass through shared memory.
#version 450
#include "problem.glsl"
#include "masking.glsl"
#include "chunks.glsl"

layout(constant_id = 27) const uint LANES = 16;  // a multiple of 4

const uint TEAMS = THREADS / LANES;
const uint TEAM_KEYS = TILE_KEYS / TEAMS;
const uint OWN_KEY_CHUNKS = CEIL_DIV(KEY_CHUNKS, LANES);
const uint OWN_VALUE_CHUNKS = SLICE_COLUMNS / 8 / LANES;
const uint SCORES = TILE_KEYS * BLOCK_ROWS;  // score s is key s / BLOCK_ROWS of row s % BLOCK_ROWS
const uint OWN_SCORES = CEIL_DIV(SCORES, THREADS);
const float LARGEST_GAP = 8;  // how far a score may pass its row's top before the tops are raised

const uint PRODUCT_PITCH = LANES + 4;
const uint PRODUCT_FLOATS = SCORES * PRODUCT_PITCH;
const uint RESULT_FLOATS = TEAMS * SLICE_COLUMNS;
// Each lane's part of each product; at the end, each team's part of one row's result.
shared float parts[LARGER(PRODUCT_FLOATS, RESULT_FLOATS)];
shared float weights[SCORES];
shared float scores[SCORES];
shared float row_values[BLOCK_ROWS * 2];  // the shrinking factors; at the end, the tops and sums
shared int outgrown_tile;

vec4 queries[BLOCK_ROWS * OWN_KEY_CHUNKS * 2], weighted[BLOCK_ROWS * OWN_VALUE_CHUNKS * 2];
Chunk keys[TEAM_KEYS * OWN_KEY_CHUNKS], values[TEAM_KEYS * OWN_VALUE_CHUNKS];
Slot slots[TEAM_KEYS];
float top, sum;  // of the one row whose scores this invocation weighs

uint lane() { return gl_LocalInvocationID.x % LANES; }
uint team_key(uint u) { return u * TEAMS + gl_LocalInvocationID.x / LANES; }
uint own_score(uint i) { return i * THREADS + gl_LocalInvocationID.x; }
bool has_key_chunk(uint c) { return (c + 1) * LANES <= KEY_CHUNKS || c * LANES + lane() < KEY_CHUNKS; }
#define EACH_OWN_SCORE(i) REPEAT(i, OWN_SCORES) if (SCORES % THREADS == 0 || own_score(i) < SCORES)

void find_slots(int tile) { REPEAT(u, TEAM_KEYS) slots[u] = slot_of(tile + int(team_key(u))); }

void fetch_keys() {
    REPEAT(u, TEAM_KEYS) REPEAT(c, OWN_KEY_CHUNKS) {
        keys[u * OWN_KEY_CHUNKS + c] = has_key_chunk(c) ? key_chunk(key_start(slots[u]), c * LANES + lane()) : ZEROS;
    }
}

void fetch_values() {
    REPEAT(u, TEAM_KEYS) REPEAT(c, OWN_VALUE_CHUNKS) {
        uint index = value_index(c * LANES + lane());
        values[u * OWN_VALUE_CHUNKS + c] = slots[u].bound ? value_chunk(value_start(slots[u]), index) : ZEROS;
    }
}

void load_queries() {
    REPEAT(r, BLOCK_ROWS) REPEAT(c, OWN_KEY_CHUNKS) {
        Chunk chunk = has_key_chunk(c) ? query_chunk(row_at(first_row + r), c * LANES + lane()) : ZEROS;
        REPEAT(upper, 2) queries[(r * OWN_KEY_CHUNKS + c) * 2 + upper] = quad_in(QUERY_FORMAT, chunk, upper);
    }
}

void multiply_keys() {
    REPEAT(u, TEAM_KEYS) {
        float products[BLOCK_ROWS];
        REPEAT(c, OWN_KEY_CHUNKS) {
            Chunk chunk = keys[u * OWN_KEY_CHUNKS + c];
            vec4 low = unscaled_quad(KV_FORMAT, chunk, 0), high = unscaled_quad(KV_FORMAT, chunk, 1);
            REPEAT(r, BLOCK_ROWS) {
                uint at = (r * OWN_KEY_CHUNKS + c) * 2;
                float product = dot(queries[at], low);
                REPEAT(d, 4) product = fma(queries[at + 1][d], high[d], product);
                product *= scale_in(KV_FORMAT, chunk);
                products[r] = c == 0 ? product : products[r] + product;
            }
        }
        REPEAT(r, BLOCK_ROWS) parts[(team_key(u) * BLOCK_ROWS + r) * PRODUCT_PITCH + lane()] = products[r];
    }
}

void raise_tops() {
    uint row = gl_LocalInvocationID.x % BLOCK_ROWS;
    float new_top = top;
    REPEAT(j, TILE_KEYS) new_top = max(new_top, scores[j * BLOCK_ROWS + row]);
    float shrink = weight_of(top, new_top);
    top = new_top;
    sum *= shrink;
    if (gl_LocalInvocationID.x < BLOCK_ROWS) row_values[row] = shrink;
    EACH_OWN_SCORE(i) weights[own_score(i)] = weight_of(scores[own_score(i)], top);
    barrier();
    REPEAT(r, BLOCK_ROWS) REPEAT(i, OWN_VALUE_CHUNKS * 2) weighted[r * OWN_VALUE_CHUNKS * 2 + i] *= row_values[r];
}

void weigh(RowRules rules, int tile) {
    barrier();
    EACH_OWN_SCORE(i) {
        vec4 product = vec4(0);
        REPEAT(quad, LANES / 4) {
            uint at = own_score(i) * PRODUCT_PITCH + quad * 4;
            vec4 four = vec4(parts[at], parts[at + 1], parts[at + 2], parts[at + 3]);
            product = quad == 0 ? four : product + four;
        }
        product.xy += product.zw;
        float score = score_of(product.x + product.y, rules, tile + int(own_score(i) / BLOCK_ROWS));
        scores[own_score(i)] = score;
        weights[own_score(i)] = weight_of(score, top);
        if (score - top > LARGEST_GAP) atomicMax(outgrown_tile, tile);
    }
    barrier();
    if (outgrown_tile == tile) raise_tops();
    EACH_OWN_SCORE(i) sum += weights[own_score(i)];
}

void multiply_values() {
    REPEAT(u, TEAM_KEYS) REPEAT(c, OWN_VALUE_CHUNKS) {
        Chunk chunk = values[u * OWN_VALUE_CHUNKS + c];
        vec4 low = unscaled_quad(KV_FORMAT, chunk, 0), high = unscaled_quad(KV_FORMAT, chunk, 1);
        REPEAT(r, BLOCK_ROWS) {
            vec4 weight = vec4(weights[team_key(u) * BLOCK_ROWS + r] * scale_in(KV_FORMAT, chunk));
            uint at = (r * OWN_VALUE_CHUNKS + c) * 2;
            weighted[at] = fma(weight, low, weighted[at]);
            weighted[at + 1] = fma(weight, high, weighted[at + 1]);
        }
    }
}

void store_rows() {
    const uint summers = SCORES < THREADS ? SCORES : THREADS;
    barrier();
    if (gl_LocalInvocationID.x < summers) scores[gl_LocalInvocationID.x] = sum;
    barrier();
    if (gl_LocalInvocationID.x < BLOCK_ROWS) {
        float total = 0;
        REPEAT(i, summers / BLOCK_ROWS) total += scores[i * BLOCK_ROWS + gl_LocalInvocationID.x];
        Row row = row_at(first_row + gl_LocalInvocationID.x);
        bool writer = first_column == 0 && first_row + gl_LocalInvocationID.x < p.rows;
        row_values[gl_LocalInvocationID.x] = finish_row(row, result_start(row, split), top, total, writer);
    }
    if (PARTIAL && keys_begin >= keys_end) return;  // the merge skips a part whose sum is 0
    REPEAT(r, BLOCK_ROWS) {
        REPEAT(c, OWN_VALUE_CHUNKS) REPEAT(e, 8) {
            parts[gl_LocalInvocationID.x / LANES * SLICE_COLUMNS + (c * LANES + lane()) * 8 + e] =
                weighted[(r * OWN_VALUE_CHUNKS + c) * 2 + e / 4][e % 4];
        }
        barrier();
        REPEAT(i, CEIL_DIV(SLICE_COLUMNS / 2, THREADS)) if (own_score(i) < SLICE_COLUMNS / 2) {
            uint column = own_score(i) * 2;
            vec2 pair = vec2(0);
            REPEAT(team, TEAMS) {
                pair += vec2(parts[team * SLICE_COLUMNS + column], parts[team * SLICE_COLUMNS + column + 1]);
            }
            if (first_row + r < p.rows) {
                uint start = result_start(row_at(first_row + r), split);
                store_pair(start, first_column + column, finished(pair, row_values[r]));
            }
        }
        barrier();
    }
}

void main() {
    find_share();
    if (gl_LocalInvocationID.x == 0) outgrown_tile = -1;
    REPEAT(i, BLOCK_ROWS * OWN_VALUE_CHUNKS * 2) weighted[i] = vec4(0);
    top = LOWEST;
    sum = 0;
    if (keys_begin < keys_end) {
        find_slots(keys_begin);
        fetch_keys();
        fetch_values();
        load_queries();
        multiply_keys();
    }
    RowRules rules = rules_of(row_at(first_row + gl_LocalInvocationID.x % BLOCK_ROWS));
    [[dont_unroll]] for (int tile = keys_begin; tile < keys_end; tile += int(TILE_KEYS)) {
        find_slots(tile + int(TILE_KEYS));
        fetch_keys();
        weigh(rules, tile);
        multiply_values();
        fetch_values();
        multiply_keys();  // the next tile's: here it needs fewer registers than at the top
    }
    store_rows();
}
