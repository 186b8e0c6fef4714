// A q8_0 row of the cache is its blocks' codes, 8 words to a block, and then one fp32 scale for each block.

const uint Q8_0_BLOCK = 32;

struct Q8_0Block {
    uint codes[Q8_0_BLOCK / 4];
    uint scale;
};

bool is_finite(float value) { return (floatBitsToUint(value) & 0x7F800000u) != 0x7F800000u; }

// Quantizes as ggml does: codes are rounded to nearest, ties away from zero, against the exact scale, and the stored
// scale is rounded to fp16. A block with a NaN or an infinity gets a NaN scale.
Q8_0Block quantize(float elements[Q8_0_BLOCK]) {
    float amax = 0;
    bool finite = true;
    REPEAT(e, Q8_0_BLOCK) {
        amax = max(amax, abs(elements[e]));
        finite = finite && is_finite(elements[e]);
    }
    float scale = amax / 127, inverse = scale > 1e-37 ? 1 / scale : 0;
    Q8_0Block block;
    REPEAT(word, Q8_0_BLOCK / 4) {
        block.codes[word] = 0;
        REPEAT(e, 4) {
            float code = elements[word * 4 + e] * inverse;
            block.codes[word] |= (uint(int(code + 0.5 * sign(code))) & 0xFFu) << (8 * e);
        }
    }
    uint bits = floatBitsToUint(scale);
    uint rounded = (bits + 0xFFFu + ((bits >> 13) & 1u)) & ~0x1FFFu;  // fp16's precision, with fp32's range
    block.scale = finite ? rounded : 0x7FC00000u;
    return block;
}

// Stores `block` as number `index` of the `blocks` in the row that starts at word `row`.
#define STORE_Q8_0(words, row, blocks, index, block) \
    { \
        REPEAT(word, Q8_0_BLOCK / 4) words[(row) + (index) * (Q8_0_BLOCK / 4) + word] = block.codes[word]; \
        words[(row) + (blocks) * (Q8_0_BLOCK / 4) + (index)] = block.scale; \
    }
