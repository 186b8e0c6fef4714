// What the fused kernels are given, and which part of it a workgroup takes.
//
// The heads that share a KV head are folded into the queries: row r is query r / GROUP of head r % GROUP.
// A workgroup takes a block of rows, one split of the keys that those rows can see, and one slice of V's columns.
// Grid: (blocks × splits × slices, KV heads, items), or with a work list (its entries × slices, KV heads, 1), or
// where splits are dealt out (blocks × slices, KV heads, dealing.glsl's entries).
#include "common.glsl"

// A macro, so that it also works in the sizes of arrays.
#define MAX_OF(a, b) ((a) > (b) ? (a) : (b))

// Strides count elements. Large calls are cut up by the host, so the arrays may be parts of the caller's.
// Every device takes 32 words, and these are 29. What only an option needs goes in side_inputs.glsl instead.
layout(push_constant) uniform Problem {
    uint query_offset, query_batch, query_head, query_row;
    uint key_offset, key_batch, key_head, key_row;  // with pages, the batch stride leads from page to page
    uint value_offset, value_batch, value_head, value_row;
    uint result_offset, result_batch, result_head, result_row;
    uint lse_offset, side0_offset, side1_offset;
    uint rows;
    uint section_heads;  // see schedule()
    int first_key, keys, all_keys;  // this dispatch takes `keys` of the call's `all_keys`
    int position;  // of the first query; see POSITIONS
    int window_left, window_right;  // causality is a right bound of 0
    float scale, softcap;
} p;

#include "result.glsl"
#include "side_inputs.glsl"

#ifndef SPLITS_KEYS
#define SPLITS_KEYS PARTIAL
#endif

const uint POSITIONS_FIXED = 0;
const uint POSITIONS_FROM_LENGTHS = 1;  // add the item's key count
const uint POSITIONS_PER_ITEM = 2;      // add the item's q_offset

const uint NO_SOFTCAP = 0, ANY_SOFTCAP = 1;
const uint LOW_SOFTCAP = 2;  // see low_softcapped

const uint MASK_UNKNOWN = 0;
const uint MASK_PER_KEY = 1;     // the same for every head and query
const uint MASK_CLASSIFIED = 2;  // TABLE_MASK_TILES is of it, and not of a mask_mod

layout(constant_id = 9) const uint HEAD_DIM = 128;
layout(constant_id = 10) const uint GROUP = 1;
layout(constant_id = 11) const uint QUERY_FORMAT = FORMAT_FP16;
layout(constant_id = 12) const uint KV_FORMAT = FORMAT_FP16;
layout(constant_id = 13) const bool QUERY_IN_CHUNKS = true;  // rows start and end on multiples of 8 elements
layout(constant_id = 14) const bool KV_IN_CHUNKS = true;
layout(constant_id = 15) const uint POSITIONS = POSITIONS_FIXED;
layout(constant_id = 16) const bool HAS_LEFT_BOUND = false;
layout(constant_id = 17) const uint SOFTCAP = NO_SOFTCAP;
layout(constant_id = 18) const uint MASK_FORMAT = FORMAT_NONE;
layout(constant_id = 19) const uint MASK_KIND = MASK_UNKNOWN;
layout(constant_id = 20) const uint BIAS_FORMAT = FORMAT_NONE;
layout(constant_id = 21) const uint PAGE_SIZE = 0;  // 0 for no pages
layout(constant_id = 22) const bool PART_OF_POOL = false;  // the pool is too large to bind: other pages are hidden
layout(constant_id = 23) const uint BLOCK_ROWS = 64;
layout(constant_id = 24) const uint TILE_KEYS = 64;
layout(constant_id = 25) const uint SLICE_COLUMNS = 128;

layout(binding = 2) readonly buffer Query { uint query[]; };
layout(binding = 3) readonly buffer Key { uint key[]; };
layout(binding = 4) readonly buffer Value { uint value[]; };

