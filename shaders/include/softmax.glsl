// The online softmax. A row keeps `row_max`, and `row_sum`, the sum of its probs: P = exp(score − row_max), not yet
// normalized. `row_max` may lag behind the true maximum, since it only has to keep P in range.
#ifndef VKATTN_SOFTMAX
#define VKATTN_SOFTMAX
#include "softcap.glsl"

const float LOG2_E = 1.44269504;
#define MINUS_INFINITY uintBitsToFloat(0xFF800000u)
#define HIDDEN MINUS_INFINITY
// `row_max` before any key is seen. It is finite, so that a hidden score gives P = 0 and not NaN.
const float LOWEST = -3.402823466e38;

// Subtracts first: scaling a score as low as LOWEST would overflow.
float prob_of(float score, float row_max) { return exp2((score - row_max) * LOG2_E); }

// The sum of two terms of a score. It is infinite only if one of them is, since only −∞ may hide a key.
float add_terms(float a, float b) {
    precise float sum = a + b;
    return max(abs(a), abs(b)) <= -LOWEST && abs(sum) > -LOWEST ? (sum < 0 ? LOWEST : -LOWEST) : sum;
}

// An ALiBi slope that no distance makes overflow. At the bound, the nearest key already takes all the probability.
float bounded_slope(float slope) { return abs(slope) > 1e29 ? sign(slope) * 1e29 : slope; }

// Other names, which users' shaders may have.
#define weight_of prob_of
#define careful_tanh stable_tanh

#endif
