// fp32 [rows, cols] to fp16 [cols, rows padded to 8 with zeros], rounded to nearest even.
#version 450
#define SOURCE_BITS 32
#define TARGET_BITS 16
#define ROW_UNIT 8
#include "transpose.glsl"