const bool HAS_SOFTCAP = SOFTCAP != NO_SOFTCAP;
const bool HAS_LENGTHS = PLACE_OF(TABLE_KV_LENS) != ABSENT;
const uint SLICES = CEIL_DIV(VALUE_DIM, SLICE_COLUMNS);
const int MAX_POSITION = 1 << 29;

const bool IS_LISTED = PLACE_OF(TABLE_WORK_LIST) != ABSENT;
uint work_word(uint index) { return table_word(TABLE_WORK_LIST, index); }
#include "work_list.glsl"

// This workgroup's work. Keys and positions count from the sequence's key `first_key`, which is row `key_origin` of K.
uint item, kv_head, first_row, end_row, split, first_column;
uint sequence_address, block_number;
int first_key, key_origin, key_count, first_position, query_origin;
int keys_begin, keys_end;  // keys_begin is where a tile starts

Row row_at(uint row) {
    row = min(row, end_row - 1);  // spare rows repeat the last one, and are not stored
    return Row(item, kv_head * GROUP + row % GROUP, row / GROUP);
}

float sink_of(Row row) { return table_float(TABLE_SINKS, row.head); }
uint lse_index(Row row) { return row.item * parameters.lse_batch + row.head * parameters.lse_head + row.query; }

// A head's last blocks go first: with causality, they see the most keys.
uint block_of_entry(uint entry) { return CEIL_DIV(p.rows, BLOCK_ROWS) - 1 - entry; }

#ifdef CAN_DEAL
const bool IS_DEALT = DEALT_SPLITS != 0;
#include "dealing.glsl"
#else
const bool IS_DEALT = false;
uint deal() { return 1; }
#endif

uint result_start(Row row, uint split) {
    if (IS_DEALT) return row_start(Row(gl_WorkGroupID.z, row.head, row.query));
    if (!(PARTIAL && IS_LISTED)) return row_start(row) + (PARTIAL ? split * RECORD : 0);
    return row_start(Row(0, row.head, record_of(sequence_at(sequence_address), row.query, split)));
}

#ifdef SCORE_MOD
const bool HAS_SCORE_MOD = true;
#else
const bool HAS_SCORE_MOD = false;
#endif

// With a reference key taken out of K, all of a row's scores lack this. Softmax does not mind, so it is added to each
// score only ahead of a score_mod or a softcap, and otherwise once, to row_max.
const bool HAS_OFFSETS = PLACE_OF(TABLE_OFFSETS) != ABSENT;
bool offsets_each_score() { return HAS_OFFSETS && (HAS_SCORE_MOD || HAS_SOFTCAP); }
float score_offset(Row row) {
    uint first = (item * gl_NumWorkGroups.y + kv_head) * p.rows;
    return table_float(TABLE_OFFSETS, first + row.query * GROUP + row.head % GROUP);
}
float true_row_max(Row row, float row_max) {
    return HAS_OFFSETS && !offsets_each_score() ? row_max + score_offset(row) : row_max;
}

int position_of(Row row) { return first_position + int(row.query); }

// The first key that a query sees, and the one after its last.
ivec2 visible_keys(Row row) {
    int position = position_of(row);
    return ivec2(HAS_LEFT_BOUND ? max(position - p.window_left, 0) : 0, min(position + p.window_right + 1, key_count));
}

#include "shown_tiles.glsl"

// Blocks may differ in length, so the longest go first, or they would end up running alone. That order runs across
// a section of heads. Returns (workgroup in the head, item × KV heads + KV head).
uvec2 schedule() {
    uint per_head = gl_NumWorkGroups.x, heads = gl_NumWorkGroups.y * gl_NumWorkGroups.z;
    uint head = gl_WorkGroupID.z * gl_NumWorkGroups.y + gl_WorkGroupID.y;
    if (p.section_heads == 1) return uvec2(gl_WorkGroupID.x, head);
    uint first = head / p.section_heads * p.section_heads;
    uint size = min(p.section_heads, heads - first);
    uint place = (head - first) * per_head + gl_WorkGroupID.x;
    return uvec2(place / size, first + place % size);
}

