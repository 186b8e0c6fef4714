// Loads and stores vectors: WIDTH adjacent elements that start at a multiple of WIDTH. Indices count elements.
// As floats, a vector is the first WIDTH elements of a mat2x4. As bits, it is up to 16 bytes at the start of a uvec4.
#ifndef VKATTN_LAYERS_VECTORS
#define VKATTN_LAYERS_VECTORS
#include "common.glsl"
#include "../linear/fp16.glsl"

layout(constant_id = 2) const uint WIDTH = 1;  // 1, 2, 4 or 8

#define ELEMENT(vector, i) vector[(i) / 4][(i) % 4]

uint vector_bytes(uint format) { return WIDTH * (format == FORMAT_FP32 ? 4 : 2); }

mat2x4 unpack_vector(uint format, uvec4 bits) {
    if (format == FORMAT_FP32) return mat2x4(uintBitsToFloat(bits), vec4(0));
    return mat2x4(unpack_quad(format, bits.xy), unpack_quad(format, bits.zw));
}

uvec4 pack_vector(uint format, mat2x4 vector) {
    if (format == FORMAT_FP32) return floatBitsToUint(vector[0]);
    return uvec4(pack_nearest(format, vector[0].xy), pack_nearest(format, vector[0].zw),
                 pack_nearest(format, vector[1].xy), pack_nearest(format, vector[1].zw));
}

#define VECTOR_VIEWS(slot, access, array) \
    layout(binding = slot) access buffer array##_Words { uint array[]; }; \
    layout(binding = slot) access buffer array##_Pairs { uvec2 array##_pairs[]; }; \
    layout(binding = slot) access buffer array##_Quads { uvec4 array##_quads[]; };

// Declares the buffer, load_<array>_bits and load_<array>. Only the latter takes all of 8 fp32 elements.
#define VECTOR_INPUT(slot, array, format) \
    VECTOR_VIEWS(slot, readonly, array) \
    uvec4 load_##array##_bits(uint index) { \
        uint word = word_of(format, index); \
        if (vector_bytes(format) >= 16) return array##_quads[word / 4]; \
        if (vector_bytes(format) == 8) return uvec4(array##_pairs[word / 2], 0, 0); \
        return uvec4(vector_bytes(format) == 4 ? array[word] : LOAD_BITS(array, format, index), 0, 0, 0); \
    } \
    mat2x4 load_##array(uint index) { \
        mat2x4 vector = unpack_vector(format, load_##array##_bits(index)); \
        if (vector_bytes(format) == 32) vector[1] = uintBitsToFloat(load_##array##_bits(index + 4)); \
        return vector; \
    }

// Declares the buffer, store_<array>_bits and store_<array>, for vectors of up to 16 bytes.
#define VECTOR_OUTPUT(slot, array, format) \
    VECTOR_VIEWS(slot, , array) \
    void store_##array##_bits(uint index, uvec4 bits) { \
        uint word = word_of(format, index); \
        if (vector_bytes(format) == 16) array##_quads[word / 4] = bits; \
        else if (vector_bytes(format) == 8) array##_pairs[word / 2] = bits.xy; \
        else if (vector_bytes(format) == 4) array[word] = bits.x; \
        else STORE_BITS(array, word, (index & 1u) * 16, 0xFFFFu, bits.x & 0xFFFFu) \
    } \
    void store_##array(uint index, mat2x4 vector) { store_##array##_bits(index, pack_vector(format, vector)); }

#endif
