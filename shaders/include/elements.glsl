// Float arrays held in 32-bit words, which every device can read. The format is a specialization constant.
#ifndef VKATTN_ELEMENTS
#define VKATTN_ELEMENTS

const uint FORMAT_FP32 = 0;
const uint FORMAT_FP16 = 1;
const uint FORMAT_BF16 = 2;
const uint FORMAT_BOOL = 3;  // one byte each
const uint FORMAT_Q8_0 = 4;  // a cache's rows: int8 codes in blocks of 32, then one fp32 scale per block
const uint FORMAT_NONE = 5;

// packHalf2x16 may round toward zero, so the value is first rounded to the nearest fp16, ties to even.
uint fp16_bits(float value) {
    uint bits = floatBitsToUint(value);
    uint magnitude = bits & 0x7FFFFFFFu;
    uint normal = (magnitude - 0x38000000u + 0xFFFu + ((magnitude >> 13) & 1u)) >> 13;
    uint subnormal = uint(roundEven(min(abs(value), 1.0) * 16777216.0));
    uint rounded = magnitude < 0x38800000u ? subnormal : min(normal, 0x7C00u);
    return ((bits >> 16) & 0x8000u) | (magnitude > 0x7F800000u ? 0x7E00u : rounded);
}

uint bf16_bits(float value) {
    uint bits = floatBitsToUint(value);
    return (bits & 0x7FFFFFFFu) > 0x7F800000u ? 0x7FC0u : (bits + 0x7FFFu + ((bits >> 16) & 1u)) >> 16;
}

uint half_bits(uint format, float value) { return format == FORMAT_FP16 ? fp16_bits(value) : bf16_bits(value); }

uint pack_pair(uint format, vec2 pair) { return half_bits(format, pair.x) | (half_bits(format, pair.y) << 16); }

vec2 unpack_pair(uint format, uint word) {
    return format == FORMAT_FP16 ? unpackHalf2x16(word) : uintBitsToFloat(uvec2(word << 16, word & 0xFFFF0000u));
}

vec4 unpack_quad(uint format, uvec2 words) { return vec4(unpack_pair(format, words.x), unpack_pair(format, words.y)); }

uint word_of(uint format, uint index) { return format == FORMAT_FP32 ? index : index >> 1; }

float element_in(uint format, uint word, uint index) {
    return format == FORMAT_FP32 ? uintBitsToFloat(word) : unpack_pair(format, word >> ((index & 1u) * 16)).x;
}

// `words` is a buffer's uint array, and `index` counts elements.
#define LOAD_ELEMENT(words, format, index) element_in(format, words[word_of(format, index)], index)
#define LOAD_BOOL(words, index) (((words[(index) >> 2] >> (((index) & 3u) * 8)) & 0xFFu) != 0)
#define LOAD_BITS(words, format, index) \
    (format == FORMAT_FP32 ? words[index] : (words[(index) >> 1] >> (((index) & 1u) * 16)) & 0xFFFFu)

// Another invocation may own the rest of the word, hence the atomics. Store whole words where rows allow it.
#define STORE_BITS(words, word, shift, mask, bits) \
    { \
        atomicAnd(words[word], ~((mask) << (shift))); \
        atomicOr(words[word], (bits) << (shift)); \
    }

#define STORE_ELEMENT(words, format, index, value) \
    { \
        uint element_ = (index); \
        if (format == FORMAT_FP32) words[element_] = floatBitsToUint(value); \
        else STORE_BITS(words, element_ >> 1, (element_ & 1u) * 16, 0xFFFFu, half_bits(format, value)) \
    }

#endif
