// [rows, cols] to [cols, rows], for bytes: the fifth bits of the noshuffle form.
#version 450
#define SOURCE_BITS 8
#define TARGET_BITS 8
#define ROW_UNIT 1
#include "transpose.glsl"
