// Deals out the splits of a decode step by the items' lengths, so that a long item does not keep the device waiting.
// Every workgroup works this out for itself, which is far quicker than a dispatch that writes a work list.
//
// The grid's last axis counts entries: the first split of each item, and then DEALT_SPLITS more. Lay the tiles of all
// items end to end, and space those further entries evenly along them: each item may use the ones that fall on it.
// The including shader declares DEALT_SPLITS, and FEWEST_DEALT_TILES, under which a split does not pay for its partial
// result. The host sees to it that all the tiles times DEALT_SPLITS fit 32 bits.

const uint RUNS = 16;
shared uint run_tiles[RUNS];  // of each run of adjacent items

uint tiles_of_item(uint index) {
    uint keys = uint(clamp(table_int(TABLE_KV_LENS, index), 0, p.all_keys));
    return CEIL_DIV(min(keys, uint(p.window_left) + uint(p.window_right) + BLOCK_ROWS), TILE_KEYS);
}

// merge.comp finds an item's other splits by these two words of its first.
void store_deal(uint splits, uint second_entry) {
    uint first = block_of_entry(gl_WorkGroupID.x / SLICES) * BLOCK_ROWS;
    for (uint r = first + gl_LocalInvocationID.x; r < min(first + BLOCK_ROWS, p.rows); r += THREADS) {
        uint start = row_start(Row(item, kv_head * GROUP + r % GROUP, r / GROUP));
        result[start + RECORD_VALUES + 2] = splits;
        result[start + RECORD_VALUES + 3] = second_entry;
    }
}

// Sets `item` and `split`, and returns the item's number of splits. A spare workgroup gets a split past those.
uint deal() {
    uint items = gl_NumWorkGroups.z - DEALT_SPLITS, run_length = CEIL_DIV(items, RUNS);
    for (uint run = gl_LocalInvocationID.x; run < RUNS; run += THREADS) {
        uint tiles = 0;
        for (uint i = run * run_length; i < min((run + 1) * run_length, items); i++) tiles += tiles_of_item(i);
        run_tiles[run] = tiles;
    }
    barrier();
    uint total = 0;
    REPEAT(run, RUNS) total += run_tiles[run];
    total = max(total, 1);

    // The item is the last that starts at or before both of these.
    bool is_first = gl_WorkGroupID.z < items;
    uint last_item = min(gl_WorkGroupID.z, items - 1);
    uint last_tile = is_first ? total : ((gl_WorkGroupID.z - items + 1) * total - 1) / DEALT_SPLITS;
    uint before = 0, run_end = 0;
    item = 0;
    REPEAT(run, RUNS - 1) {
        run_end += run_tiles[run];
        bool is_passed = (run + 1) * run_length <= last_item && run_end <= last_tile;
        item = is_passed ? (run + 1) * run_length : item;
        before = is_passed ? run_end : before;
    }
    uint tiles = tiles_of_item(item);
    while (item < last_item && before + tiles <= last_tile) {
        before += tiles;
        tiles = tiles_of_item(++item);
    }

    uint splits = max(min(tiles * DEALT_SPLITS / total, tiles / FEWEST_DEALT_TILES), 1);
    uint second_entry = items + before * DEALT_SPLITS / total;
    split = is_first ? 0 : gl_WorkGroupID.z - second_entry + 1;
    if (is_first && first_column == 0) store_deal(splits, second_entry);
    return splits;
}
