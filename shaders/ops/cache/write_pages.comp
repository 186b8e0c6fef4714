// Puts each token's keys and values in its slot of two page pools, in the pools' format, a vector to an invocation.
// One dispatch binds a box of the pools' pages and places, and skips the tokens whose slots are outside it.
// Grid: (workgroups over tokens × heads × the vectors of a key and a value; more of them).
#version 450
#include "../layers/rows.glsl"
#include "../layers/vectors.glsl"

layout(constant_id = 3) const uint KEY_VECTORS = 16;  // of a row
layout(constant_id = 4) const uint VALUE_VECTORS = 16;
layout(constant_id = 5) const uint KEY_FORMAT = FORMAT_FP16;
layout(constant_id = 6) const uint VALUE_FORMAT = FORMAT_FP16;
layout(constant_id = 7) const uint POOL_FORMAT = FORMAT_FP16;

// *_batch, *_head and *_row are strides, in elements: from token to token or page to page, head to head, and
// place to place.
layout(push_constant) uniform Sizes {
    uint key_offset, key_batch, key_head;
    uint value_offset, value_batch, value_head;
    uint key_pool_offset, key_pool_batch, key_pool_head, key_pool_row;
    uint value_pool_offset, value_pool_batch, value_pool_head, value_pool_row;
    uint slots_offset, slots_stride;
    uint tokens, heads, page_size;
    uint first_page, pages, first_place, places;
} p;

VECTOR_INPUT(0, key, KEY_FORMAT)
VECTOR_INPUT(1, value, VALUE_FORMAT)
layout(binding = 2) readonly buffer Slots { int slots[]; };
VECTOR_OUTPUT(3, key_pool, POOL_FORMAT)
VECTOR_OUTPUT(4, value_pool, POOL_FORMAT)

#define COPY_VECTOR(array, format, index) \
    { \
        uint from = p.array##_offset + token * p.array##_batch + head * p.array##_head + (index) * WIDTH; \
        uint to = p.array##_pool_offset + page * p.array##_pool_batch + head * p.array##_pool_head + \
                  place * p.array##_pool_row + (index) * WIDTH; \
        if (format == POOL_FORMAT) store_##array##_pool_bits(to, load_##array##_bits(from)); \
        else store_##array##_pool(to, load_##array(from)); \
    }

void main() {
    const uint vectors = KEY_VECTORS + VALUE_VECTORS;
    uint vector = invocation() % vectors, head = invocation() / vectors % p.heads;
    uint token = invocation() / vectors / p.heads;
    if (token >= p.tokens) return;
    int slot = slots[p.slots_offset + token * p.slots_stride];
    uint page = uint(slot) / p.page_size - p.first_page, place = uint(slot) % p.page_size - p.first_place;
    if (slot < 0 || page >= p.pages || place >= p.places) return;
    if (vector < KEY_VECTORS) COPY_VECTOR(key, KEY_FORMAT, vector)
    else COPY_VECTOR(value, VALUE_FORMAT, vector - KEY_VECTORS)
}