// These two set the block's rows, its keys and its split, and return the number of splits.
uint find_block_of_item(uint entry) {
    uint blocks = CEIL_DIV(p.rows, BLOCK_ROWS);
    if (!IS_DEALT) split = SPLITS_KEYS ? entry / blocks : 0;
    block_number = block_of_entry(entry - (IS_DEALT ? 0 : split) * blocks);
    first_row = block_number * BLOCK_ROWS;
    end_row = p.rows;
    query_origin = HAS_SCORE_MOD ? int(parameters.first_query) : 0;

    int length = HAS_LENGTHS ? clamp(table_int(TABLE_KV_LENS, item), 0, p.all_keys) : 0;
    first_key = p.first_key;
    key_origin = 0;
    key_count = HAS_LENGTHS ? clamp(length - p.first_key, 0, p.keys) : p.keys;
    first_position = p.position - p.first_key;
    if (POSITIONS == POSITIONS_FROM_LENGTHS) first_position += length;
    if (POSITIONS == POSITIONS_PER_ITEM) {
        first_position += clamp(table_int(TABLE_Q_OFFSETS, item), -MAX_POSITION, MAX_POSITION);
    }
    return gl_NumWorkGroups.x / (blocks * SLICES);
}

uint find_listed_block(uvec2 entry) {
    sequence_address = entry.x;
    Sequence sequence = sequence_at(entry.x);
    uint block = PARTIAL ? entry.y / sequence.splits : entry.y;
    item = sequence.item;
    split = PARTIAL ? entry.y % sequence.splits : 0;
    block_number = sequence.first_block + block;
    first_row = sequence.first_query * GROUP + block * BLOCK_ROWS;
    end_row = sequence.end_query * GROUP;
    query_origin = sequence.query_origin;

    ivec3 keys = keys_in_dispatch(sequence, p.first_key, p.keys);
    first_key = keys.x;
    key_count = keys.y;
    key_origin = keys.z;
    first_position = sequence.position - first_key;
    return sequence.splits;
}

// Returns false for a spare workgroup, which must write nothing.
bool find_work() {
    uvec2 place = schedule();
    item = place.y / gl_NumWorkGroups.y;
    kv_head = place.y % gl_NumWorkGroups.y;
    first_column = place.x % SLICES * SLICE_COLUMNS;
    uvec2 entry = IS_LISTED ? work_entry(place.x / SLICES) : uvec2(0);
    uint dealt_splits = IS_DEALT ? deal() : 0;
    bool is_spare = IS_DEALT ? split >= dealt_splits : IS_LISTED && entry.x == 0;
    if (!is_spare) {
        uint splits = IS_LISTED ? find_listed_block(entry) : find_block_of_item(place.x / SLICES);
        if (IS_DEALT) splits = dealt_splits;
        const int tile = int(TILE_KEYS);
        keys_begin = visible_keys(row_at(first_row)).x / tile * tile;
        keys_end = visible_keys(row_at(first_row + BLOCK_ROWS - 1)).y;
        if (SPLITS_KEYS) {
            uint tiles = uint(CEIL_DIV(max(keys_end - keys_begin, 0), tile));
            uint each = tiles / splits, spare = tiles % splits;
            keys_begin += int(split * each + min(split, spare)) * tile;
            keys_end = min(keys_end, keys_begin + int(each + uint(split < spare)) * tile);
        }
        if (HAS_MASK_TILES) trim_hidden_ends();
    }
    return !is_spare;
}

// The page that holds a key, counted in the bound part of the pool.
int page_of(int key_index) {
    uint entry = item * parameters.pages_per_item + uint(first_key + key_index) / max(PAGE_SIZE, 1);
    return table_int(TABLE_PAGES, entry) - parameters.first_page;
}

bool is_bound(int key_index) { return !PART_OF_POOL || uint(page_of(key_index)) < uint(parameters.pages); }
