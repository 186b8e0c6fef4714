// Brings Q, K and V to shared memory as matrix operands. K and V are fetched into registers and staged in
// shared memory in separate steps, so that the loads are in flight while a product runs.

layout(constant_id = 35) const uint LOADERS_PER_ROW = 8;
layout(constant_id = 36) const uint STAGED_Q_TILES = 4;  // matrices along Q's depth that are staged at a time
layout(constant_id = 37) const uint STAGED_ACC_TILES = 4;   // accumulators per subgroup that are staged at a time
// V is transposed as it is staged, for matrix units that would read a row-major operand an element at a time.
// Each loader then takes an even number of adjacent keys, with none left over.
layout(constant_id = 40) const bool VALUES_BY_COLUMN = false;

// See matrix_bias.glsl.
// Nibble i of KEY_ORDER says which bit of a key's index comes from bit i of its place in the tile.
const uint BIAS_BY_ELEMENT = 0, BIAS_BY_WORD = 1, BIAS_BY_VECTOR = 2;
layout(constant_id = 41) const uint BIAS_LOADS = BIAS_BY_ELEMENT;
layout(constant_id = 42) const uint KEY_ORDER = 0x6543210;
uint key_at(uint place) { return BIAS_LOADS == BIAS_BY_ELEMENT ? place : flat_index_of(place, KEY_ORDER); }

// A GPU needs these loops unrolled, to keep Q in registers. For a large head, lavapipe would compile for minutes.
#ifdef ROLLED
#define DEPTH_LOOP(i, count) [[dont_unroll]] for (uint i = 0; i < (count); i++)
#else
#define DEPTH_LOOP REPEAT
#endif

const uint DEPTH_TILES = CEIL_DIV(HEAD_DIM, K);
const uint KEY_VECTORS = DEPTH_TILES * K / 8;  // 16 bytes each, padded with zeros to whole matrices
const uint VALUE_VECTORS = SLICE_COLUMNS / 8;

// One array holds K and V; before and after the loop it stages Q and the result. Odd strides avoid bank conflicts.
const uint KEY_STRIDE = KEY_VECTORS | 1;
const uint VALUE_STRIDE = VALUE_VECTORS | 1;
const uint STAGED_STRIDE = (STAGED_Q_TILES * K / 8) | 1;
const uint RESULT_STRIDE = STAGED_ACC_TILES * N / 4 + 2;
const uint VALUES_AT = TILE_KEYS * KEY_STRIDE;
const uint COLUMN_STRIDE = (TILE_KEYS / 8) | 1;
const uint COLUMNS_VECTORS = N * COLUMN_STRIDE + 1;  // of N columns; the 1 spreads the loaders over the banks
const uint LOOP_VECTORS =
    VALUES_AT + (VALUES_BY_COLUMN ? SLICE_COLUMNS / N * COLUMNS_VECTORS : TILE_KEYS * VALUE_STRIDE);
shared uvec4 tiles[MAX_OF(LOOP_VECTORS, MAX_OF(BLOCK_ROWS * STAGED_STRIDE, SUBGROUPS * M * RESULT_STRIDE))];

const uint ROWS_AT_ONCE = THREADS / LOADERS_PER_ROW;
const uint ROW_PASSES = CEIL_DIV(TILE_KEYS, ROWS_AT_ONCE);
const uint KEY_PASSES = CEIL_DIV(KEY_VECTORS, LOADERS_PER_ROW);
const uint VALUE_PASSES = CEIL_DIV(VALUE_VECTORS, LOADERS_PER_ROW);
Chunk fetched_keys[ROW_PASSES * KEY_PASSES], fetched_values[ROW_PASSES * VALUE_PASSES];

const uint PASS_ROWS = VALUES_BY_COLUMN ? 1 : ROWS_AT_ONCE;  // from one of a loader's rows to the next

uint loader_row(uint pass) {
    return pass * PASS_ROWS + gl_LocalInvocationID.x / LOADERS_PER_ROW * (VALUES_BY_COLUMN ? ROW_PASSES : 1);
}
uint loader_vector(uint pass) { return pass * LOADERS_PER_ROW + gl_LocalInvocationID.x % LOADERS_PER_ROW; }

// Written as the invocation's first index plus a constant, so that one register serves all passes.
uint loader_index(uint i, uint j, uint stride) {
    return (loader_row(0) * stride + loader_vector(0)) + (i * PASS_ROWS * stride + j * LOADERS_PER_ROW);
}

