// [rows, cols] to [cols, rows], for 16-bit elements, bit for bit.
#version 450
#define SOURCE_BITS 16
#define TARGET_BITS 16
#define ROW_UNIT 1
#include "transpose.glsl"
