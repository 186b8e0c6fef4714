// Fills the slots of the last `extend` in a float cache, with RoPE on the keys, and turns the queries as well.
// For each KV head and token there are MEMBERS rows of queries, one of the key and one of the value. An invocation
// takes CHUNK adjacent columns of a row, and reads their partners too, so that it writes whole words wherever the pairs
// lie. Grid: (workgroups over an item's chunks, items).
#version 450
#include "common.glsl"
#include "elements.glsl"
#include "lengths.glsl"
#include "rotary.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 64;
layout(constant_id = 1) const uint HEAD_DIM = 128;
layout(constant_id = 2) const uint VALUE_DIM = 128;
layout(constant_id = 3) const uint GROUP = 0;  // query heads to a KV head
layout(constant_id = 4) const uint PAIRS = 64;
layout(constant_id = 5) const bool INTERLEAVED = false;
layout(constant_id = 6) const uint SOURCE_FORMAT = FORMAT_FP32;
layout(constant_id = 7) const uint CACHE_FORMAT = FORMAT_FP16;
layout(constant_id = 8) const uint QUERY_FORMAT = FORMAT_FP32;
layout(constant_id = 9) const uint RESULT_FORMAT = FORMAT_FP16;
layout(constant_id = 10) const uint FREQUENCY_FORMAT = FORMAT_NONE;  // with none they are rates already, of two words
// For a quantized cache, which append.comp then fills: `key_cache` has a slot for each new token, and there are no
// values.
layout(constant_id = 11) const bool STAGING = false;
layout(constant_id = 12) const uint MEMBERS = 0;  // of each GROUP, that this dispatch binds
// RMSNorm of each row ahead of RoPE. The rates are then followed by the queries' weights and the keys', and a row's
// chunks lie in one workgroup: KEY_CHUNKS divides THREADS and VALUE_CHUNKS.
layout(constant_id = 13) const bool NORMS_QUERY = false;
layout(constant_id = 14) const bool NORMS_KEY = false;
layout(constant_id = 15) const float EPS = 1e-6;

layout(binding = 0) readonly buffer Key { uint key[]; };
layout(binding = 1) readonly buffer Value { uint value[]; };
layout(binding = 2) readonly buffer Query { uint query[]; };
layout(binding = 3) writeonly buffer KeyCache { uint key_cache[]; };
layout(binding = 4) writeonly buffer ValueCache { uint value_cache[]; };
layout(binding = 5) writeonly buffer Result { uint result[]; };  // the turned queries
layout(binding = 6) readonly buffer Lengths { uint lengths[]; };
layout(binding = 7) readonly buffer Frequencies { uint frequencies[]; };

// As in append.comp.
layout(push_constant) uniform Sizes {
    uint key_offset, key_batch, key_head, key_row;
    uint value_offset, value_batch, value_head, value_row;
    uint query_offset, query_batch, query_head, query_row;
    uint key_cache_offset, key_cache_batch, key_cache_head, key_cache_row;
    uint value_cache_offset, value_cache_batch, value_cache_head, value_cache_row;
    uint result_offset, result_batch, result_head, result_row;
    uint first_item, heads, first_token, tokens, first_slot, slots;
    uint items, frequencies_offset;
} p;

const uint CHUNK = 4;
// The rows that are written are padded with zeros to a multiple of 8.
const uint KEY_CHUNKS = CEIL_DIV(HEAD_DIM, 8) * (8 / CHUNK);
const uint VALUE_CHUNKS = CEIL_DIV(VALUE_DIM, 8) * (8 / CHUNK);
const uint TURNED_CHUNKS = (MEMBERS + 1) * KEY_CHUNKS;

