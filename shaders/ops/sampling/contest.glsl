// The Gumbel-max trick: the token with the greatest logit / temperature + Gumbel noise is a draw from the softmax.
#include "logits.glsl"

struct Candidate {
    uint rank;
    float noise;
    uint token;
};

const Candidate NOBODY = Candidate(NEVER, 0, 0);

// Logits are subtracted before the noise comes in, so that large ones do not round it away. Ties go to the lower token.
Candidate winner_of(Candidate a, Candidate b, float temperature) {
    bool first;
    if (a.rank == b.rank) first = a.noise == b.noise ? a.token < b.token : a.noise > b.noise;
    else if (temperature == 0 || a.rank == NEVER || b.rank == NEVER) first = a.rank > b.rank;
    else first = logit_of(a.rank) - logit_of(b.rank) > temperature * (b.noise - a.noise);
    return Candidate(first ? a.rank : b.rank, first ? a.noise : b.noise, first ? a.token : b.token);
}

shared Candidate contestants[THREADS];

// Only the first invocation gets the result.
Candidate winner_of_workgroup(Candidate own, float temperature) {
    uint thread = gl_LocalInvocationID.x;
    for (uint distance = THREADS / 2; distance > 0; distance /= 2) {
        if (thread >= distance && thread < 2 * distance) contestants[thread] = own;
        barrier();
        if (thread < distance) own = winner_of(own, contestants[thread + distance], temperature);
    }
    return own;
}
