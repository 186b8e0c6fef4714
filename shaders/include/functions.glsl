// Elementary functions that are good to a few ulps over all of fp32, with IEEE's results for 0, ∞ and NaN.
// Vulkan promises far less of the built-in ones: for sin and cos, only 11 bits, and only from −π to π.
#ifndef VKATTN_FUNCTIONS
#define VKATTN_FUNCTIONS
#include "common.glsl"
#include "softcap.glsl"

const uint SIGN_BIT = 0x80000000u, INFINITY_BITS = 0x7F800000u;
#define INFINITE uintBitsToFloat(INFINITY_BITS)
#define NOT_A_NUMBER uintBitsToFloat(0x7FC00000u)

// These go by the bits, since a driver may assume that no float is NaN or infinite.
uint magnitude_bits(float x) { return floatBitsToUint(x) & ~SIGN_BIT; }
bool is_nan(float x) { return magnitude_bits(x) > INFINITY_BITS; }
bool is_finite(float x) { return magnitude_bits(x) < INFINITY_BITS; }
float with_sign_of(float x, float y) { return uintBitsToFloat(magnitude_bits(x) | (floatBitsToUint(y) & SIGN_BIT)); }

// A GPU multiplies by an approximate reciprocal. One Newton step makes a quotient such as 6 / 3 exact. That
// needs a fused fma, which a CPU driver may lack; but its division is exact already, and the step then adds 0.
float divide(float a, float b) {
    precise float shrink = abs(b) > 1e37 ? 0.0625 : 1;  // or the reciprocal would be flushed to 0
    precise float dividend = a * shrink, divisor = b * shrink;
    precise float inverse = 1 / divisor, rough = dividend / divisor;
    precise float refined = fma(fma(-rough, divisor, dividend), inverse, rough);
    return mix(rough, with_sign_of(refined, rough), is_finite(refined));
}

// Likewise, so that the root of a square is exact.
float square_root(float x) {
    precise float rough = sqrt(x);
    precise float refined = fma(fma(-rough, rough, x), 0.5 / rough, rough);
    return x < 0 ? NOT_A_NUMBER : is_finite(refined) ? refined : rough;
}

// C's fmod, exactly: long division of the mantissas, 8 bits at a time.
float truncated_remainder(float a, float b) {
    uint top = magnitude_bits(a), bottom = magnitude_bits(b);
    uint divisor = (bottom & 0x7FFFFFu) | 0x800000u, rest = (top & 0x7FFFFFu) | 0x800000u;
    int shift = int(top >> 23) - int(bottom >> 23);
    REPEAT(i, 2) rest = (rest << clamp(shift - 8 * int(i), 0, 8)) % divisor;
    if (shift > 16) REPEAT(i, 30) rest = (rest << clamp(shift - 16 - 8 * int(i), 0, 8)) % divisor;
    precise float fraction = float(rest) * (1.0 / 0x800000);
    precise float remainder = fraction * uintBitsToFloat(bottom & INFINITY_BITS);
    bool undefined = top >= INFINITY_BITS || bottom > INFINITY_BITS || bottom < 0x800000u;
    return undefined ? NOT_A_NUMBER : top < bottom ? a : with_sign_of(remainder, a);
}

float power_of_two(float x) { return mix(mix(exp2(x), INFINITE, x >= 128), x, is_nan(x)); }

// x = 2^y.y × a mantissa from 1/√2 to √2, whose logarithm is y.x: 2 atanh((m − 1) / (m + 1)), as a series.
vec2 split_logarithm(float x) {
    int exponent = (floatBitsToInt(x) - 0x3F3504F3) >> 23;
    float mantissa = intBitsToFloat(floatBitsToInt(x) - (exponent << 23));
    float s = (mantissa - 1) / (mantissa + 1), square = s * s;
    float series = 2 + square * (2.0 / 3 + square * (2.0 / 5 + square * (2.0 / 7 + square * (2.0 / 9))));
    return vec2(s * series, exponent);
}

// The logarithm in the base whose logarithms of e and of 2 are given. Subnormals count as 0.
float logarithm(float x, float of_e, float of_two) {
    vec2 parts = split_logarithm(x);
    float result = fma(parts.x, of_e, parts.y * of_two);
    return magnitude_bits(x) < 0x800000u ? -INFINITE : x < 0 ? NOT_A_NUMBER : is_finite(x) ? result : x;
}

