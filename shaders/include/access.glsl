// One way to read and write stacks of matrices, whether they are buffers or images.
//
//   (neither)           storage buffers
//   PATH_IMAGE          3-D images: samplers in, a storage image out
//   PATH_STORAGE_IMAGE  2-D storage images both ways, plane z in rows z × height onwards. fp16 is held as 16-bit
//                       integers, because Kompute has no fp16 image format
//
// INPUT1, INPUT4, OUTPUT1 and OUTPUT4 (binding, name) declare a pack1 or pack4 array. load1 and load4
// (name, at, size) give a float or vec4, and store1 and store4 (name, at, size, value) take one.
// `at` is ivec3(column, row, plane) and `size` is ivec2(width, height), in texels.
#ifndef VKATTN_ACCESS
#define VKATTN_ACCESS
#include "precision.glsl"
#include "texels.glsl"

int stacked_row(ivec3 at, ivec2 size) { return at.z * size.y + at.y; }

#if defined(PATH_IMAGE)

#if PACK1_BITS == 16
#define TEXEL1 r16f
#else
#define TEXEL1 r32f
#endif
#if PACK4_BITS == 16
#define TEXEL4 rgba16f
#else
#define TEXEL4 rgba32f
#endif

#define INPUT1(slot, name) layout(binding = slot) uniform sampler3D name
#define INPUT4(slot, name) layout(binding = slot) uniform sampler3D name
#define OUTPUT1(slot, name) layout(binding = slot, TEXEL1) writeonly uniform image3D name
#define OUTPUT4(slot, name) layout(binding = slot, TEXEL4) writeonly uniform image3D name
#define load1(name, at, size) texelFetch(name, at, 0).x
#define load4(name, at, size) texelFetch(name, at, 0)
#define store1(name, at, size, value) imageStore(name, at, vec4(value))
#define store4(name, at, size, value) imageStore(name, at, value)

#elif defined(PATH_STORAGE_IMAGE)

ivec2 texel_of(ivec3 at, ivec2 size) { return ivec2(at.x, stacked_row(at, size)); }

vec4 decode_texel(vec4 texel) { return texel; }
vec4 decode_texel(uvec4 bits) { return widen_halves(bits); }

#if PACK1_BITS == 16
#define IMAGE1(slot) layout(binding = slot, r16ui) uniform uimage2D
#define encode_texel1(value) uvec4(packHalf2x16(vec2(value, 0)))
#else
#define IMAGE1(slot) layout(binding = slot, r32f) uniform image2D
#define encode_texel1(value) vec4(value)
#endif
#if PACK4_BITS == 16
#define IMAGE4(slot) layout(binding = slot, rgba16ui) uniform uimage2D
uvec4 encode_texel4(vec4 value) {
    return (uvec2(packHalf2x16(value.xy), packHalf2x16(value.zw)).xxyy >> uvec4(0, 16, 0, 16)) & 0xFFFFu;
}
#else
#define IMAGE4(slot) layout(binding = slot, rgba32f) uniform image2D
#define encode_texel4(value) (value)
#endif

#define INPUT1(slot, name) readonly IMAGE1(slot) name
#define INPUT4(slot, name) readonly IMAGE4(slot) name
#define OUTPUT1(slot, name) writeonly IMAGE1(slot) name
#define OUTPUT4(slot, name) writeonly IMAGE4(slot) name
#define load1(name, at, size) load4(name, at, size).x
#define load4(name, at, size) decode_texel(imageLoad(name, texel_of(at, size)))
#define store1(name, at, size, value) imageStore(name, texel_of(at, size), encode_texel1(value))
#define store4(name, at, size, value) imageStore(name, texel_of(at, size), encode_texel4(value))

#else

int index_of(ivec3 at, ivec2 size) { return stacked_row(at, size) * size.x + at.x; }

#define INPUT1(slot, name) layout(binding = slot) readonly buffer name##_block { sfp name[]; }
#define INPUT4(slot, name) layout(binding = slot) readonly buffer name##_block { sfpvec4 name[]; }
#define OUTPUT1(slot, name) layout(binding = slot) writeonly buffer name##_block { sfp name[]; }
#define OUTPUT4(slot, name) layout(binding = slot) writeonly buffer name##_block { sfpvec4 name[]; }
#define load1(name, at, size) float(name[index_of(at, size)])
#define load4(name, at, size) widen4(name[index_of(at, size)])
#define store1(name, at, size, value) name[index_of(at, size)] = sfp(value)
#define store4(name, at, size, value) name[index_of(at, size)] = narrow4(value)

#endif
#endif
