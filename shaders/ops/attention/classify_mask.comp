// Reads a mask that the heads share, and tells for each of attention's blocks which tiles it hides whole and which it
// leaves open (tile_classes.glsl). THREADS_PER_ROW invocations read a query's row, 16 bytes each at a time.
// Grid: (blocks, 1, items).
//
// Float masks often hide with a finite term, such as fp16's lowest. Its P is 0 only beside a key with a far higher
// term, so a tile of such FAINT terms counts as hidden only if every query of the block has a STRONG one.
#version 450
#include "common.glsl"
#include "elements.glsl"
#include "softmax.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint MASK_FORMAT = FORMAT_BOOL;
layout(constant_id = 2) const uint TILE_KEYS = 64;  // at least VECTOR_KEYS
layout(constant_id = 3) const uint BLOCK_ROWS = 64;

layout(push_constant) uniform Problem {
    uint mask_offset, mask_batch, mask_row;
    uint group, queries, keys;
    uint class_words, plane_words;
    uint hides_faint;  // nothing else hides a key, or adds to a score
} p;

layout(binding = 0) writeonly buffer Tiles { uint tiles[]; };
layout(binding = 1) readonly buffer Mask { uvec4 mask[]; };

#include "tile_classes.glsl"

const float FAINT = -60000, STRONG = -1000;
const uint MOST_CLASS_WORDS = 512;
const uint THREADS_PER_ROW = 16, VECTORS_IN_FLIGHT = 4;
#define VECTOR_KEYS (MASK_FORMAT == FORMAT_BOOL ? 16 : MASK_FORMAT == FORMAT_FP32 ? 4 : 8)

shared uint classes[MOST_CLASS_WORDS];
shared uint finite_tiles[MOST_CLASS_WORDS];  // SOME_SHOWN, if FAINT terms count
shared uint has_strong[BLOCK_ROWS + 1];
shared uint lacks_strong;

// A bit for each element of a vector that is above FAINT, not 0, above −∞, and above STRONG.
uvec4 element_bits(uvec4 vector) {
    if (MASK_FORMAT == FORMAT_BOOL) {
        // The high bit of each byte that is not 0.
        uvec4 high_bits = (((vector & 0x7F7F7F7Fu) + 0x7F7F7F7Fu) | vector) & 0x80808080u;
        uvec4 nibbles = high_bits * 0x00204081u >> 28;
        uint shown = nibbles.x | nibbles.y << 4 | nibbles.z << 8 | nibbles.w << 12;
        return uvec4(shown, ~shown, shown, shown);
    }
    uvec4 bits = uvec4(0);
    REPEAT(e, VECTOR_KEYS) {
        float term = element_in(MASK_FORMAT, vector[e * 4 / VECTOR_KEYS], e);
        // NaN must reach the result, so it is shown and masked.
        bits |= uvec4(!(term <= FAINT), !(term == 0), !(term < LOWEST), term > STRONG) << e;
    }
    return bits;
}

// What this invocation has found in the tiles of one class word.
uint word = 0, found = 0, found_finite = 0;

void flush() {
    if (found != 0) atomicOr(classes[word], found);
    if (MASK_FORMAT != FORMAT_BOOL && found_finite != 0) atomicOr(finite_tiles[word], found_finite);
    found = found_finite = 0;
}

void note(uint tile, uvec4 bits) {
    if (tile / WORD_TILES != word) flush();
    word = tile / WORD_TILES;
    found |= ((bits.x != 0 ? SOME_SHOWN : 0) | (bits.y != 0 ? SOME_MASKED : 0)) << tile % WORD_TILES;
    found_finite |= uint(bits.z != 0) << tile % WORD_TILES;
}

// A row may start anywhere in a vector, and so a vector may lie across two tiles. Returns whether it has a STRONG term.
bool read_vector(uvec4 vector, int first_key) {
    uint before = uint(max(-first_key, 0)), count = uint(min(int(p.keys) - first_key, VECTOR_KEYS));
    uvec4 bits = (element_bits(vector) & (1u << count) - 1) >> before;
    uint key = uint(first_key) + before, in_tile = min(TILE_KEYS - key % TILE_KEYS, VECTOR_KEYS);
    note(key / TILE_KEYS, bits & (1u << in_tile) - 1);
    if (in_tile < count - before) note(key / TILE_KEYS + 1, bits >> in_tile);
    return bits.w != 0;
}

bool read_row(uint query) {
    uint start = p.mask_offset + gl_WorkGroupID.z * p.mask_batch + query * p.mask_row;
    uint lead = start % VECTOR_KEYS, vectors = CEIL_DIV(lead + p.keys, VECTOR_KEYS);
    bool is_strong = false;
    uint first = gl_LocalInvocationID.x % THREADS_PER_ROW;
    for (; first < vectors; first += THREADS_PER_ROW * VECTORS_IN_FLIGHT) {
        uvec4 fetched[VECTORS_IN_FLIGHT];
        REPEAT(i, VECTORS_IN_FLIGHT) {
            fetched[i] = mask[start / VECTOR_KEYS + min(first + i * THREADS_PER_ROW, vectors - 1)];
        }
        REPEAT(i, VECTORS_IN_FLIGHT) if (first + i * THREADS_PER_ROW < vectors) {
            is_strong = read_vector(fetched[i], int((first + i * THREADS_PER_ROW) * VECTOR_KEYS - lead)) || is_strong;
        }
    }
    return is_strong;
}

void main() {
    uint thread = gl_LocalInvocationID.x, threads = gl_WorkGroupSize.x;
    uint first = gl_WorkGroupID.x * BLOCK_ROWS / p.group;
    uint queries = min(((gl_WorkGroupID.x + 1) * BLOCK_ROWS - 1) / p.group + 1, p.queries) - first;
    for (uint i = thread; i < p.class_words; i += threads) classes[i] = finite_tiles[i] = 0;
    for (uint i = thread; i < queries; i += threads) has_strong[i] = 0;
    if (thread == 0) lacks_strong = 1 - p.hides_faint;
    barrier();
    for (uint i = thread / THREADS_PER_ROW; i < queries; i += threads / THREADS_PER_ROW) {
        if (read_row(first + i)) atomicOr(has_strong[i], 1);
    }
    flush();
    barrier();
    for (uint i = thread; i < queries; i += threads) if (has_strong[i] == 0) atomicOr(lacks_strong, 1);
    barrier();
    uint start = gl_WorkGroupID.z * p.plane_words + gl_WorkGroupID.x * p.class_words;
    for (uint i = thread; i < p.class_words; i += threads) {
        tiles[start + i] = classes[i] | finite_tiles[i] * lacks_strong;
    }
}
