// Writes new keys and values behind each item's length in a cache, converting them, and then advances the length.
// An invocation takes one unit of a row at a time: 8 floats, or a q8_0 block of 32.
// Grid: (workgroups over the item's units, items). With `advance` there is one workgroup to an item.
#version 450
#include "common.glsl"
#include "elements.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint HEAD_DIM = 128;
layout(constant_id = 2) const uint VALUE_DIM = 128;
layout(constant_id = 3) const uint SOURCE_FORMAT = FORMAT_FP16;
layout(constant_id = 4) const uint CACHE_FORMAT = FORMAT_FP16;

layout(binding = 0) readonly buffer Key { uint key[]; };
layout(binding = 1) readonly buffer Value { uint value[]; };
layout(binding = 2) writeonly buffer KeyCache { uint key_cache[]; };
layout(binding = 3) writeonly buffer ValueCache { uint value_cache[]; };
layout(binding = 4) buffer Lengths { uint lengths[]; };  // one per item, then a flag: an append did not fit
layout(binding = 5) readonly buffer Counts { int counts[]; };

// Strides count elements. The arrays may be parts of the caller's: some items, heads, tokens and slots.
layout(push_constant) uniform Sizes {
    uint key_offset, key_batch, key_head, key_row;
    uint value_offset, value_batch, value_head, value_row;
    uint key_cache_offset, key_cache_batch, key_cache_head, key_cache_row;
    uint value_cache_offset, value_cache_batch, value_cache_head, value_cache_row;
    uint first_item, heads, first_token, tokens, first_slot, slots;
    uint items, new_tokens, capacity;  // of the whole call
    bool has_counts, advance;
} p;

const uint UNIT = 8 + 24 * uint(CACHE_FORMAT == FORMAT_Q8_0);
const uint KEY_UNITS = CEIL_DIV(HEAD_DIM, UNIT);
const uint VALUE_UNITS = CEIL_DIV(VALUE_DIM, UNIT);
const uint PER_WORD = 1 + uint(CACHE_FORMAT != FORMAT_FP32) + 2 * uint(CACHE_FORMAT == FORMAT_Q8_0);

void store_word(bool is_key, uint index, uint word) {
    if (is_key) key_cache[index] = word;
    else value_cache[index] = word;
}

// As in ggml: codes are rounded away from zero against the exact scale, and the stored scale is rounded to fp16.
void store_block(bool is_key, uint row, uint unit, float elements[UNIT]) {
    float largest = 0;
    bool finite = true;
    REPEAT(e, UNIT) {
        largest = max(largest, abs(elements[e]));
        finite = finite && (floatBitsToUint(elements[e]) & 0x7F800000u) != 0x7F800000u;
    }
    float scale = largest / 127, inverse = scale > 1e-37 ? 1 / scale : 0;
    REPEAT(word, UNIT / 4) {
        uint codes = 0;
        REPEAT(e, 4) {
            float code = elements[word * 4 + e] * inverse;
            codes |= (uint(int(code + 0.5 * sign(code))) & 0xFFu) << (8 * e);
        }
        store_word(is_key, row + unit * 8 + word, codes);
    }
    uint bits = floatBitsToUint(scale);
    uint rounded = (bits + 0xFFFu + ((bits >> 13) & 1u)) & ~0x1FFFu;  // fp16's digits, with fp32's range
    store_word(is_key, row + (is_key ? KEY_UNITS : VALUE_UNITS) * 8 + unit, finite ? rounded : 0x7FC00000u);
}

void write_unit(uint head, uint token, uint slot, bool is_key, uint unit) {
    uint item = gl_WorkGroupID.y;
    uint from = is_key ? p.key_offset + item * p.key_batch + head * p.key_head + token * p.key_row
                       : p.value_offset + item * p.value_batch + head * p.value_head + token * p.value_row;
    uint to = is_key ? p.key_cache_offset + item * p.key_cache_batch + head * p.key_cache_head + slot * p.key_cache_row
                     : p.value_cache_offset + item * p.value_cache_batch + head * p.value_cache_head + slot * p.value_cache_row;
    float elements[UNIT];
    REPEAT(e, UNIT) {
        uint column = unit * UNIT + e;
        if (is_key) elements[e] = column < HEAD_DIM ? LOAD_ELEMENT(key, SOURCE_FORMAT, from + column) : 0;
        else elements[e] = column < VALUE_DIM ? LOAD_ELEMENT(value, SOURCE_FORMAT, from + column) : 0;
    }
    if (CACHE_FORMAT == FORMAT_Q8_0) {
        store_block(is_key, to / PER_WORD, unit, elements);
        return;
    }
    REPEAT(word, UNIT / PER_WORD) {
        vec2 pair = vec2(elements[word * PER_WORD], elements[word * PER_WORD + PER_WORD - 1]);
        uint bits = CACHE_FORMAT == FORMAT_FP32 ? floatBitsToUint(pair.x) : pack_pair(CACHE_FORMAT, pair);
        store_word(is_key, (to + unit * UNIT) / PER_WORD + word, bits);
    }
}

void main() {
    uint item = p.first_item + gl_WorkGroupID.y;
    uint length = lengths[item];
    uint count = p.has_counts ? uint(clamp(counts[item], 0, int(p.new_tokens))) : p.new_tokens;
    bool fits = length + count <= p.capacity;

    const uint units = KEY_UNITS + VALUE_UNITS;
    uint total = fits ? p.heads * p.tokens * units : 0;
    for (uint i = gl_GlobalInvocationID.x; i < total; i += gl_NumWorkGroups.x * gl_WorkGroupSize.x) {
        uint unit = i % units, token = i / units % p.tokens, head = i / units / p.tokens;
        uint slot = length + p.first_token + token - p.first_slot;
        if (p.first_token + token < count && slot < p.slots) {
            write_unit(head, token, slot, unit < KEY_UNITS, unit < KEY_UNITS ? unit : unit - KEY_UNITS);
        }
    }

    if (p.advance) {
        memoryBarrierBuffer();
        barrier();  // all have read the old length
        if (gl_LocalInvocationID.x == 0) {
            if (fits) lengths[item] = length + count;
            else atomicOr(lengths[p.items], 1);
        }
    }
}
