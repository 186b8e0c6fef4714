// Fused attention on the matrix units. Each subgroup takes ROW_TILES × M rows, and keeps their scores and weighted
// values in registers; K and V pass through shared memory, each fetched while the other is multiplied.
// Tiles are taken last to first, so that the ragged and diagonal ones come first and set the rows' tops.
#version 450
// A load that is not known to be constant stays on its side of a barrier, and so is issued as early as it is written.
#define KV_ACCESS workgroupcoherent readonly
#include "matrix_problem.glsl"
#include "matrix_tiles.glsl"

layout(constant_id = 40) const bool QUICK = true;

const uint SUBGROUP_ROWS = BLOCK_ROWS / SUBGROUPS;
const uint ROW_TILES = SUBGROUP_ROWS / M;
const uint SCORE_TILES = TILE_KEYS / N;
const uint COLUMN_TILES = SLICE_COLUMNS / N;
const int STEP = int(TILE_KEYS);
const float LARGEST_QUICK_TOP = 4096;  // beyond it, rounding top × log2(e) would show in the weights

uint block_row(uint r) { return gl_SubgroupID * SUBGROUP_ROWS + r * M; }
bool may_go_quickly() { return QUICK && !scores_are_adjusted(); }

#include "matrix_softmax.glsl"
#include "matrix_result.glsl"

MatA queries[ROW_TILES * DEPTH_TILES];

void load_queries() {
    ALONG_DEPTH(batch, CEIL_DIV(DEPTH_TILES, STAGED_TILES)) {
        uint first = batch * STAGED_TILES;
        stage_queries(first);
        barrier();
        REPEAT(r, ROW_TILES) ALONG_DEPTH(d, STAGED_TILES) if (first + d < DEPTH_TILES) {
            uint at = block_row(r) * STAGED_STRIDE + d * K / 8;
            coopMatLoad(queries[r * DEPTH_TILES + first + d], tiles, at, STAGED_STRIDE, ROW_MAJOR);
        }
        barrier();
    }
}

void multiply_keys() {
    REPEAT(i, ROW_TILES * SCORE_TILES) products[i] = MatSum(0);
    ALONG_DEPTH(d, DEPTH_TILES) REPEAT(c, SCORE_TILES) {
        MatB keys;
        coopMatLoad(keys, tiles, c * N * KEY_STRIDE + d * K / 8, KEY_STRIDE, COLUMN_MAJOR);
        REPEAT(r, ROW_TILES) {
            uint at = r * SCORE_TILES + c;
            products[at] = coopMatMulAdd(queries[r * DEPTH_TILES + d], keys, products[at]);
        }
    }
}

void multiply_values() {
    REPEAT(c, WEIGHT_TILES) REPEAT(d, COLUMN_TILES) {
        MatB values;
        coopMatLoad(values, tiles, VALUES_AT + c * K * VALUE_STRIDE + d * N / 8, VALUE_STRIDE, ROW_MAJOR);
        REPEAT(r, ROW_TILES) {
            uint at = r * COLUMN_TILES + d;
            weighted[at] = coopMatMulAdd(weights[r * WEIGHT_TILES + c], values, weighted[at]);
        }
    }
}

// A padding mask is skimmed, a key to a lane: most tiles it leaves alone or hides whole.
const bool SKIMS_MASK = HAS_MASK && MASK_IS_PER_KEY;

// The least and the greatest of this lane's share of the tile's mask.
vec2 skim_mask(int tile) {
    vec2 range = vec2(0);
    if (SKIMS_MASK) REPEAT(i, CEIL_DIV(TILE_KEYS, SUBGROUP)) {
        int key_index = tile + int((i * SUBGROUP + gl_SubgroupInvocationID) % TILE_KEYS);
        float term = mask_term(p.mask_offset + item * extras.mask_strides.x, key_index);
        range = i == 0 ? vec2(term) : vec2(min(range.x, term), max(range.y, term));
    }
    return range;
}

