// ncnn's precision modes: how scalars (pack1) and 4-vectors (pack4) are stored, and the type that sums them.
//
//   PRECISION_FP16_PACKED      pack4 is four fp16 in two words, pack1 stays fp32; needs no device feature
//   PRECISION_FP16_STORAGE     both are fp16; buffers need 16-bit storage
//   PRECISION_FP16_ARITHMETIC  with either: sums are fp16; needs shaderFloat16
//
// With none of them everything is fp32. `sfp` is the stored type and `afp` the arithmetic type. A store to fp16
// rounds as the device does: to the nearest value or toward zero.
#ifndef VKATTN_PRECISION
#define VKATTN_PRECISION

#if defined(PRECISION_FP16_STORAGE)
#extension GL_EXT_shader_16bit_storage : require
#endif

#if defined(PRECISION_FP16_ARITHMETIC)
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#define afp float16_t
#define afpvec4 f16vec4
#define afpmat4 f16mat4
#else
#define afp float
#define afpvec4 vec4
#define afpmat4 mat4
#endif

#if defined(PRECISION_FP16_STORAGE)
#define PACK1_BITS 16
#define sfp float16_t
#else
#define PACK1_BITS 32
#define sfp float
#endif

#if defined(PRECISION_FP16_STORAGE)
#define PACK4_BITS 16
#define sfpvec4 f16vec4
#define widen4(stored) vec4(stored)
#define narrow4(value) f16vec4(value)
#elif defined(PRECISION_FP16_PACKED)
#define PACK4_BITS 16
#define sfpvec4 uvec2
vec4 widen4(uvec2 words) { return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y)); }
uvec2 narrow4(vec4 value) { return uvec2(packHalf2x16(value.xy), packHalf2x16(value.zw)); }
#else
#define PACK4_BITS 32
#define sfpvec4 vec4
#define widen4(stored) (stored)
#define narrow4(value) (value)
#endif

#endif
