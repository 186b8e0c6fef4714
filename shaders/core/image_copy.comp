// Copies a dense array [planes, rows, columns, CHANNELS] into an image, or out of it. A 2-D image has plane z in rows
// z × rows onwards. An invocation moves one texel: the grid is (columns, rows, planes).
//
// TEXEL is the image's format, with CHANNELS channels of BITS bits, floats if IS_FLOAT.
// IMAGE is its type, of AXES axes.
#version 450
#include "elements.glsl"

layout(local_size_x = 8, local_size_y = 8) in;
layout(constant_id = 0) const bool TO_IMAGE = true;

layout(push_constant) uniform Sizes { uint columns, rows, array_offset; } p;

layout(binding = 0) buffer Array { uint array[]; };
layout(binding = 1, TEXEL) uniform IMAGE image;

#if !IS_FLOAT
#define texel_of(bits) (bits)
#define bits_of(channel) (channel)
#elif BITS == 32
#define texel_of(bits) uintBitsToFloat(bits)
#define bits_of(channel) floatBitsToUint(channel)
#else
#define texel_of(bits) vec4(unpackHalf2x16(bits.x | bits.y << 16), unpackHalf2x16(bits.z | bits.w << 16))
#define bits_of(channel) fp16_bits(channel)
#endif

const uint FORMAT = BITS == 32 ? FORMAT_FP32 : FORMAT_FP16;

void main() {
    uvec3 at = gl_GlobalInvocationID;
    if (at.x >= p.columns || at.y >= p.rows) return;
    uint row = at.z * p.rows + at.y, first = p.array_offset + (row * p.columns + at.x) * CHANNELS;
#if AXES == 3
    ivec3 place = ivec3(at);
#else
    ivec2 place = ivec2(at.x, row);
#endif

    uvec4 bits = uvec4(0);
    if (TO_IMAGE) {
        for (uint c = 0; c < CHANNELS; c++) bits[c] = LOAD_BITS(array, FORMAT, first + c);
        imageStore(image, place, texel_of(bits));
        return;
    }
    for (uint c = 0; c < CHANNELS; c++) bits[c] = bits_of(imageLoad(image, place)[c]);
    if (BITS == 32) {
        for (uint c = 0; c < CHANNELS; c++) array[first + c] = bits[c];
    } else if (CHANNELS == 4 && first % 2 == 0) {
        array[first / 2] = bits.x | bits.y << 16;
        array[first / 2 + 1] = bits.z | bits.w << 16;
    } else {
        for (uint c = 0; c < CHANNELS; c++) STORE_BITS(array, (first + c) / 2, (first + c) % 2 * 16, 0xFFFFu, bits[c])
    }
}
