// Appends new keys and values to a cache, in the cache's format, at each batch item's length, and then advances it.
// With `extended`, extend.comp has advanced it already, and this fills the slots that it made room for.
// An invocation takes one chunk of a row at a time: 8 floats, or a quantized block of 32.
// Grid: (workgroups over an item's chunks, items). With `advance` there is one workgroup to an item, so that a barrier
// can order the reads of the old length before the write of the new one.
#version 450
#include "common.glsl"
#include "elements.glsl"
#include "lengths.glsl"
#include "quantized_rows.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 64;
layout(constant_id = 1) const uint HEAD_DIM = 128;
layout(constant_id = 2) const uint VALUE_DIM = 128;
layout(constant_id = 3) const uint KEY_FORMAT = FORMAT_FP16;
layout(constant_id = 4) const uint VALUE_FORMAT = FORMAT_FP16;
layout(constant_id = 5) const uint CACHE_FORMAT = FORMAT_FP16;

#include "quantize.glsl"

layout(binding = 0) readonly buffer Key { uint key[]; };
layout(binding = 1) readonly buffer Value { uint value[]; };
layout(binding = 2) writeonly buffer KeyCache { uint key_cache[]; };
layout(binding = 3) writeonly buffer ValueCache { uint value_cache[]; };
layout(binding = 4) buffer Lengths { uint lengths[]; };
layout(binding = 5) readonly buffer Counts { int counts[]; };
layout(binding = 6) readonly buffer Reference { float reference[]; };  // if quantized: see key_reference.comp

// *_batch, *_head and *_row are strides, in elements. A call that was split binds only some of its items, heads, new
// tokens and slots (the cache's token positions): first_* say where they start.
layout(push_constant) uniform Sizes {
    uint key_offset, key_batch, key_head, key_row;
    uint value_offset, value_batch, value_head, value_row;
    uint key_cache_offset, key_cache_batch, key_cache_head, key_cache_row;
    uint value_cache_offset, value_cache_batch, value_cache_head, value_cache_row;
    uint reference_offset, reference_batch, reference_head;
    uint first_item, heads, first_token, tokens, first_slot, slots;
    uint items, new_tokens, capacity;  // of the whole call
    bool has_counts, extended, advance;
} p;

const uint CHUNK = 8 + 24 * uint(IS_QUANTIZED(CACHE_FORMAT));
const uint KEY_CHUNKS = CEIL_DIV(HEAD_DIM, CHUNK);
const uint VALUE_CHUNKS = CEIL_DIV(VALUE_DIM, CHUNK);
// Elements, or in a quantized cache bytes.
const uint PER_WORD = 1 + uint(CACHE_FORMAT != FORMAT_FP32) + 2 * uint(IS_QUANTIZED(CACHE_FORMAT));

void store_word(bool is_key, uint index, uint word) {
    if (is_key) key_cache[index] = word;
    else value_cache[index] = word;
}

void write_chunk(uint head, uint token, uint slot, bool is_key, uint chunk) {
    uint item = gl_WorkGroupID.y;
    uint from = is_key ? p.key_offset + item * p.key_batch + head * p.key_head + token * p.key_row
                       : p.value_offset + item * p.value_batch + head * p.value_head + token * p.value_row;
    uint to = is_key ? p.key_cache_offset + item * p.key_cache_batch + head * p.key_cache_head + slot * p.key_cache_row
                     : p.value_cache_offset + item * p.value_cache_batch + head * p.value_cache_head +
                           slot * p.value_cache_row;
    float elements[CACHE_BLOCK];  // the first CHUNK are used
    REPEAT(e, CHUNK) {
        uint column = chunk * CHUNK + e;
        if (is_key) elements[e] = column < HEAD_DIM ? LOAD_ELEMENT(key, KEY_FORMAT, from + column) : 0;
        else elements[e] = column < VALUE_DIM ? LOAD_ELEMENT(value, VALUE_FORMAT, from + column) : 0;
    }
    if (IS_QUANTIZED(CACHE_FORMAT)) {
        uint reference_start = p.reference_offset + item * p.reference_batch + head * p.reference_head;
        REPEAT(e, CHUNK) if (is_key && chunk * CHUNK + e < HEAD_DIM) {
            elements[e] -= reference[reference_start + chunk * CHUNK + e];
        }
        Block block = quantize(elements);
        if (is_key) STORE_BLOCK(key_cache, to / PER_WORD, KEY_CHUNKS, chunk, block)
        else STORE_BLOCK(value_cache, to / PER_WORD, VALUE_CHUNKS, chunk, block)
        return;
    }
    REPEAT(word, CHUNK / PER_WORD) {
        vec2 pair = vec2(elements[word * PER_WORD], elements[word * PER_WORD + PER_WORD - 1]);
        uint bits = CACHE_FORMAT == FORMAT_FP32 ? floatBitsToUint(pair.x) : pack_pair(CACHE_FORMAT, pair);
        store_word(is_key, (to + chunk * CHUNK) / PER_WORD + word, bits);
    }
}

void main() {
    uint item = p.first_item + gl_WorkGroupID.y;
    uint length = lengths[item];
    uint count = p.has_counts ? uint(clamp(counts[item], 0, int(p.new_tokens))) : p.new_tokens;
    if (p.extended) {
        count = length - OLD_LENGTH(item);
        length -= count;
    }
    bool fits = length + count <= p.capacity;

    const uint chunks = KEY_CHUNKS + VALUE_CHUNKS;
    uint total = fits ? p.heads * p.tokens * chunks : 0;
    for (uint i = gl_GlobalInvocationID.x; i < total; i += gl_NumWorkGroups.x * THREADS) {
        uint chunk = i % chunks, token = i / chunks % p.tokens, head = i / chunks / p.tokens;
        uint slot = length + p.first_token + token - p.first_slot;
        if (p.first_token + token < count && slot < p.slots) {
            write_chunk(head, token, slot, chunk < KEY_CHUNKS, chunk < KEY_CHUNKS ? chunk : chunk - KEY_CHUNKS);
        }
    }

    if (p.advance) {
        memoryBarrierBuffer();
        barrier();  // all have read the old length
        if (gl_LocalInvocationID.x == 0) {
            if (fits) lengths[item] = length + count;
            else atomicOr(OVERFLOW_FLAG, 1);
        }
    }
}
