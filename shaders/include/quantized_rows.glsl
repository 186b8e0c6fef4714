// The rows of a quantized KV cache. An element is a signed code times its block's scale. A row is its blocks' codes,
// and then one fp32 scale for each block.
#ifndef VKATTN_QUANTIZED_ROWS
#define VKATTN_QUANTIZED_ROWS
#include "elements.glsl"

const uint FORMAT_Q4_0 = 6;  // as FORMAT_Q8_0, with codes of 4 bits
const uint CACHE_BLOCK = 32;  // elements

// Macros, so that they also work in specialization constants.
#define IS_QUANTIZED(format) ((format) == FORMAT_Q8_0 || (format) == FORMAT_Q4_0)
#define CODE_BITS_OF(format) (8 - 4 * uint((format) == FORMAT_Q4_0))
#define CODE_WORDS_OF(format) (CACHE_BLOCK * CODE_BITS_OF(format) / 32)  // of a block

// Where in its word the code of a block's element `e` starts. q4_0 has the even elements in the low half and the odd
// ones in the high half, so that one mask makes a pair of 16-bit operands.
int code_shift(uint format, uint e) { return int(format == FORMAT_Q4_0 ? e % 2 * 16 + e % 8 / 2 * 4 : e % 4 * 8); }

#endif
