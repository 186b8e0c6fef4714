#ifndef VKATTN_SOFTCAP
#define VKATTN_SOFTCAP

// cap × tanh(score / cap), for any cap from 2⁻¹²⁰ up.
//
// Some drivers' tanh gives NaN for large values, and the exponential form loses digits near 0. There the score itself
// is scaled by a series, which stays right when score / cap underflows. The quotient is taken four times too large, as
// the reciprocal of the largest caps would be flushed to 0.
float softcapped(float score, float cap) {
    precise float quarter_cap = cap / 4;
    precise float x4 = score * (1 / quarter_cap);
    const float C1 = -1.0 / 3 / 16, C2 = 2.0 / 15 / 256, C3 = -17.0 / 315 / 4096, C4 = 62.0 / 2835 / 65536;
    float square = x4 * x4;
    float series = 1 + square * (C1 + square * (C2 + square * (C3 + square * C4)));
    float decay = exp2(-1.44269504 / 2 * abs(x4));  // exp(−2 |score / cap|)
    // With ?: a driver may branch around the division, which is far slower amid matrix products.
    return mix(mix(cap, -cap, x4 < 0) * ((1 - decay) / (1 + decay)), score * series, abs(x4) < 1);
}

float stable_tanh(float x) { return softcapped(x, 1); }

#endif
