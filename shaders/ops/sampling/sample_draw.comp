// Finds the winner of each workgroup's share of a row. An invocation takes two adjacent tokens at a time.
// Grid: (shares, rows).
#version 450
#include "contest.glsl"

layout(constant_id = 1) const uint FORMAT = FORMAT_FP32;
// A row's words are a seed, a counter, and the seed's high word. With none there is no noise. With all three, the rows
// share them, and differ by their number.
layout(constant_id = 2) const uint SEED_WORDS = 0;
layout(constant_id = 3) const bool HAS_CUTOFFS = false;

layout(binding = 0) readonly buffer Logits { uint logits[]; };
layout(binding = 1) readonly buffer Seeds { uint seeds[]; };
layout(binding = 2) readonly buffer Cutoffs { uint cutoffs[]; };  // each row's lowest rank that may be drawn
layout(binding = 3) writeonly buffer Winners { Candidate winners[]; };

layout(push_constant) uniform Parameters {
    uint logits_offset, logits_row, vocabulary;
    uint seeds_offset, seeds_row, seeds_word, first_row;
    float temperature;
} p;

DEFINE_RANK_AT

// Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
uvec4 philox(uvec4 counter, uvec2 key) {
    REPEAT(round, 10) {
        uvec2 high, low;
        umulExtended(uvec2(0xD2511F53u, 0xCD9E8D57u), counter.xz, high, low);
        counter = uvec4(high.y ^ counter.y ^ key.x, low.y, high.x ^ counter.w ^ key.y, low.x);
        key += uvec2(0x9E3779B9u, 0xBB67AE85u);
    }
    return counter;
}

// −log(−log(1 − u)). Winners have a small u, so it has 64 bits, and there a series stands in for the inner logarithm.
float gumbel(uvec2 bits) {
    const float WORD = 1.0 / 4294967296.0;
    float u = (float(bits.x) + (float(bits.y) + 0.5) * WORD) * WORD;
    float series = u * (1 + u * (1.0 / 2 + u * (1.0 / 3 + u * (1.0 / 4 + u * (1.0 / 5)))));
    return -log(u < 1.0 / 16 ? series : -log((float(~bits.x) + 0.5) * WORD));
}

uint seed_word(uint word) {
    return word < SEED_WORDS ? seeds[p.seeds_offset + gl_WorkGroupID.y * p.seeds_row + word * p.seeds_word] : 0;
}

void main() {
    uint row = gl_WorkGroupID.y, cutoff = HAS_CUTOFFS ? cutoffs[row] : NEVER + 1;
    uvec2 key = uvec2(seed_word(0), seed_word(2));
    uvec2 stream = uvec2(seed_word(1), SEED_WORDS == 3 ? p.first_row + row : 0);
    Candidate best = NOBODY;
    for (uint pair = gl_GlobalInvocationID.x; 2 * pair < p.vocabulary; pair += gl_NumWorkGroups.x * THREADS) {
        uvec2 ranks = uvec2(rank_at(2 * pair), rank_at(2 * pair + 1));
        vec2 noise = vec2(0);
        if (SEED_WORDS > 0 && max(ranks.x, ranks.y) >= cutoff) {
            uvec4 bits = philox(uvec4(pair, stream, 0), key);
            noise = vec2(gumbel(bits.xy), gumbel(bits.zw));
        }
        REPEAT(i, 2) if (ranks[i] >= cutoff) {
            best = winner_of(best, Candidate(ranks[i], noise[i], 2 * pair + i), p.temperature);
        }
    }
    best = winner_of_workgroup(best, p.temperature);
    if (gl_LocalInvocationID.x == 0) winners[row * gl_NumWorkGroups.x + gl_WorkGroupID.x] = best;
}
