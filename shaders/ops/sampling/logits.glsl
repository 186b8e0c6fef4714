// Logits as ranks: unsigned integers in the same order, which compare exactly on every driver.
// The second axis of every grid here runs over the rows.
#ifndef VKATTN_SAMPLING_LOGITS
#define VKATTN_SAMPLING_LOGITS
#include "common.glsl"
#include "elements.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 64;  // a power of two

const uint NEVER = 0;  // the rank of −∞, of NaN, and of what lies past the vocabulary

// These are unrolled many times over, and so have no branch: SwiftShader's compile time grows exponentially with them.
uint rank_of(float logit) {
    uint bits = floatBitsToUint(logit), magnitude = bits & 0x7FFFFFFFu, negative = bits >> 31;
    uint rank = 0x80000000u + magnitude - 2 * negative * magnitude;
    return rank * uint(magnitude + negative <= 0x7F800000u);
}

float logit_of(uint rank) {
    uint positive = rank - 0x80000000u, negative = 0u - rank;
    return uintBitsToFloat(rank >= 0x80000000u ? positive : negative);
}

// A token's probability over that of a token of the rank `highest`.
float weight_of(uint rank, uint highest, float temperature) {
    float weight = exp(max((logit_of(rank) - logit_of(highest)) / temperature, -100));
    return mix(mix(weight, 1.0, rank == highest), 0.0, rank == NEVER);
}

// For a shader with the binding `logits`. The load is unconditional, so that several can be in flight.
#define DEFINE_RANK_AT \
    float element_of(uint word, uint index) { \
        uint bits = word >> (index & 1u) * 16; \
        float narrow = mix(uintBitsToFloat(bits << 16), unpackHalf2x16(bits).x, FORMAT == FORMAT_FP16); \
        return mix(narrow, uintBitsToFloat(word), FORMAT == FORMAT_FP32); \
    } \
    uint rank_at(uint token) { \
        uint at = p.logits_offset + gl_WorkGroupID.y * p.logits_row + min(token, p.vocabulary - 1); \
        return rank_of(element_of(logits[at >> uint(FORMAT != FORMAT_FP32)], at)) * uint(token < p.vocabulary); \
    }

#endif
