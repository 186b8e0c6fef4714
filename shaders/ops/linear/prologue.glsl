// What may be done to x on its way into a product: it is multiplied by an RMSNorm's weight, and by an activation of
// `gate`. The norm's other factor is the same for a whole token, so the caller sums the squares of x as it loads them,
// and applies `norm_factor` to its results. Include activations.glsl first.
//
// The push constants have norm_offset, gate_offset, gate_stride, inverse_depth and eps.
#include "sigmoid.glsl"

const uint SILU = 0, GELU_TANH = 1;
layout(constant_id = PROLOGUE_ID) const uint NORM_FORMAT = FORMAT_NONE;
layout(constant_id = PROLOGUE_ID + 1) const uint GATE_FORMAT = FORMAT_NONE;
layout(constant_id = PROLOGUE_ID + 2) const uint ACTIVATION = SILU;
const bool HAS_NORM = NORM_FORMAT != FORMAT_NONE;

layout(binding = PROLOGUE_BINDING) readonly buffer Norm { vec4 norm[]; };
layout(binding = PROLOGUE_BINDING) readonly buffer NormPairs { uvec2 norm_pairs[]; };
layout(binding = PROLOGUE_BINDING + 1) readonly buffer Gate { vec4 gate[]; };
layout(binding = PROLOGUE_BINDING + 1) readonly buffer GatePairs { uvec2 gate_pairs[]; };

// Four columns of x, as the product is to take them. The squares of the plain x are added to `squares`.
vec4 load_input(uint token, uint first_column, inout float squares) {
    vec4 values = load_vec4(token, first_column);
    if (HAS_NORM) {
        uint at = (p.norm_offset + first_column) / 4;
        squares += dot(values, values);
        values *= NORM_FORMAT == FORMAT_FP32 ? norm[at] : unpack_quad(NORM_FORMAT, norm_pairs[at]);
    }
    if (GATE_FORMAT != FORMAT_NONE) {
        uint at = (p.gate_offset + min(token, p.tokens - 1) * p.gate_stride + first_column) / 4;
        vec4 gates = GATE_FORMAT == FORMAT_FP32 ? gate[at] : unpack_quad(GATE_FORMAT, gate_pairs[at]);
        values *= sigmoid_weighted(gates, ACTIVATION == GELU_TANH);
    }
    return values;
}

float norm_factor(float squares) { return HAS_NORM ? inversesqrt(squares * p.inverse_depth + p.eps) : 1; }
