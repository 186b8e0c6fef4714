// What mask_tiles.comp or classify_mask.comp found out about this workgroup's block. A tile is named by its first key.
#include "tile_classes.glsl"

const bool HAS_MASK_TILES = PLACE_OF(TABLE_MASK_TILES) != ABSENT;
bool has_mask_bits() { return HAS_MASK_TILES && MASK_KIND != MASK_CLASSIFIED; }

uint mask_plane() { return item * parameters.tiles_batch + kv_head * parameters.tiles_head; }

// The class word that has the block's tile number `index`.
uint class_word(uint index) {
    return table_word(TABLE_MASK_TILES, mask_plane() + block_number * parameters.class_words + index / WORD_TILES);
}

bool is_open(int tile) {
    uint index = uint(tile) / TILE_KEYS;
    return !HAS_MASK_TILES || (class_word(index) & SOME_MASKED << index % WORD_TILES) == 0;
}

// The first tile from `tile` on that is not hidden, or else one at or past keys_end.
int next_shown(int tile) {
    if (HAS_MASK_TILES) {
        for (uint shown = 0; shown == 0 && tile < keys_end;) {
            uint index = uint(tile) / TILE_KEYS, place = index % WORD_TILES;
            shown = (class_word(index) & SOME_MASKED - 1) >> place;
            tile += int(TILE_KEYS) * (shown == 0 ? int(WORD_TILES - place) : findLSB(shown));
        }
    }
    return tile;
}

// The last tile from `tile` back that is of a class, SOME_SHOWN or SOME_MASKED, or else one before keys_begin.
int previous_of_class(uint class_bit, int tile) {
    for (uint found = 0; found == 0 && tile >= keys_begin;) {
        uint index = uint(tile) / TILE_KEYS, place = index % WORD_TILES;
        found = class_word(index) / class_bit & (2u << place) - 1;
        tile -= int(TILE_KEYS) * (int(place) - findMSB(found));  // findMSB(0) is −1
    }
    return tile;
}

int previous_shown(int tile) { return HAS_MASK_TILES ? previous_of_class(SOME_SHOWN, tile) : tile; }

// Where the run of open tiles that ends with `tile` begins: behind it, if it is not open.
int open_from(int tile) { return previous_of_class(SOME_MASKED, tile) + int(TILE_KEYS); }

shared int first_shown_key, last_shown_key;

// Drops the hidden tiles at both ends of the workgroup's keys. The invocations read a class word each.
void trim_hidden_ends() {
    if (gl_LocalInvocationID.x == 0) {
        first_shown_key = keys_end;
        last_shown_key = -1;
    }
    barrier();
    uint begin = uint(keys_begin) / TILE_KEYS, end = CEIL_DIV(uint(max(keys_end, 0)), TILE_KEYS);
    uint first = (begin / WORD_TILES + gl_LocalInvocationID.x) * WORD_TILES;
    for (; first < end; first += THREADS * WORD_TILES) {
        uint shown = class_word(first) & (1u << min(end - first, WORD_TILES)) - (1u << max(begin, first) - first);
        if (begin < end && shown != 0) {
            atomicMin(first_shown_key, int((first + findLSB(shown)) * TILE_KEYS));
            atomicMax(last_shown_key, int((first + findMSB(shown) + 1) * TILE_KEYS - 1));
        }
    }
    barrier();
    keys_begin = max(keys_begin, first_shown_key);
    keys_end = min(keys_end, last_shown_key + 1);
}

// A row's bits for the span that holds a key. Those of keys past the end may be anything.
uvec2 mask_bits(Row row, int key_index) {
    uint mask_row = row.query * parameters.mask_heads + min(row.head % GROUP, parameters.mask_heads - 1);
    uint at = mask_plane() + parameters.bits_start + span_of(uint(key_index)) * parameters.span_words + mask_row * 2;
    return uvec2(table_word(TABLE_MASK_TILES, at), table_word(TABLE_MASK_TILES, at + 1));
}

bool is_shown(uvec2 bits, int key_index) {
    uint place = uint(key_index) % TILE_KEYS % 64;
    return ((place < 32 ? bits.x : bits.y) >> place % 32 & 1) != 0;
}
