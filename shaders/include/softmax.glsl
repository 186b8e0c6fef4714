// The online softmax. A row keeps `row_max`, and `row_sum`, the sum of its probs: P = exp(score − row_max), not yet
// normalized. `row_max` may lag behind the true maximum, since it only has to keep P in range.
#ifndef VKATTN_SOFTMAX
#define VKATTN_SOFTMAX

const float LOG2_E = 1.44269504;
#define MINUS_INFINITY uintBitsToFloat(0xFF800000u)
#define HIDDEN MINUS_INFINITY
// `row_max` before any key is seen. It is finite, so that a hidden score gives P = 0 and not NaN.
const float LOWEST = -3.402823466e38;

// Subtracts first: scaling a score as low as LOWEST would overflow.
float prob_of(float score, float row_max) { return exp2((score - row_max) * LOG2_E); }

// Some drivers' tanh gives NaN for large values, and the exponential form alone loses digits near 0.
float stable_tanh(float x) {
    float square = x * x;
    float series = 1 + square * (-1.0 / 3 + square * (2.0 / 15 + square * (-17.0 / 315 + square * (62.0 / 2835))));
    float decay = exp2(-2 * LOG2_E * abs(x));
    return abs(x) < 0.25 ? x * series : (x < 0 ? decay - 1 : 1 - decay) / (1 + decay);
}

#endif
