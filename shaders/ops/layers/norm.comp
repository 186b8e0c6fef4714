// RMSNorm, or with CENTER LayerNorm. ROW_THREADS invocations read a row once, and keep it in registers.
// A longer row comes as several segments, each a row here: one pass measures their moments, norm_merge.comp joins
// those, and another pass applies them.
#version 450
#include "rows.glsl"
#include "vectors.glsl"

const uint WHOLE = 0, MEASURE = 1, APPLY = 2;
layout(constant_id = 3) const uint PASS = WHOLE;
layout(constant_id = 4) const bool CENTER = false;
layout(constant_id = 5) const uint ROW_THREADS = 64;
layout(constant_id = 6) const uint VECTORS = 4;  // that an invocation holds
layout(constant_id = 7) const uint row_vectors = 0;
layout(constant_id = 8) const uint X_FORMAT = FORMAT_FP32;
layout(constant_id = 9) const uint WEIGHT_FORMAT = FORMAT_NONE;
layout(constant_id = 10) const uint BIAS_FORMAT = FORMAT_NONE;

#include "moments.glsl"

layout(push_constant) uniform Parameters {
    ROW_SIZES;
    ROW_STRIDES(x);
    ROW_STRIDES(weight);
    ROW_STRIDES(bias);
    ROW_STRIDES(result);
    ROW_STRIDES(moments);
    ROW_STRIDES(measured);
    uint row_vectors;
    float eps;
} p;

VECTOR_INPUT(0, x, X_FORMAT)
VECTOR_INPUT(1, weight, WEIGHT_FORMAT)
VECTOR_INPUT(2, bias, BIAS_FORMAT)
VECTOR_OUTPUT(3, result, X_FORMAT)
layout(binding = 4) readonly buffer Given { Moments moments[]; };  // for APPLY
layout(binding = 5) writeonly buffer Measured { Moments measured[]; };

float values[VECTORS * WIDTH];

#define EACH_VALUE(v, i) REPEAT(v, VECTORS) REPEAT(i, WIDTH)
#define VALUE(v, i) values[(v) * WIDTH + (i)]

// Whether this invocation's vector `v` is in the row. The compiler can answer the first test.
bool in_row(uint v) {
    uint lane = gl_LocalInvocationID.x % ROW_THREADS;
    return (v + 1) * ROW_THREADS <= psc(row_vectors) || v * ROW_THREADS + lane < psc(row_vectors);
}

// A vector past the row's end reads the first, so that no load waits for a branch.
uint column_of(uint v) { return in_row(v) ? (v * ROW_THREADS + gl_LocalInvocationID.x % ROW_THREADS) * WIDTH : 0; }

void multiply_by_weight(uint start) {
    REPEAT(v, VECTORS) {
        mat2x4 vector = load_weight(start + column_of(v));
        REPEAT(i, WIDTH) VALUE(v, i) *= ELEMENT(vector, i);
    }
}

void main() {
    bool is_real = invocation() / ROW_THREADS < p.row_count;  // the others repeat the last row, to reach the barriers
    uvec3 at = row_coordinates(min(invocation() / ROW_THREADS, p.row_count - 1), p.size1, p.size2);
    REPEAT(v, VECTORS) {
        mat2x4 vector = load_x(ROW_START(x, at) + column_of(v));
        REPEAT(i, WIDTH) VALUE(v, i) = ELEMENT(vector, i);
    }

    Moments row = Moments(psc(row_vectors) * WIDTH, 0, 0, 0);
    if (PASS == APPLY) {
        row = moments[ROW_START(moments, at) / 4];
    } else if (CENTER) {
        float sum = 0;
        EACH_VALUE(v, i) sum += in_row(v) ? VALUE(v, i) : 0;
        row.rough_mean = row_sum(vec2(sum, 0)).x / row.count;
    }
    vec2 sums = vec2(0);
    EACH_VALUE(v, i) {
        if (CENTER) VALUE(v, i) = minus(VALUE(v, i), row.rough_mean);
        float deviation = in_row(v) ? VALUE(v, i) : 0;
        sums += vec2(CENTER ? deviation : 0, deviation * deviation);
    }
    // RMSNorm's weights need not wait for the sum, so their loads overlap those of x.
    if (!CENTER && WEIGHT_FORMAT != FORMAT_NONE) multiply_by_weight(ROW_START(weight, at));
    if (PASS != APPLY) row = row_moments(row.count, row.rough_mean, sums);
    if (PASS == MEASURE) {
        if (is_real && invocation() % ROW_THREADS == 0) measured[ROW_START(measured, at) / 4] = row;
        return;
    }

    float scale = inversesqrt(row.variance + p.eps);
    EACH_VALUE(v, i) VALUE(v, i) = (CENTER ? minus(VALUE(v, i), row.correction) : VALUE(v, i)) * scale;
    if (CENTER && WEIGHT_FORMAT != FORMAT_NONE) multiply_by_weight(ROW_START(weight, at));
    if (BIAS_FORMAT != FORMAT_NONE) {
        REPEAT(v, VECTORS) {
            mat2x4 vector = load_bias(ROW_START(bias, at) + column_of(v));
            REPEAT(i, WIDTH) VALUE(v, i) += ELEMENT(vector, i);
        }
    }
    if (!is_real) return;
    REPEAT(v, VECTORS) {
        mat2x4 vector = mat2x4(0);
        REPEAT(i, WIDTH) ELEMENT(vector, i) = VALUE(v, i);
        if (in_row(v)) store_result(ROW_START(result, at) + column_of(v), vector);
    }
}
