// Splits GGUF Q5_K blocks into the five arrays of the noshuffle form, row by row: the transposes come next.
// An invocation puts the 32 codes of one group in column order. Grid: (k / 32, rows).
#version 450
#include "common.glsl"
#include "elements.glsl"

const uint BLOCK_WORDS = 44, SCALE_WORD = 1, HIGH_WORD = 4, LOW_WORD = 12;

layout(local_size_x = 64) in;
layout(push_constant) uniform Sizes { uint row_blocks, blocks_offset, row_stride; } p;

layout(binding = 0) readonly buffer Blocks { uint blocks[]; };
layout(binding = 1) writeonly buffer LowBits { uint q[]; };    // uint16 [rows, k / 4]
layout(binding = 2) writeonly buffer HighBits { uint qh[]; };  // uint8 [rows, k / 8]
layout(binding = 3) writeonly buffer Scales { uint s[]; };     // uint8 [rows, k / 256, 12]
layout(binding = 4) buffer BlockScale { uint d[]; };           // fp16 [rows, k / 256]
layout(binding = 5) buffer BlockMin { uint dm[]; };            // fp16 [rows, k / 256]

// The low `bits` bits of each of a word's bytes, side by side.
uint squeeze(uint word, uint bits) {
    uvec4 fields = (uvec4(word) >> uvec4(0, 8, 16, 24)) & ((1u << bits) - 1);
    return fields.x | fields.y << bits | fields.z << 2 * bits | fields.w << 3 * bits;
}

void main() {
    uint row = gl_GlobalInvocationID.y, block = gl_GlobalInvocationID.x / 8, group = gl_GlobalInvocationID.x % 8;
    if (block >= p.row_blocks) return;
    uint from = p.blocks_offset + row * p.row_stride + block * BLOCK_WORDS, to = row * p.row_blocks + block;

    uint low = from + LOW_WORD + group / 2 * 8, shift = group % 2 * 4;
    REPEAT(w, 4) {
        q[(to * 8 + group) * 4 + w] =
            squeeze(blocks[low + 2 * w] >> shift, 4) | squeeze(blocks[low + 2 * w + 1] >> shift, 4) << 16;
    }
    uint high = 0;
    REPEAT(w, 8) high |= squeeze(blocks[from + HIGH_WORD + w] >> group, 1) << 4 * w;
    qh[to * 8 + group] = high;

    if (group < 3) s[to * 3 + group] = blocks[from + SCALE_WORD + group];
    if (group == 3) {
        STORE_BITS(d, to / 2, to % 2 * 16, 0xFFFFu, blocks[from] & 0xFFFFu)
        STORE_BITS(dm, to / 2, to % 2 * 16, 0xFFFFu, blocks[from] >> 16)
    }
}
