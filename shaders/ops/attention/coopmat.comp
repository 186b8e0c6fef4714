// Fused attention on the matrix units. Each subgroup takes ROW_TILES × M rows, and keeps their Q, scores and
// accumulators in registers. K and V pass through shared memory, each fetched while the other is multiplied.
// Tiles of keys are taken last to first: the ragged and diagonal ones, which need the softmax's general path, come
// first and set row_max. The rest can then take the fast path (matrix_softmax.glsl). The grid is problem.glsl's.
#version 450
// Coherent loads cannot be moved past a barrier, so the driver issues each prefetch where it is written.
#define KV_ACCESS workgroupcoherent readonly
#define PROGRAM_FIRST_ID 43
#include "matrix_problem.glsl"
#include "matrix_tiles.glsl"

layout(constant_id = 39) const bool HAS_FAST_PATH = true;

const uint SUBGROUP_ROWS = BLOCK_ROWS / SUBGROUPS;
const uint ROW_TILES = SUBGROUP_ROWS / M;
const uint SCORE_TILES = TILE_KEYS / N;
const uint COLUMN_TILES = SLICE_COLUMNS / N;
const int STEP = int(TILE_KEYS);
const float FAST_PATH_MAX_SCORE = 4096;  // beyond it, rounding row_max × log2(e) would show in P
const float FAST_PATH_MAX_SCALE = 1e38;  // beyond it, scale × log2(e) would overflow
// Scores that overflow the fast path twice are widely spread. row_max is then kept this far above the highest.
const float HEADROOM = 3.5;

uint block_row(uint r) { return gl_SubgroupID * SUBGROUP_ROWS + r * M; }
bool fast_path_allowed() { return HAS_FAST_PATH && !masks_every_tile(); }

#include "matrix_softmax.glsl"
#include "matrix_bias.glsl"
#include "matrix_result.glsl"

MatA queries[ROW_TILES * DEPTH_TILES];

void load_queries() {
    DEPTH_LOOP(batch, CEIL_DIV(DEPTH_TILES, STAGED_Q_TILES)) {
        uint first = batch * STAGED_Q_TILES;
        stage_queries(first);
        barrier();
        REPEAT(r, ROW_TILES) DEPTH_LOOP(d, STAGED_Q_TILES) if (first + d < DEPTH_TILES) {
            uint at = block_row(r) * STAGED_STRIDE + d * K / 8;
            coopMatLoad(queries[r * DEPTH_TILES + first + d], tiles, at, STAGED_STRIDE, ROW_MAJOR);
        }
        barrier();
    }
}

void multiply_keys() {
    REPEAT(i, ROW_TILES * SCORE_TILES) qk[i] = MatAcc(0);
    DEPTH_LOOP(d, DEPTH_TILES) REPEAT(c, SCORE_TILES) {
        MatB keys;
        coopMatLoad(keys, tiles, c * N * KEY_STRIDE + d * K / 8, KEY_STRIDE, COLUMN_MAJOR);
        REPEAT(r, ROW_TILES) {
            uint at = r * SCORE_TILES + c;
            qk[at] = multiply_add(queries[r * DEPTH_TILES + d], keys, qk[at]);
        }
    }
}

void multiply_values() {
    REPEAT(c, PROB_TILES) REPEAT(d, COLUMN_TILES) {
        MatB values;
        if (VALUES_BY_COLUMN) coopMatLoad(values, tiles, value_columns_at(d) + c * K / 8, COLUMN_STRIDE, COLUMN_MAJOR);
        else coopMatLoad(values, tiles, VALUES_AT + c * K * VALUE_STRIDE + d * N / 8, VALUE_STRIDE, ROW_MAJOR);
        REPEAT(r, ROW_TILES) {
            uint at = r * COLUMN_TILES + d;
            acc[at] = multiply_add(probs[r * PROB_TILES + c], values, acc[at]);
        }
    }
}

// A padding mask leaves most tiles alone or hides them whole. Lanes test that ahead of time, a key each.
const bool HAS_PADDING_MASK = MASK_KIND == MASK_PER_KEY;

// The least and the greatest of the tile's mask terms that this lane reads.
vec2 mask_range(int tile) {
    vec2 range = vec2(0);
    if (HAS_PADDING_MASK) REPEAT(i, CEIL_DIV(TILE_KEYS, SUBGROUP)) {
        int key_index = tile + int((i * SUBGROUP + gl_SubgroupInvocationID) % TILE_KEYS);
        float term = mask_term(p.side0_offset + item * parameters.mask_strides.x, key_index);
        range = i == 0 ? vec2(term) : vec2(min(range.x, term), max(range.y, term));
    }
    return range;
}

// The last tile from `tile` back that the padding mask does not hide whole, or else the first.
int skip_padding(int tile) {
    if (HAS_PADDING_MASK) while (tile > keys_begin && subgroupAll(mask_range(tile).y < LOWEST)) tile -= STEP;
    return tile;
}

