// Flat arrays of four-element texels: texel buffers or, with PATH_STORAGE_IMAGE, 2-D storage images filled row by row.
// Kompute has only the latter, and only with integers for fp16.
//
// TEXELS_IN and TEXELS_INOUT (binding, format, name) declare integer texels, and HALF_TEXELS_IN (binding, name) fp16.
#ifndef VKATTN_TEXELS
#define VKATTN_TEXELS

#ifdef PATH_STORAGE_IMAGE

#define TEXELS_PER_ROW 1024u
#define texel_at(index) ivec2(uint(index) % TEXELS_PER_ROW, uint(index) / TEXELS_PER_ROW)
#define TEXELS_IN(slot, format, name) layout(binding = slot, format) readonly uniform uimage2D name
#define TEXELS_INOUT(slot, format, name) layout(binding = slot, format) uniform uimage2D name
#define HALF_TEXELS_IN(slot, name) TEXELS_IN(slot, rgba16ui, name)
#define fetch_texel(name, index) imageLoad(name, texel_at(index))
#define fetch_half_texel(name, index) widen_halves(fetch_texel(name, index))

#else

#define texel_at(index) int(index)
#define TEXELS_IN(slot, format, name) layout(binding = slot) uniform usamplerBuffer name
#define TEXELS_INOUT(slot, format, name) layout(binding = slot, format) uniform uimageBuffer name
#define HALF_TEXELS_IN(slot, name) layout(binding = slot) uniform samplerBuffer name
#define fetch_texel(name, index) texelFetch(name, texel_at(index))
#define fetch_half_texel(name, index) fetch_texel(name, index)

#endif

vec4 widen_halves(uvec4 bits) {
    return vec4(unpackHalf2x16(bits.x | bits.y << 16), unpackHalf2x16(bits.z | bits.w << 16));
}

#endif
