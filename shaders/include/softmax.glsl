// The online softmax. A row keeps a reference score `top` and the sum of its keys' weights, exp(score − top).
// `top` is a score that the row has had, but need not be the largest: it only has to keep the weights in range.
#ifndef VKATTN_SOFTMAX
#define VKATTN_SOFTMAX

const float LOG2_E = 1.44269504;
#define MINUS_INFINITY uintBitsToFloat(0xFF800000u)
#define HIDDEN MINUS_INFINITY
// `top` before any key is seen. It is finite, so that a hidden score weighs 0 and not NaN.
const float LOWEST = -3.402823466e38;

// Subtracts first: scaling a score as low as LOWEST would overflow.
float weight_of(float score, float top) { return exp2((score - top) * LOG2_E); }

// Some drivers' tanh gives NaN for large values, and the exponential form alone loses digits near 0.
float careful_tanh(float x) {
    float square = x * x;
    float series = 1 + square * (-1.0 / 3 + square * (2.0 / 15 + square * (-17.0 / 315 + square * (62.0 / 2835))));
    float decay = exp2(-2 * LOG2_E * abs(x));
    return abs(x) < 0.25 ? x * series : (x < 0 ? decay - 1 : 1 - decay) / (1 + decay);
}

#endif