// The first test of each pair is constant, so only a last, ragged pass has a bounds check.
#define EACH_LOADER_ROW(i) REPEAT(i, ROW_PASSES) if ((i + 1) * ROWS_AT_ONCE <= TILE_KEYS || loader_row(i) < TILE_KEYS)
bool loads_below(uint pass, uint count) { return (pass + 1) * LOADERS_PER_ROW <= count || loader_vector(pass) < count; }

Slot first_slot(int tile, uint pass) { return Slot(item, key_origin + tile + key_at(pass * PASS_ROWS), true); }

// A `whole` tile has no key past the end, so most of its addresses are common to all invocations.
void fetch_keys(int tile, bool whole) {
    EACH_LOADER_ROW(i) {
        Slot slot = slot_of(tile + int(key_at(loader_row(i))));
        uint start = key_start(slot);
        if (whole && PAGE_SIZE == 0) {
            start = key_start(first_slot(tile, i)) + key_at(loader_row(0)) * (p.key_row / KV_UNIT);
        }
        DEPTH_LOOP(j, KEY_PASSES) {
            fetched_keys[i * KEY_PASSES + j] = loads_below(j, KEY_CHUNKS) ? key_chunk(start, loader_vector(j)) : ZEROS;
        }
    }
}

void fetch_values(int tile, bool whole) {
    EACH_LOADER_ROW(i) {
        Slot slot = slot_of(tile + int(key_at(loader_row(i))));
        uint start = value_start(slot);
        if (whole && PAGE_SIZE == 0) {
            start = value_start(first_slot(tile, i)) + key_at(loader_row(0)) * (p.value_row / KV_UNIT);
        }
        REPEAT(j, VALUE_PASSES) if (loads_below(j, VALUE_VECTORS)) {
            fetched_values[i * VALUE_PASSES + j] =
                slot.bound ? value_chunk(start, value_index(loader_vector(j))) : ZEROS;
        }
    }
}

void stage_keys() {
    EACH_LOADER_ROW(i) DEPTH_LOOP(j, KEY_PASSES) if (loads_below(j, KEY_VECTORS)) {
        tiles[loader_index(i, j, KEY_STRIDE)] = operands_in(fetched_keys[i * KEY_PASSES + j]);
    }
}

uint value_columns_at(uint column_tile) { return VALUES_AT + column_tile * COLUMNS_VECTORS; }

// Stores the same 8 columns of an even key and the next, a word for each column.
void stage_columns(uint key_index, uint column, uvec4 even, uvec4 odd) {
    uint at = value_columns_at(column / N) + column % N * COLUMN_STRIDE + key_index / 8;
    REPEAT(w, 4) {
        tiles[at + 2 * w * COLUMN_STRIDE][key_index % 8 / 2] = even[w] & 0xFFFFu | odd[w] << 16;
        tiles[at + (2 * w + 1) * COLUMN_STRIDE][key_index % 8 / 2] = even[w] >> 16 | odd[w] & 0xFFFF0000u;
    }
}

void stage_values() {
    uvec4 operands[VALUE_PASSES];
    EACH_LOADER_ROW(i) REPEAT(j, VALUE_PASSES) if (loads_below(j, VALUE_VECTORS)) {
        uvec4 row = operands_in(fetched_values[i * VALUE_PASSES + j]);
        if (!VALUES_BY_COLUMN) tiles[VALUES_AT + loader_index(i, j, VALUE_STRIDE)] = row;
        else if (i % 2 == 0) operands[j] = row;
        else stage_columns(loader_row(i - 1), loader_vector(j) * 8, operands[j], row);
    }
}

// Copies STAGED_Q_TILES of the depth of the block's queries, from tile `first` on.
void stage_queries(uint first) {
    const uint width = STAGED_Q_TILES * K / 8;
    DEPTH_LOOP(pass, CEIL_DIV(BLOCK_ROWS * width, THREADS)) {
        uint place = pass * THREADS + gl_LocalInvocationID.x;
        uint index = first * K / 8 + place % width;
        uvec4 operands = query_chunk(row_at(first_row + place / width), min(index, KEY_CHUNKS - 1)).low;
        if ((pass + 1) * THREADS <= BLOCK_ROWS * width || place < BLOCK_ROWS * width) {
            tiles[place / width * STAGED_STRIDE + place % width] = index < KEY_CHUNKS ? operands : uvec4(0);
        }
    }
}
