// Evaluates a mask_mod ahead of attention, which then needs no pipeline of its own for it. It writes a bit for each
// query and key, and for each of attention's blocks which tiles are hidden whole and which are open
// (tile_classes.glsl). Heads and items that the function does not tell apart share a plane.
// A workgroup takes one block and the tiles of one class word at a time. Grid: (workgroups over those).
#version 450
#include "common.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint GROUP = 1;
layout(constant_id = 2) const uint BLOCK_ROWS = 64;
layout(constant_id = 3) const uint TILE_KEYS = 64;
layout(constant_id = 4) const bool PER_HEAD = false;
layout(constant_id = 5) const bool IS_LISTED = false;

layout(push_constant) uniform Problem {
    uint list_offset, tables_offset;
    uint items, kv_heads;  // the planes
    uint entries;          // the blocks, or the work list's entries
    uint queries;
    int first_key, keys;
    uint first_item, first_head, first_query;  // what the function is told of a part's own first
    uint class_words;                          // of a block
    uint bits_start, plane_words;
} p;

layout(binding = 0) writeonly buffer Tiles { uint tiles[]; };
layout(binding = 1) readonly buffer List { uint list[]; };
layout(binding = 2) readonly buffer Header { uint header[]; };
layout(binding = 3) readonly buffer Tables { uint tables[]; };

uint work_word(uint index) { return list[p.list_offset + index]; }
uint program_header(uint word) { return header[word]; }
uint program_table(uint index) { return tables[p.tables_offset + index]; }

#define PROGRAM_FIRST_ID 6
#define PROGRAM_HAS_TABLES
#include "program.glsl"
#include "tile_classes.glsl"
#include "work_list.glsl"

const uint HEADS = 1 + (GROUP - 1) * uint(PER_HEAD);  // a mask row is one query of one of these
const uint TILE_WORDS = CEIL_DIV(TILE_KEYS, 32);
const uint ROWS_AT_ONCE = 4;  // these share what depends on the key alone

shared uint classes;

// Returns what the bits of one word of keys, in ROWS_AT_ONCE mask rows, add to the class word.
uint write_bits(Sequence sequence, uint plane, uint first_row, uint end_row, uint tile, uint word) {
    ivec3 keys = keys_in_dispatch(sequence, p.first_key, p.keys);
    int first = int(tile * TILE_KEYS + word * 32);
    int count = min(min(32, int(TILE_KEYS - word * 32)), keys.y - first);
    if (count <= 0) return 0;

    uint inputs[MOST_INPUTS], bits[ROWS_AT_ONCE];
    REPEAT(i, MOST_INPUTS) inputs[i] = 0;
    REPEAT(r, ROWS_AT_ONCE) bits[r] = 0;
    inputs[0] = p.first_item + sequence.item;
    [[dont_unroll]] for (int key = 0; key < count; key++) {
        inputs[3] = uint(keys.x + first + key);
        REPEAT(r, ROWS_AT_ONCE) {
            uint row = min(first_row + r, end_row - 1);
            inputs[1] = p.first_head + plane % p.kv_heads * GROUP + row % HEADS;
            inputs[2] = row / HEADS + uint(sequence.query_origin);
            bits[r] |= run_program(inputs) << key;
        }
    }
    uint found = 0;
    uint start = plane * p.plane_words + p.bits_start + span_of(uint(first)) * p.queries * HEADS * 2 + word % 2;
    REPEAT(r, ROWS_AT_ONCE) {
        if (first_row + r < end_row) tiles[start + (first_row + r) * 2] = bits[r];
        if (bits[r] != 0) found |= SOME_SHOWN;
        if (bits[r] != ~0u >> (32 - count)) found |= SOME_MASKED;
    }
    return found << tile % WORD_TILES;
}

void classify(uint plane, uint entry, uint class_word) {
    Sequence sequence = Sequence(plane / p.kv_heads, 0, p.queries, int(p.first_query), 0, 0,
                                 p.first_key + p.keys, 1, 0, 0);
    uint block = entry;
    bool is_wanted = true;
    if (IS_LISTED) {
        uvec2 listed = work_entry(entry);
        is_wanted = listed.x != 0;
        if (is_wanted) sequence = sequence_at(listed.x);
        block = listed.y / sequence.splits;
        is_wanted = is_wanted && listed.y % sequence.splits == 0;
    }
    // Two blocks may share a query. Both then write the same bits for it.
    uint first = sequence.first_query * GROUP + block * BLOCK_ROWS;
    uint last = min(first + BLOCK_ROWS, sequence.end_query * GROUP) - 1;
    uint first_row = first / (GROUP / HEADS), end_row = last / (GROUP / HEADS) + 1;
    uint row_sets = is_wanted ? CEIL_DIV(end_row - first_row, ROWS_AT_ONCE) : 0;

    if (gl_LocalInvocationID.x == 0) classes = 0;
    barrier();
    uint found = 0;
    for (uint i = gl_LocalInvocationID.x; i < row_sets * WORD_TILES * TILE_WORDS; i += gl_WorkGroupSize.x) {
        uint word = i / row_sets;
        found |= write_bits(sequence, plane, first_row + i % row_sets * ROWS_AT_ONCE, end_row,
                            class_word * WORD_TILES + word / TILE_WORDS, word % TILE_WORDS);
    }
    atomicOr(classes, found);
    barrier();
    if (gl_LocalInvocationID.x == 0 && is_wanted) {
        tiles[plane * p.plane_words + (sequence.first_block + block) * p.class_words + class_word] = classes;
    }
}

void main() {
    uint per_plane = p.entries * p.class_words;
    for (uint i = gl_WorkGroupID.x; i < p.items * p.kv_heads * per_plane; i += gl_NumWorkGroups.x) {
        classify(i / per_plane, i % per_plane / p.class_words, i % p.class_words);
    }
}
