// How the fused kernels are told of a mask ahead of time. The including shader declares TILE_KEYS.
//
// A plane starts with each block's class words. Such a word has two bits for each of WORD_TILES tiles: a tile without
// SOME_SHOWN is hidden and can be skipped, and one without SOME_MASKED is open and needs no masking. For a mask_mod,
// its own bits follow, as [span][mask row][2]. A span is up to 64 keys of one tile, and a key that is shown has a 1.

const uint WORD_TILES = 16;
const uint SOME_SHOWN = 1, SOME_MASKED = 1 << WORD_TILES;  // for a word's first tile

uint span_of(uint key_index) { return key_index / TILE_KEYS * CEIL_DIV(TILE_KEYS, 64) + key_index % TILE_KEYS / 64; }
