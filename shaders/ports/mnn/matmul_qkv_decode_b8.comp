#version 450
// MNN's matmul_qkv_decode_b8: one query's probabilities times the value cache, 8 channels per invocation.
#define PARTS 2u
#include "matmul_qkv_decode.glsl"
