// Reads Q, K and V in chunks of 8 elements, in any format. A chunk stays packed until it is used, so that a load
// can be in flight while other work runs. Include problem.glsl first.
#include "quantized_rows.glsl"

layout(binding = 2) readonly buffer QueryVectors { uvec4 query_vectors[]; };
#ifndef KV_ACCESS
#define KV_ACCESS readonly
#endif
layout(binding = 3) KV_ACCESS buffer KeyVectors { uvec4 key_vectors[]; };
layout(binding = 4) KV_ACCESS buffer ValueVectors { uvec4 value_vectors[]; };
layout(binding = 3) KV_ACCESS buffer KeyCodes { uvec2 key_codes[]; };
layout(binding = 4) KV_ACCESS buffer ValueCodes { uvec2 value_codes[]; };

const uint KEY_CHUNKS = CEIL_DIV(HEAD_DIM, 8);
const uint VALUE_CHUNKS = CEIL_DIV(VALUE_DIM, 8);

// 16-bit formats fill `low`, fp32 both. q8_0 has its codes in low.xy, q4_0 in low.x, and their scale is low.z.
struct Chunk {
    uvec4 low, high;
};
const Chunk ZEROS = Chunk(uvec4(0), uvec4(0));

// Elements 4 × `upper` onwards, still to be multiplied by scale_in.
vec4 unscaled_quad(uint format, Chunk chunk, uint upper) {
    if (format == FORMAT_FP32) return uintBitsToFloat(upper == 0 ? chunk.low : chunk.high);
    if (!IS_QUANTIZED(format)) return unpack_quad(format, upper == 0 ? chunk.low.xy : chunk.low.zw);
    if (format == FORMAT_Q4_0) {
        vec4 quad;
        REPEAT(e, 4) quad[e] = bitfieldExtract(int(chunk.low.x), code_shift(format, 4 * upper + e), 4);
        return quad;
    }
    int codes = int(chunk.low[upper]);
    return vec4(bitfieldExtract(codes, 0, 8), bitfieldExtract(codes, 8, 8), bitfieldExtract(codes, 16, 8), codes >> 24);
}

float scale_in(uint format, Chunk chunk) { return IS_QUANTIZED(format) ? uintBitsToFloat(chunk.low.z) : 1; }

vec4 quad_in(uint format, Chunk chunk, uint upper) {
    return IS_QUANTIZED(format) ? unscaled_quad(format, chunk, upper) * scale_in(format, chunk)
                                : unscaled_quad(format, chunk, upper);
}

// Defines Chunk name(row's start, chunk's index) for a float array with rows of `size`. Elements past them are 0.
// The start counts chunks where rows are in chunks, and else elements.
#define FLOAT_LOADER(name, words, vectors, format, in_chunks, size) \
    Chunk name(uint start, uint index) { \
        Chunk chunk = ZEROS; \
        if (!in_chunks) { \
            REPEAT(e, 8) if (index * 8 + e < size) { \
                uint bits = LOAD_BITS(words, format, start + index * 8 + e); \
                if (format != FORMAT_FP32) chunk.low[e / 2] |= bits << (e % 2 * 16); \
                else if (e < 4) chunk.low[e % 4] = bits; \
                else chunk.high[e % 4] = bits; \
            } \
        } else if (format == FORMAT_FP32) { \
            chunk = Chunk(vectors[(start + index) * 2], vectors[(start + index) * 2 + 1]); \
        } else { \
            chunk.low = vectors[start + index]; \
        } \
        return chunk; \
    }

FLOAT_LOADER(float_query_chunk, query, query_vectors, QUERY_FORMAT, QUERY_IN_CHUNKS, HEAD_DIM)
FLOAT_LOADER(float_key_chunk, key, key_vectors, KV_FORMAT, KV_IN_CHUNKS, HEAD_DIM)
FLOAT_LOADER(float_value_chunk, value, value_vectors, KV_FORMAT, KV_IN_CHUNKS, VALUE_DIM)

// `start` counts 8 bytes.
#define QUANTIZED_CHUNK(words, codes, size, start, index) \
    Chunk(uvec4(KV_FORMAT == FORMAT_Q4_0 ? uvec2(words[start * 2 + index], 0) : codes[start + index], \
                words[start * 2 + CEIL_DIV(size, CACHE_BLOCK) * CODE_WORDS_OF(KV_FORMAT) + index / 4], 0), \
          uvec4(0))

uint query_start(Row row) {
    return p.query_offset + row.item * p.query_batch + row.head * p.query_head + row.query * p.query_row;
}

Chunk query_chunk(Row row, uint index) {
    return float_query_chunk(query_start(row) / (QUERY_IN_CHUNKS ? 8 : 1), index);
}

// Where a key's K and V are.
struct Slot {
    uint outer, row;  // the item or the page, and the row in it
    bool bound;       // if not, V must be taken as zeros
};

// A key past the end reads the last one instead, and is hidden by its score, so that slots which hold garbage are
// never read. A page outside the pool is clamped into it.
Slot slot_of(int key_index) {
    if (HAS_LEFT_BOUND) key_index = max(key_index, visible_keys(row_at(first_row)).x);
    key_index = min(key_index, keys_end - 1);
    if (PAGE_SIZE == 0) return Slot(item, uint(key_origin + key_index), true);
    uint page = uint(clamp(page_of(key_index), 0, parameters.pages - 1));
    return Slot(page, uint(first_key + key_index) % max(PAGE_SIZE, 1), is_bound(key_index));
}

const uint KV_UNIT = 1 + 7 * uint(KV_IN_CHUNKS);

uint slot_start(Slot slot, uvec4 strides) {
    strides /= KV_UNIT;
    return strides.x + slot.outer * strides.y + kv_head * strides.z + slot.row * strides.w;
}

uint key_start(Slot slot) { return slot_start(slot, uvec4(p.key_offset, p.key_batch, p.key_head, p.key_row)); }

uint value_start(Slot slot) {
    return slot_start(slot, uvec4(p.value_offset, p.value_batch, p.value_head, p.value_row));
}

Chunk key_chunk(uint start, uint index) {
    return IS_QUANTIZED(KV_FORMAT) ? QUANTIZED_CHUNK(key, key_codes, HEAD_DIM, start, index)
                                   : float_key_chunk(start, index);
}

Chunk value_chunk(uint start, uint index) {
    return IS_QUANTIZED(KV_FORMAT) ? QUANTIZED_CHUNK(value, value_codes, VALUE_DIM, start, index)
                                   : float_value_chunk(start, index);
}

// The chunk of V for a chunk of the workgroup's slice. Those past the end repeat the last one, and are not stored.
uint value_index(uint chunk) {
    const bool exact = VALUE_CHUNKS * 8 == SLICES * SLICE_COLUMNS;
    uint index = (SLICES > 1 ? first_column / 8 : 0) + chunk;
    return exact ? index : min(index, VALUE_CHUNKS - 1);
}