// The last tile from `tile` back that the padding mask does not hide whole, or else the first.
int skip_hidden(int tile) {
    if (SKIMS_MASK) while (tile > keys_begin && subgroupAll(skim_mask(tile).y < LOWEST)) tile -= STEP;
    return tile;
}

// Both kinds of step take a tile whose K is published and whose V is fetched, and leave the next one so. An invocation
// that objects to going on quickly names the tile in one of these, so they never need clearing.
shared int unsettled_tile, capped_tile;
#define OBJECT(reason, tile) atomicStore(reason, tile, gl_ScopeWorkgroup, 0, 0)

// Returns whether the next tile may go quickly, as far as the tops and the mask are concerned.
bool attend_carefully(int tile, float counted) {
    int next = max(tile - STEP, keys_begin);
    vec2 next_mask = skim_mask(next);
    multiply_keys();
    publish_values();
    fetch_keys(next, false);
    barrier();
    weigh_carefully(tile, may_go_quickly(), counted);
    multiply_values();
    publish_keys();
    fetch_values(next, false);
    float largest_top = 0;
    REPEAT(row, ROW_TILES * LANE_ROWS) largest_top = max(largest_top, abs(top[row]));
    if (may_go_quickly() && !(largest_top < LARGEST_QUICK_TOP && next_mask == vec2(0))) OBJECT(unsettled_tile, tile);
    barrier();
    return may_go_quickly() && unsettled_tile != tile;
}

// Returns the same. If a weight was `capped`, the tile must be taken again, carefully, to add the rest.
bool attend_quickly(int tile, out bool capped) {
    int next = max(tile - STEP, keys_begin);
    vec2 next_mask = skim_mask(next);
    multiply_keys();
    publish_values();
    fetch_keys(next, true);
    barrier();
    weigh_quickly();
    float total = tile_sum[0];
    REPEAT(row, ROW_TILES * LANE_ROWS) if (row > 0) total += tile_sum[row];
    multiply_values();
    publish_keys();
    fetch_values(next, true);
    if (!(total < WEIGHT_CAP)) OBJECT(capped_tile, tile);  // also for NaN, or one row's would hide another's excess
    if (SKIMS_MASK && next_mask != vec2(0)) OBJECT(unsettled_tile, tile);
    barrier();
    capped = capped_tile == tile;
    REPEAT(row, ROW_TILES * LANE_ROWS) sum[row] += capped ? 0 : tile_sum[row];
    return !capped && !(SKIMS_MASK && unsettled_tile == tile);
}

void attend() {
    int tile = skip_hidden((keys_end - 1) / STEP * STEP);
    if (gl_LocalInvocationID.x == 0) unsettled_tile = capped_tile = -1;
    fetch_keys(tile, false);
    fetch_values(tile, false);
    load_queries();
    publish_keys();
    barrier();

    // Between these, every key is within every row's reach.
    int last_quick = keys_in_reach(row_at(first_row)).y - STEP;
    int first_quick = max(keys_begin, keys_in_reach(row_at(first_row + BLOCK_ROWS - 1)).x);
    bool capped = false;
    [[dont_unroll]] do {
        bool settled = attend_carefully(tile, capped ? WEIGHT_CAP : 0);
        tile -= STEP;
        capped = false;
        if (settled && tile <= last_quick && tile >= first_quick) {
            [[dont_unroll]] do {
                settled = attend_quickly(tile, capped);
                tile -= STEP;
            } while (all(bvec2(settled, tile >= first_quick)));
        }
        int published = tile;
        tile = capped ? tile + STEP : skip_hidden(tile);
        if (tile != published) {
            fetch_keys(tile, false);
            publish_keys();
            fetch_values(tile, false);
            barrier();
        }
    } while (tile >= keys_begin);
}

void main() {
    find_share();
    find_lane();
    begin_softmax();
    if (keys_begin < keys_end) attend();
    REPEAT(r, ROW_TILES) store_rows(r);
}
