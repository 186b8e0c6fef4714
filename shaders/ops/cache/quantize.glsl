// Makes and stores the blocks of quantized_rows.glsl. Declare CACHE_FORMAT first.

const uint CODE_BITS = CODE_BITS_OF(CACHE_FORMAT);
const uint CODE_WORDS = CODE_WORDS_OF(CACHE_FORMAT);

struct Block {
    uint codes[CACHE_BLOCK / 4];  // the first CODE_WORDS are used
    uint scale;
};

bool is_finite(float value) { return (floatBitsToUint(value) & 0x7F800000u) != 0x7F800000u; }

// q8_0 is symmetric. q4_0 cannot spare a code, so its scale has a sign, and the largest magnitude becomes −8.
float scale_of(float elements[CACHE_BLOCK]) {
    float amax = 0, greatest = 0;
    REPEAT(e, CACHE_BLOCK) {
        amax = max(amax, abs(elements[e]));
        greatest = max(greatest, elements[e]);
    }
    return CACHE_FORMAT == FORMAT_Q4_0 ? (greatest == amax ? -amax : amax) / 8 : amax / 127;
}

// Quantizes as ggml does: codes are rounded to nearest, ties away from zero, against the exact scale, and the stored
// scale is rounded to fp16. A block with a NaN or an infinity gets a NaN scale.
Block quantize(float elements[CACHE_BLOCK]) {
    bool finite = true;
    REPEAT(e, CACHE_BLOCK) finite = finite && is_finite(elements[e]);
    float scale = scale_of(elements), inverse = abs(scale) > 1e-37 ? 1 / scale : 0;
    Block block;
    REPEAT(word, CODE_WORDS) block.codes[word] = 0;
    REPEAT(e, CACHE_BLOCK) {
        float exact = elements[e] * inverse;
        int code = int(exact + 0.5 * sign(exact));
        if (CACHE_FORMAT == FORMAT_Q4_0) code = min(code, 7);
        block.codes[e * CODE_BITS / 32] |= (uint(code) & ((1u << CODE_BITS) - 1)) << code_shift(CACHE_FORMAT, e);
    }
    uint bits = floatBitsToUint(scale);
    uint rounded = (bits + 0xFFFu + ((bits >> 13) & 1u)) & ~0x1FFFu;  // fp16's precision, with fp32's range
    block.scale = finite ? rounded : 0x7FC00000u;
    return block;
}

// Stores `block` as number `index` of the `blocks` in the row that starts at word `row`.
#define STORE_BLOCK(words, row, blocks, index, block) \
    { \
        REPEAT(word, CODE_WORDS) words[(row) + (index) * CODE_WORDS + word] = block.codes[word]; \
        words[(row) + (blocks) * CODE_WORDS + (index)] = block.scale; \
    }