float power(float x, float y) {
    bool whole = floor(y) == y, odd = whole && abs(y) < 16777216 && (int(y) & 1) != 0;
    float magnitude = power_of_two(y * logarithm(abs(x), 1.44269504, 1));
    if (magnitude_bits(y) == 0 || (abs(x) == 1 && !is_nan(y))) magnitude = 1;
    return x == 1 ? 1 : x < 0 && is_finite(x) && !whole ? NOT_A_NUMBER : odd ? with_sign_of(magnitude, x) : magnitude;
}

// Word `index` of 1 / 2π in fixed point, after one word of zeros.
uint inverse_tau_word(int index) {
    return index == 1 ? 0x28BE60DBu : index == 2 ? 0x9391054Au : index == 3 ? 0x7F09D5F4u :
           index == 4 ? 0x7D4D3770u : index == 5 ? 0x36D8A566u : index == 6 ? 0x4F10E410u : 0u;
}

// sin(|x| + quarters × π/2). The angle is reduced as Payne and Hanek do: the mantissa times the 64 bits of 1 / 2π that
// its exponent selects is the fraction of a turn, to within 1e-11 radians.
float shifted_sine(float x, uint quarters) {
    uint bits = magnitude_bits(x), mantissa = (bits & 0x7FFFFFu) | 0x800000u;
    int first_bit = max(int(bits >> 23) - 118, 0), word = first_bit >> 5, shift = first_bit & 31;
    uvec3 words = uvec3(inverse_tau_word(word), inverse_tau_word(word + 1), inverse_tau_word(word + 2));
    uvec2 window = (words.xy << shift) | (words.yz >> 1 >> (31 - shift));
    uint high, low;
    umulExtended(mantissa, window.y, high, low);
    high += mantissa * window.x;

    uint nearest = (high + 0x20000000u) >> 30;
    float angle = (float(int(high - (nearest << 30))) + float(low) / 4294967296.0) * (6.28318531 / 4294967296.0);
    if (abs(x) < 0.78) {
        angle = abs(x);
        nearest = 0;
    }
    uint quadrant = nearest + quarters;
    float s = angle * angle;
    float sine = angle + angle * s * (-1.0 / 6 + s * (1.0 / 120 + s * (-1.0 / 5040 + s * (1.0 / 362880))));
    float cosine = 1 + s * (-0.5 + s * (1.0 / 24 + s * (-1.0 / 720 + s * (1.0 / 40320))));
    float result = (quadrant & 1u) == 0 ? sine : cosine;
    return !is_finite(x) ? NOT_A_NUMBER : (quadrant & 2u) == 0 ? result : -result;
}

float sine(float x) { return uintBitsToFloat(floatBitsToUint(shifted_sine(x, 0)) ^ (floatBitsToUint(x) & SIGN_BIT)); }
float cosine(float x) { return shifted_sine(x, 1); }

// Taylor's series near 0. Beyond, formula 7.1.26 of Abramowitz and Stegun, which is off by 1.5e-7 at most.
float error_function(float x) {
    float s = x * x, t = 1 / (1 + 0.3275911 * min(abs(x), 10));
    float near = x * 1.12837917 * (1 + s * (-1.0 / 3 + s * (0.1 + s * (-1.0 / 42 + s * (1.0 / 216 - s / 1320)))));
    float tail = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    return is_nan(x) ? x : s < 0.25 ? near : with_sign_of(1 - tail * exp2(-1.44269504 * s), x);
}

// Python's //, with NumPy's 0 for a divisor of 0. GLSL leaves negative operands undefined.
int floor_divide(int a, int b) {
    uint top = a < 0 ? 0u - uint(a) : uint(a), bottom = b < 0 ? 0u - uint(b) : uint(b);
    uint quotient = top / max(bottom, 1u);
    if ((a < 0) != (b < 0)) quotient = 0u - quotient - uint(quotient * bottom != top);
    return b == 0 ? 0 : int(quotient);
}

// It wraps around. A negative exponent gives the result rounded toward 0.
int integer_power(int base, int exponent) {
    bool vanishes = exponent < 0 && base != 1 && base != -1;
    int result = 1;
    REPEAT(bit, 31) {
        result *= (exponent >> bit & 1) != 0 ? base : 1;
        base *= base;
    }
    return vanishes ? 0 : result;
}

#endif
