#version 450
// MNN's matmul_qkv_decode_b4: one query's probabilities times the value cache, 4 channels per invocation.
#define PARTS 1u
#include "matmul_qkv_decode.glsl"
