// Copies texels of four BITS-bit elements from a buffer to the storage image that stands in for a texel buffer on
// Kompute, or back.
#version 450
#define PATH_STORAGE_IMAGE
#include "common.glsl"
#include "texels.glsl"

layout(local_size_x = 64) in;

layout(push_constant) uniform Move { uint count, to_image; } p;

layout(binding = 0) buffer Words { uint words[]; };
TEXELS_INOUT(1, FORMAT, image);

const uint PER_WORD = 32 / BITS;

void main() {
    uint index = gl_GlobalInvocationID.y * TEXELS_PER_ROW + gl_GlobalInvocationID.x;
    if (index >= p.count) return;
    uint first = index * (4 / PER_WORD);
    if (p.to_image != 0) {
        uvec4 texel;
        REPEAT(i, 4) texel[i] = bitfieldExtract(words[first + i / PER_WORD], int(i % PER_WORD * BITS), BITS);
        imageStore(image, texel_at(index), texel);
    } else {
        uvec4 texel = imageLoad(image, texel_at(index)), packed = uvec4(0);
        REPEAT(i, 4) packed[i / PER_WORD] |= texel[i] << i % PER_WORD * BITS;
        REPEAT(i, 4 / PER_WORD) words[first + i] = packed[i];
    }
}
