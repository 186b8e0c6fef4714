// Logits as ranks: unsigned integers in the same order, which compare exactly on every driver.
// The second axis of every grid here runs over the rows.
#ifndef VKATTN_SAMPLING_LOGITS
#define VKATTN_SAMPLING_LOGITS
#include "common.glsl"
#include "elements.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 64;  // a power of two

const uint NEVER = 0;  // the rank of −∞, of NaN, and of what lies past the vocabulary

uint rank_of(float logit) {
    uint bits = floatBitsToUint(logit), magnitude = bits & 0x7FFFFFFFu;
    if (magnitude > 0x7F800000u || bits == 0xFF800000u) return NEVER;
    return bits == magnitude ? 0x80000000u + magnitude : 0x80000000u - magnitude;
}

float logit_of(uint rank) { return uintBitsToFloat(rank >= 0x80000000u ? rank - 0x80000000u : 0u - rank); }

// A token's probability over that of a token of the rank `highest`.
float weight_of(uint rank, uint highest, float temperature) {
    float weight = exp(max((logit_of(rank) - logit_of(highest)) / temperature, -100));
    return rank == NEVER ? 0 : rank == highest ? 1 : weight;
}

// For a shader with the binding `logits`. The load is unconditional, so that several can be in flight.
#define DEFINE_RANK_AT \
    uint rank_at(uint token) { \
        uint at = p.logits_offset + gl_WorkGroupID.y * p.logits_row + min(token, p.vocabulary - 1); \
        uint rank = rank_of(LOAD_ELEMENT(logits, FORMAT, at)); \
        return token < p.vocabulary ? rank : NEVER; \
    }

#endif
