// The optional inputs of the fused kernels. They share three bindings, so that a kernel binds eight buffers with
// every option on. side_inputs.py is the host's half of this. The including shader's push constants have side0_offset
// and side1_offset.
//
// A mask is always side0, and a bias side1. The tables, which are small arrays of 32-bit words, take whichever of the
// two is free. Any others are copied behind the parameter block, by pack_tables.comp.

const uint TABLE_MASK_TILES = 0;  // see tile_classes.glsl
const uint TABLE_SCORE_MOD = 1;   // the arrays that a score_mod indexes
const uint TABLE_WORK_LIST = 2;   // from work_list.comp
const uint TABLE_PAGES = 3;       // int [items, pages per item]
const uint TABLE_KV_LENS = 4;     // int [items]
const uint TABLE_Q_OFFSETS = 5;   // int [items]
const uint TABLE_SLOPES = 6;      // float [heads], or [items, heads]
const uint TABLE_SINKS = 7;       // float [heads]
const uint TABLE_OFFSETS = 8;     // float [items, KV heads, rows], from score_offsets.comp
const uint TABLES = 9;

const uint ABSENT = 0, IN_SIDE0 = 1, IN_SIDE1 = 2, BEHIND_PARAMETERS = 3;
layout(constant_id = 8) const uint TABLE_PLACES = 0;  // two bits for each table: one of the above
#define PLACE_OF(table) (TABLE_PLACES >> 2 * (table) & 3)

layout(binding = 5) readonly buffer Side0 { uint side0[]; };
layout(binding = 6) readonly buffer Side1 { uint side1[]; };
// What only options need, and so has no push constant. A plain call never reads it.
layout(binding = 7) readonly buffer Parameters {
    uvec4 mask_strides, bias_strides;
    uint lse_batch, lse_head;
    uint pages_per_item;
    int first_page, pages;  // the part of the pool that is bound
    uint slopes_batch;
    uint tiles_batch, tiles_head, class_words, bits_start;  // in TABLE_MASK_TILES
    uint mask_heads, span_words;  // how many heads of a group have bits of their own; the bits of all rows in a span
    uint first_item, first_head, first_query;  // what a score_mod is told of this part's own first
    uint table_starts[TABLES];                 // in `packed_tables`
    uint packed_tables[];                      // after the header of a score_mod's arrays
} parameters;

uint table_word(uint table, uint index) {
    if (PLACE_OF(table) == IN_SIDE0) return side0[p.side0_offset + index];
    if (PLACE_OF(table) == IN_SIDE1) return side1[p.side1_offset + index];
    return parameters.packed_tables[parameters.table_starts[table] + index];
}

int table_int(uint table, uint index) { return int(table_word(table, index)); }
float table_float(uint table, uint index) { return uintBitsToFloat(table_word(table, index)); }
