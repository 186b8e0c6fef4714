// The rotation of RoPE, accurate to fp32 at every int32 position. An fp32 angle is not: at position 131,072 it is
// already off by up to 0.008. So a frequency is a `rate`, the fraction of a turn per position in 64-bit fixed point
// (low word, high word), and integer products drop the whole turns by wrapping.
#ifndef VKATTN_ROTARY
#define VKATTN_ROTARY

// The first 256 bits of 1/(2π) behind the point, most significant first, after 96 bits in front of it.
const uint INVERSE_TWO_PI[11] = uint[](
    0, 0, 0, 0x28BE60DBu, 0x9391054Au, 0x7F09D5F4u, 0x7D4D3770u, 0x36D8A566u, 0x4F10E410u, 0x7F9458EAu, 0xF7AEF158u);

uint inverse_two_pi_bits(uint first) {
    uint word = first / 32, shift = first % 32;
    return INVERSE_TWO_PI[word] << shift | INVERSE_TWO_PI[word + 1] >> 1 >> (31 - shift);
}

// The rate of a frequency in radians per position, by Payne and Hanek's reduction: the frequency is a 24-bit integer
// times a power of two, and only 96 bits of 1/(2π), chosen by that power, reach the fraction that is kept.
uvec2 rate_of(float frequency) {
    uint bits = floatBitsToUint(frequency), exponent = (bits >> 23) & 255u, mantissa = (bits & 0x7FFFFFu) | 0x800000u;
    if (exponent < 54) return uvec2(0);  // it would not turn by 2^-40 at any position
    uint first = exponent - 54, from_low, from_middle, middle, unused, carry;
    umulExtended(mantissa, inverse_two_pi_bits(first + 64), from_low, unused);
    umulExtended(mantissa, inverse_two_pi_bits(first + 32), from_middle, middle);
    uint low = uaddCarry(middle, from_low, carry);
    uvec2 rate = uvec2(low, mantissa * inverse_two_pi_bits(first) + from_middle + carry);
    return frequency < 0 ? ~rate : rate;
}

// The cosine and the sine of position × rate turns. Vulkan allows its own to be off by 2^-11, so these are Taylor
// series, around the nearest quarter turn.
vec2 rotation(int position, uvec2 rate) {
    uint from_low, unused;
    umulExtended(uint(position), rate.x, from_low, unused);
    uint turn = uint(position) * rate.y + from_low - (position < 0 ? rate.x : 0);  // in units of 2^-32
    uint quarter = (turn + (1u << 29)) >> 30;
    float angle = float(int(turn - (quarter << 30))) * (6.283185307179586 / 4294967296.0), square = angle * angle;
    float cosine = 1 + square * (-1.0 / 2 + square * (1.0 / 24 + square * (-1.0 / 720 + square * (1.0 / 40320))));
    float sine = 1 + square * (-1.0 / 6 + square * (1.0 / 120 + square * (-1.0 / 5040 + square * (1.0 / 362880))));
    vec2 turned = (quarter & 1u) == 0 ? vec2(cosine, sine * angle) : vec2(-sine * angle, cosine);
    return quarter < 2 ? turned : -turned;
}

vec2 rotate(vec2 pair, vec2 by) { return vec2(pair.x * by.x - pair.y * by.y, pair.x * by.y + pair.y * by.x); }

#endif
