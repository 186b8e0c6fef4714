// IQ4_NL and IQ4_XS store a 4-bit index into a table of 16 codes of 8 bits. Less 128, those are
//   -127 -104 -83 -65 -49 -35 -22 -10 1 13 25 38 53 69 89 113
//
// GLSL has no byte permute, and a table in shared memory costs a load for every weight. So the lookup is bit-sliced: a
// run's four words are bit planes, each with one bit of all 32 indices. Each bit of the codes is a Boolean function of
// those words, and a transpose turns the eight resulting planes into bytes. With a three-input logic instruction, that
// is a little over two instructions for each weight.
#ifndef VKATTN_LINEAR_CODE_TABLE
#define VKATTN_LINEAR_CODE_TABLE
#include "common.glsl"

uint select_bits(uint mask, uint if_clear, uint if_set) { return if_clear ^ ((if_clear ^ if_set) & mask); }

// Functions of the first one to four planes, given by constant truth tables: bit i is the result for index i.
uint function_of_1(uint truth, uvec4 planes) { return select_bits(planes.x, -(truth & 1u), -((truth >> 1) & 1u)); }
uint function_of_2(uint truth, uvec4 planes) {
    return select_bits(planes.y, function_of_1(truth, planes), function_of_1(truth >> 2, planes));
}
uint function_of_3(uint truth, uvec4 planes) {
    return select_bits(planes.z, function_of_2(truth, planes), function_of_2(truth >> 4, planes));
}
uint function_of_4(uint truth, uvec4 planes) {
    return select_bits(planes.w, function_of_3(truth, planes), function_of_3(truth >> 8, planes));
}

// Byte j of codes[w] becomes the code for the index at bit 8j + w of the planes. `zero` is 0, and opaque to the
// compiler, which would otherwise make two constants of each mask, and two instructions of each selection.
void look_up(uvec4 planes, uint zero, out uint codes[8]) {
    const uvec4 LOW_BITS = uvec4(0xF73D, 0x08D8, 0x3ABC, 0x467E), HIGH_BITS = uvec4(0xD4AA, 0x98CC, 0xE0F0, 0xFF00);
    REPEAT(bit, 8) codes[bit] = function_of_4(bit < 4 ? LOW_BITS[bit % 4] : HIGH_BITS[bit % 4], planes);
    REPEAT(stage, 3) REPEAT(i, 4) {
        uint distance = 4 >> stage, w = i / distance * distance + i;
        uint upper = uvec3(0xF0F0F0F0u, 0xCCCCCCCCu, 0xAAAAAAAAu)[stage] + zero;
        uint first = codes[w], second = codes[w + distance];
        codes[w] = select_bits(upper, first, second << distance);
        codes[w + distance] = select_bits(upper, first >> distance, second);
    }
}

#endif
