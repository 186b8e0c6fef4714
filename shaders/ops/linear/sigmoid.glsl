// SiLU, and GELU in its tanh form. Both are g × sigmoid(u), since (1 + tanh(u / 2)) / 2 is that sigmoid.
#ifndef VKATTN_LINEAR_SIGMOID
#define VKATTN_LINEAR_SIGMOID

vec4 sigmoid_weighted(vec4 g, bool is_gelu) {
    vec4 exponent = is_gelu ? g * (-2.30220820 - 0.102943240 * g * g) : g * -1.44269504;
    return g / (1 + exp2(exponent));
}

#endif
