// Brings tiles of K and V to shared memory as matrix operands. Fetching and publishing are apart, so that the
// loads are in flight while a product runs.

layout(constant_id = 35) const uint LOADERS_PER_ROW = 8;

const uint DEPTH_TILES = CEIL_DIV(HEAD_DIM, K);
const uint KEY_VECTORS = DEPTH_TILES * K / 8;  // 16 bytes each, padded with zeros to whole matrices
const uint VALUE_VECTORS = SLICE_COLUMNS / 8;
// An odd stride avoids bank conflicts.
const uint KEY_STRIDE = KEY_VECTORS | 1;
const uint VALUE_STRIDE = VALUE_VECTORS | 1;
shared uvec4 key_tile[TILE_KEYS * KEY_STRIDE];
shared uvec4 value_tile[TILE_KEYS * VALUE_STRIDE];

const uint ROWS_AT_ONCE = THREADS / LOADERS_PER_ROW;
const uint ROW_PASSES = CEIL_DIV(TILE_KEYS, ROWS_AT_ONCE);
const uint KEY_PASSES = CEIL_DIV(KEY_VECTORS, LOADERS_PER_ROW);
const uint VALUE_PASSES = CEIL_DIV(VALUE_VECTORS, LOADERS_PER_ROW);
Chunk fetched_keys[ROW_PASSES * KEY_PASSES], fetched_values[ROW_PASSES * VALUE_PASSES];

uint loader_row(uint pass) { return pass * ROWS_AT_ONCE + gl_LocalInvocationID.x / LOADERS_PER_ROW; }
uint loader_vector(uint pass) { return pass * LOADERS_PER_ROW + gl_LocalInvocationID.x % LOADERS_PER_ROW; }

// The first tests are constant, and spare whole passes the second.
#define EACH_LOADER_ROW(i) REPEAT(i, ROW_PASSES) if ((i + 1) * ROWS_AT_ONCE <= TILE_KEYS || loader_row(i) < TILE_KEYS)
bool loads_below(uint pass, uint count) { return (pass + 1) * LOADERS_PER_ROW <= count || loader_vector(pass) < count; }

uvec4 operands_in(Chunk chunk) {
    if (KV_FORMAT == OPERAND_FORMAT) return chunk.low;
    vec4 low = quad_in(KV_FORMAT, chunk, 0), high = quad_in(KV_FORMAT, chunk, 1);
    return uvec4(pack_operands(low.xy), pack_operands(low.zw), pack_operands(high.xy), pack_operands(high.zw));
}

void fetch_keys(int tile) {
    EACH_LOADER_ROW(i) {
        Slot slot = slot_of(tile + int(loader_row(i)));
        REPEAT(j, KEY_PASSES) {
            fetched_keys[i * KEY_PASSES + j] = loads_below(j, KEY_CHUNKS) ? key_chunk(slot, loader_vector(j)) : ZEROS;
        }
    }
}

void fetch_values(int tile) {
    EACH_LOADER_ROW(i) {
        Slot slot = slot_of(tile + int(loader_row(i)));
        // Columns past the end repeat the last chunk, and are not stored.
        REPEAT(j, VALUE_PASSES) if (loads_below(j, VALUE_VECTORS)) {
            uint index = first_column / 8 + loader_vector(j);
            fetched_values[i * VALUE_PASSES + j] =
                value_chunk(slot, VALUE_CHUNKS % VALUE_VECTORS == 0 ? index : min(index, VALUE_CHUNKS - 1));
        }
    }
}

void publish_keys() {
    EACH_LOADER_ROW(i) REPEAT(j, KEY_PASSES) if (loads_below(j, KEY_VECTORS)) {
        key_tile[loader_row(i) * KEY_STRIDE + loader_vector(j)] = operands_in(fetched_keys[i * KEY_PASSES + j]);
    }
    barrier();
}

void publish_values() {
    EACH_LOADER_ROW(i) REPEAT(j, VALUE_PASSES) if (loads_below(j, VALUE_VECTORS)) {
        value_tile[loader_row(i) * VALUE_STRIDE + loader_vector(j)] = operands_in(fetched_values[i * VALUE_PASSES + j]);
    }
    barrier();
}
