// Reads Q, K and V in chunks of 8 elements, in any format. A chunk stays packed until it is used, so that a load
// can be in flight while other work runs. Include problem.glsl first.

layout(binding = 3) readonly buffer QueryVectors { uvec4 query_vectors[]; };
layout(binding = 4) readonly buffer KeyVectors { uvec4 key_vectors[]; };
layout(binding = 5) readonly buffer ValueVectors { uvec4 value_vectors[]; };
layout(binding = 4) readonly buffer KeyCodes { uvec2 key_codes[]; };
layout(binding = 5) readonly buffer ValueCodes { uvec2 value_codes[]; };

const uint KEY_CHUNKS = CEIL_DIV(HEAD_DIM, 8);
const uint VALUE_CHUNKS = CEIL_DIV(VALUE_DIM, 8);

// 16-bit formats fill `low`, fp32 both. q8_0 has its codes in low.xy and its scale in low.z.
struct Chunk {
    uvec4 low, high;
};
const Chunk ZEROS = Chunk(uvec4(0), uvec4(0));

// Elements 4 × `upper` onwards, still to be multiplied by scale_in.
vec4 unscaled_quad(uint format, Chunk chunk, uint upper) {
    if (format == FORMAT_FP32) return uintBitsToFloat(upper == 0 ? chunk.low : chunk.high);
    if (format != FORMAT_Q8_0) return unpack_quad(format, upper == 0 ? chunk.low.xy : chunk.low.zw);
    int codes = int(chunk.low[upper]);
    return vec4(bitfieldExtract(codes, 0, 8), bitfieldExtract(codes, 8, 8), bitfieldExtract(codes, 16, 8), codes >> 24);
}

float scale_in(uint format, Chunk chunk) { return format == FORMAT_Q8_0 ? uintBitsToFloat(chunk.low.z) : 1; }

vec4 quad_in(uint format, Chunk chunk, uint upper) {
    return format == FORMAT_Q8_0 ? unscaled_quad(format, chunk, upper) * scale_in(format, chunk)
                                 : unscaled_quad(format, chunk, upper);
}

// Defines Chunk name(row's start, chunk's index) for a float array with rows of `size`. Elements past them are 0.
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
            chunk = Chunk(vectors[start / 4 + index * 2], vectors[start / 4 + index * 2 + 1]); \
        } else { \
            chunk.low = vectors[start / 8 + index]; \
        } \
        return chunk; \
    }

FLOAT_LOADER(query_chunk, query, query_vectors, QUERY_FORMAT, QUERY_IN_CHUNKS, HEAD_DIM)
FLOAT_LOADER(float_key_chunk, key, key_vectors, KV_FORMAT, KV_IN_CHUNKS, HEAD_DIM)
FLOAT_LOADER(float_value_chunk, value, value_vectors, KV_FORMAT, KV_IN_CHUNKS, VALUE_DIM)

#define Q8_CHUNK(words, codes, size, start, index) \
    Chunk(uvec4(codes[start / 8 + index], words[start / 4 + CEIL_DIV(size, 32) * 8 + index / 4], 0), uvec4(0))

uint query_start(Row row) {
    return p.query_offset + row.item * p.query_batch + row.head * p.query_head + row.query * p.query_row;
}

// Where a key's K and V are: (item or page, row in it). A key past the end reads the last one instead, and is
// hidden by its score, so that slots which hold garbage are never read. A page outside the pool is clamped into it.
struct Slot {
    uint outer, row;
    bool bound;
};

Slot slot_of(int key_index) {
    key_index = min(key_index, keys_end - 1);
    if (HAS_LEFT_BOUND) key_index = min(max(key_index, keys_in_reach(row_at(first_row)).x), keys_end - 1);
    if (PAGE_SIZE == 0) return Slot(item, uint(key_index), true);
    return Slot(uint(clamp(page_of(key_index), 0, extras.pages - 1)), uint(p.first_key + key_index) % max(PAGE_SIZE, 1),
                is_bound(key_index));
}

Chunk key_chunk(Slot slot, uint index) {
    uint start = p.key_offset + slot.outer * p.key_batch + kv_head * p.key_head + slot.row * p.key_row;
    return KV_FORMAT == FORMAT_Q8_0 ? Q8_CHUNK(key, key_codes, HEAD_DIM, start, index) : float_key_chunk(start, index);
}

Chunk value_chunk(Slot slot, uint index) {
    if (!slot.bound) return ZEROS;
    uint start = p.value_offset + slot.outer * p.value_batch + kv_head * p.value_head + slot.row * p.value_row;
    return KV_FORMAT == FORMAT_Q8_0 ? Q8_CHUNK(value, value_codes, VALUE_DIM, start, index)
                                    : float_value_chunk(start, index);
}
