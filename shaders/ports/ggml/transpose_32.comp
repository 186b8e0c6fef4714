// [rows, cols] to [cols, rows], for 32-bit elements, bit for bit.
#version 450
#define SOURCE_BITS 32
#define TARGET_BITS 32
#define ROW_UNIT 1
#include "transpose.glsl"