#define ROW_OF(array, head, row) \
    (p.array##_offset + gl_WorkGroupID.y * p.array##_batch + (head) * p.array##_head + (row) * p.array##_row)

#define STORE_CHUNK(words, format, first, chunk) \
    if (format == FORMAT_FP32) { \
        REPEAT(e, CHUNK) words[(first) + e] = floatBitsToUint(chunk[e]); \
    } else { \
        words[(first) / 2] = pack_pair(format, chunk.xy); \
        words[(first) / 2 + 1] = pack_pair(format, chunk.zw); \
    }

uvec2 rate_of_pair(uint pair) {
    uint index = p.frequencies_offset + pair;
    if (FREQUENCY_FORMAT != FORMAT_NONE) return rate_of(LOAD_ELEMENT(frequencies, FREQUENCY_FORMAT, index));
    return uvec2(frequencies[index + pair], frequencies[index + pair + 1]);
}

// Columns past the row repeat its last, so that no load waits behind a branch.
vec4 load_columns(bool is_key, uint row, uvec4 columns) {
    uvec4 at = row + min(columns, HEAD_DIM - 1);
    vec4 chunk;
    if (GROUP == 0 || is_key) {
        REPEAT(e, CHUNK) chunk[e] = LOAD_ELEMENT(key, SOURCE_FORMAT, at[e]);
    } else {
        REPEAT(e, CHUNK) chunk[e] = LOAD_ELEMENT(query, QUERY_FORMAT, at[e]);
    }
    return chunk;
}

vec4 within_row(vec4 chunk, uvec4 columns) { return mix(vec4(0), chunk, lessThan(columns, uvec4(HEAD_DIM))); }

shared float squares[1 + (THREADS - 1) * uint(NORMS_QUERY || NORMS_KEY)];

// What RMSNorm multiplies the row of this invocation's chunk by. The whole workgroup calls it.
float inverse_rms(vec4 chunk) {
    uint thread = gl_LocalInvocationID.x;
    squares[thread] = dot(chunk, chunk);
    barrier();
    float sum = 0;
    REPEAT(i, KEY_CHUNKS) sum += squares[thread / KEY_CHUNKS * KEY_CHUNKS + i];
    barrier();
    return inversesqrt(sum / HEAD_DIM + EPS);
}

vec4 normed(vec4 chunk, bool is_key, uvec4 columns, float scale) {
    if (is_key ? NORMS_KEY : NORMS_QUERY) {
        uvec4 at = p.frequencies_offset + 2 * PAIRS + uint(is_key) * HEAD_DIM + min(columns, HEAD_DIM - 1);
        REPEAT(e, CHUNK) chunk[e] = chunk[e] * scale * uintBitsToFloat(frequencies[at[e]]);
    }
    return chunk;
}

vec4 turned_chunk(bool is_key, uint row, uvec4 columns, float scale, int position) {
    vec4 chunk = normed(load_columns(is_key, row, columns), is_key, columns, scale);
    if (PAIRS > 0) {
        bvec4 is_second = INTERLEAVED ? bvec4(columns & 1u) : greaterThanEqual(columns, uvec4(PAIRS));
        uvec4 pairs = min(INTERLEAVED ? columns / 2 : columns - uvec4(is_second) * PAIRS, PAIRS - 1);
        uvec4 others = pairs + uvec4(not(is_second)) * PAIRS;
        vec4 partners = INTERLEAVED ? chunk.yxwz : normed(load_columns(is_key, row, others), is_key, others, scale);
        REPEAT(e, CHUNK) {
            vec2 by = rotation(position, rate_of_pair(pairs[e]));
            float turned = chunk[e] * by.x + partners[e] * (is_second[e] ? by.y : -by.y);
            chunk[e] = columns[e] < 2 * PAIRS ? turned : chunk[e];
        }
    }
    return within_row(chunk, columns);
}

void main() {
    uint item = p.first_item + gl_WorkGroupID.y;
    uint old_length = OLD_LENGTH(item), length = lengths[item];

    const uint chunks = TURNED_CHUNKS + VALUE_CHUNKS;
    uint total = p.heads * p.tokens * chunks;
    for (uint start = gl_WorkGroupID.x * THREADS; start < total; start += gl_NumWorkGroups.x * THREADS) {
        uint i = min(start + gl_LocalInvocationID.x, total - 1);
        uint chunk = i % chunks, token = i / chunks % p.tokens, head = i / chunks / p.tokens;
        uint position = old_length + p.first_token + token, slot = STAGING ? token : position - p.first_slot;
        bool has_slot = STAGING || (position < length && slot < p.slots);

        uint member = chunk / KEY_CHUNKS, first = chunk % KEY_CHUNKS * CHUNK, query_head = head * GROUP + member;
        bool is_key = member >= MEMBERS;
        uint row = is_key ? ROW_OF(key, head, token) : ROW_OF(query, query_head, token);
        uvec4 columns = first + uvec4(0, 1, 2, 3);
        float scale = 1;
        if (NORMS_QUERY || NORMS_KEY) scale = inverse_rms(within_row(load_columns(is_key, row, columns), columns));

        if (start + gl_LocalInvocationID.x >= total) break;
        if (chunk < TURNED_CHUNKS) {
            vec4 turned = turned_chunk(is_key, row, columns, scale, int(position));
            if (GROUP > 0 && !is_key) {
                STORE_CHUNK(result, RESULT_FORMAT, ROW_OF(result, query_head, token) + first, turned)
            } else if (has_slot) {
                STORE_CHUNK(key_cache, CACHE_FORMAT, ROW_OF(key_cache, head, slot) + first, turned)
            }
        } else if (!STAGING) {
            first = (chunk - TURNED_CHUNKS) * CHUNK;
            row = ROW_OF(value, head, token);
            vec4 copied;
            REPEAT(e, CHUNK) {
                uint at = row + min(first + e, VALUE_DIM - 1);
                float element = LOAD_ELEMENT(value, SOURCE_FORMAT, at);
                copied[e] = first + e < VALUE_DIM ? element : 0;
            }
            if (has_slot) {
                STORE_CHUNK(value_cache, CACHE_FORMAT, ROW_OF(value_cache, head, slot) + first, copied)
            }
        }
    }
}