// Flags that any invocation can raise for the workgroup. They hold the tile's first key, so they never need clearing.
shared int leave_fast_path_after, overflowed_tile;
#define FLAG_TILE(flag, tile) atomicStore(flag, tile, gl_ScopeWorkgroup, 0, 0)

// Both kinds of step take a tile whose K is staged and whose V is fetched, and leave the next tile so.
// They return whether row_max and the padding mask let the next tile take the fast path.
bool general_step(int tile, float accumulated, float headroom) {
    int next = max(tile - STEP, keys_begin);
    vec2 next_mask = mask_range(next);
    multiply_keys();
    stage_values();
    fetch_bias(tile, true);
    fetch_keys(next, false);
    barrier();
    float least_rescale = softmax_general_path(tile, fast_path_allowed(), accumulated, headroom);
    multiply_values();
    stage_keys();
    fetch_values(next, false);
    float largest_max = abs(p.scale) < FAST_PATH_MAX_SCALE ? 0 : FAST_PATH_MAX_SCORE;
    REPEAT(row, ROW_TILES * LANE_ROWS) largest_max = max(largest_max, abs(row_max[row]));
    // Where scores have just risen by more than the fast path takes, as up a slope of ALiBi's, they may well again.
    bool is_settled = largest_max < FAST_PATH_MAX_SCORE && least_rescale > 1 / PROB_CAP;
    if (fast_path_allowed() && !(is_settled && next_mask == vec2(0))) FLAG_TILE(leave_fast_path_after, tile);
    barrier();
    return fast_path_allowed() && leave_fast_path_after != tile;
}

// If P `overflowed` PROB_CAP, general_step must redo the tile to add the excess.
bool fast_step(int tile, out bool overflowed) {
    int next = max(tile - STEP, keys_begin);
    vec2 next_mask = mask_range(next);
    multiply_keys();
    stage_values();
    fetch_bias(tile, false);
    fetch_keys(next, true);
    // With one row tile, a subgroup that is ahead does better to spend the wait on its softmax.
    if (ROW_TILES > 1) barrier();
    softmax_fast_path(tile);
    if (ROW_TILES == 1) barrier();
    float total = tile_sum[0];
    REPEAT(row, ROW_TILES * LANE_ROWS) if (row > 0) total += tile_sum[row];
    multiply_values();
    stage_keys();
    fetch_values(next, true);
    // Also true for NaN, so that a NaN in one row cannot hide an overflow in another.
    if (!(total < PROB_CAP)) FLAG_TILE(overflowed_tile, tile);
    if (HAS_PADDING_MASK && next_mask != vec2(0)) FLAG_TILE(leave_fast_path_after, tile);
    barrier();
    overflowed = overflowed_tile == tile;
    REPEAT(row, ROW_TILES * LANE_ROWS) row_sum[row] += overflowed ? 0 : tile_sum[row];
    return !overflowed && !(HAS_PADDING_MASK && leave_fast_path_after == tile);
}

void walk_tiles() {
    int tile = skip_padding((keys_end - 1) / STEP * STEP);
    if (gl_LocalInvocationID.x == 0) leave_fast_path_after = overflowed_tile = -1;
    fetch_keys(tile, false);
    fetch_values(tile, false);
    load_queries();
    stage_keys();
    barrier();

    // In the tiles between these, every row sees every key.
    int last_fast = visible_keys(row_at(first_row)).y - STEP;
    int first_fast = max(keys_begin, visible_keys(row_at(first_row + BLOCK_ROWS - 1)).x);
    int first_open = HAS_MASK_TILES ? keys_end : first_fast;  // of the run of such tiles that no mask touches
    bool overflowed = false;
    uint overflows = 0;
    [[dont_unroll]] do {
        overflows += uint(overflowed);
        bool fast_path = general_step(tile, overflowed ? PROB_CAP : 0, overflows > 1 ? HEADROOM : 0);
        tile -= STEP;
        overflowed = false;
        if (HAS_MASK_TILES && tile < first_open) first_open = max(open_from(tile), first_fast);
        if (fast_path && tile <= last_fast && tile >= first_open) {
            [[dont_unroll]] do {
                fast_path = fast_step(tile, overflowed);
                tile -= STEP;
            } while (all(bvec2(fast_path, tile >= first_open)));
        }
        int staged = tile;
        tile = overflowed ? tile + STEP : skip_padding(previous_shown(tile));
        if (tile != staged) {
            fetch_keys(tile, false);
            stage_keys();
            fetch_values(tile, false);
            barrier();
        }
    } while (tile >= keys_begin);
}

void main() {
    if (!find_work()) return;
    locate_lane();
    begin_softmax();
    if (keys_begin < keys_end) walk_tiles();
    REPEAT(r, ROW_TILES) store_rows(r);
}
