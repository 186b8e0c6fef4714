// Chooses the reference key of a quantized cache, ahead of an append. Grid: (blocks of 32 channels, heads, items).
//
// A large constant in one channel of the keys, as a projection's bias makes, would use up the codes of its whole block.
// So the cache stores key − reference, which shifts all of a query's scores alike. The reference is the part that an
// item's first SAMPLES keys have in common. Until it has that many, each append chooses anew, and quantizes the earlier
// keys again from their exact copies in `first_keys`.
#version 450
#include "common.glsl"
#include "elements.glsl"
#include "lengths.glsl"
#include "quantized_rows.glsl"

layout(local_size_x = CACHE_BLOCK) in;
layout(constant_id = 0) const uint HEAD_DIM = 128;
layout(constant_id = 1) const uint SOURCE_FORMAT = FORMAT_FP16;
layout(constant_id = 2) const uint SAMPLES = 16;  // at most CACHE_BLOCK
layout(constant_id = 3) const uint CACHE_FORMAT = FORMAT_Q8_0;

#include "quantize.glsl"

layout(binding = 0) readonly buffer Key { uint key[]; };
layout(binding = 1) writeonly buffer KeyCache { uint key_cache[]; };
layout(binding = 2) buffer FirstKeys { float first_keys[]; };
layout(binding = 3) writeonly buffer Reference { float reference[]; };
layout(binding = 4) readonly buffer Lengths { uint lengths[]; };
layout(binding = 5) readonly buffer Counts { int counts[]; };

// Strides count elements, which in `key_cache` are bytes.
layout(push_constant) uniform Sizes {
    uint key_offset, key_batch, key_head, key_row;
    uint key_cache_offset, key_cache_batch, key_cache_head, key_cache_row;
    uint first_keys_offset, first_keys_batch, first_keys_head, first_keys_row;
    uint reference_offset, reference_batch, reference_head;
    uint first_item, items, new_tokens, capacity;
    bool has_counts, extended;  // as in append.comp
} p;

shared float residuals[SAMPLES * CACHE_BLOCK];

#define START_OF(array) \
    (p.array##_offset + gl_WorkGroupID.z * p.array##_batch + gl_WorkGroupID.y * p.array##_head)

// Of the values that the samples span, the nearest to 0: a channel whose sign varies is left alone. The least and the
// greatest sample do not count, since a model's first key is often unlike the rest.
float common_part(vec2 least, vec2 greatest, uint samples) {
    if (samples == 0) return 0;
    return samples > 2 ? clamp(0, least.y, greatest.y) : clamp(0, least.x, greatest.x);
}

void choose_reference(uint channel, uint length, uint samples) {
    const float FLOAT_MAX = 3.402823466e38;
    vec2 least = vec2(FLOAT_MAX), greatest = vec2(-FLOAT_MAX);  // y is the runner-up
    uint counted = 0;
    for (uint token = 0; token < samples; token++) {
        uint kept_at = START_OF(first_keys) + token * p.first_keys_row + channel;
        float value;
        if (token < length) {
            value = first_keys[kept_at];
        } else {
            uint at = START_OF(key) + (token - length) * p.key_row + channel;
            value = first_keys[kept_at] = LOAD_ELEMENT(key, SOURCE_FORMAT, at);
        }
        residuals[token * CACHE_BLOCK + gl_LocalInvocationID.x] = value;
        if (is_finite(value) && value != 0) {  // or it is padding
            least = vec2(min(least.x, value), min(least.y, max(least.x, value)));
            greatest = vec2(max(greatest.x, value), max(greatest.y, min(greatest.x, value)));
            counted++;
        }
    }
    float part = common_part(least, greatest, counted);
    reference[START_OF(reference) + channel] = part;
    for (uint token = 0; token < length; token++) residuals[token * CACHE_BLOCK + gl_LocalInvocationID.x] -= part;
}

void main() {
    uint item = p.first_item + gl_WorkGroupID.z;
    uint length = lengths[item];
    uint count = p.has_counts ? uint(clamp(counts[item], 0, int(p.new_tokens))) : p.new_tokens;
    if (p.extended) {
        count = min(length - OLD_LENGTH(item), count);
        length = OLD_LENGTH(item);
    }
    if (length >= SAMPLES || count == 0 || length + count > p.capacity) return;

    if (gl_GlobalInvocationID.x < HEAD_DIM) {
        choose_reference(gl_GlobalInvocationID.x, length, min(length + count, SAMPLES));
    }
    barrier();

    uint token = gl_LocalInvocationID.x;
    if (token >= length) return;
    float elements[CACHE_BLOCK];
    REPEAT(e, CACHE_BLOCK) {
        elements[e] = gl_WorkGroupID.x * CACHE_BLOCK + e < HEAD_DIM ? residuals[token * CACHE_BLOCK + e] : 0;
    }
    Block block = quantize(elements);
    uint row = (START_OF(key_cache) + token * p.key_cache_row) / 4;
    STORE_BLOCK(key_cache, row, gl_NumWorkGroups.x, gl_WorkGroupID.x, block)
}
