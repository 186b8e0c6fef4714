// dst[t, r] = sum over c of W[r, c] * activations_t[c, t], for Q5_K weights in ggml's noshuffle form.
// An invocation makes OCTETS times 8 tokens x 4 rows, of a share of the blocks, and dequantizes and sums in fp32.
// Grid: (n / 8 / OCTETS, m / 4), of which a workgroup takes 1 by GROUP_SUMS.
#version 450
#include "common.glsl"
#include "elements.glsl"
#include "texels.glsl"

layout(local_size_x_id = 3) in;
layout(constant_id = 0) const uint m = 0;
layout(constant_id = 1) const uint n = 0;
layout(constant_id = 2) const uint k = 0;
layout(constant_id = 3) const uint THREADS = 64;
layout(constant_id = 4) const uint SHARES = 1;
layout(constant_id = 5) const uint OCTETS = 1;
layout(constant_id = 6) const bool ALIGNED = false;  // 4 divides m
layout(push_constant) uniform Sizes { uint m, n, k, dst_offset; } p;

#include "shares.glsl"

layout(binding = 0) readonly buffer LowBits { uvec2 q[]; };    // uint16 [k / 4, m]
layout(binding = 1) readonly buffer HighBits { uint qh[]; };   // uint8 [k / 8, m]
layout(binding = 2) readonly buffer Scales { uint s[]; };      // uint8 [m, k / 256, 12]
layout(binding = 3) readonly buffer BlockScale { uvec2 d[]; };  // fp16 [k / 256, m]
layout(binding = 4) readonly buffer BlockMin { uvec2 dm[]; };   // fp16 [k / 256, m]
layout(binding = 6) writeonly buffer Result { float dst[]; };

// load_tokens gives 8 adjacent tokens of one column: the elements from 8 * octet on of the flattened [k, padded n].
#ifdef IMAGE
HALF_TEXELS_IN(5, activations_t);

mat2x4 load_tokens(uint octet) {
    return mat2x4(fetch_half_texel(activations_t, 2 * octet), fetch_half_texel(activations_t, 2 * octet + 1));
}
#else
layout(binding = 5) readonly buffer Activations { uvec4 activations_t[]; };

mat2x4 load_tokens(uint octet) {
    uvec4 words = activations_t[octet];
    return mat2x4(unpack_quad(FORMAT_FP16, words.xy), unpack_quad(FORMAT_FP16, words.zw));
}
#endif

// LOAD_HALVES and LOAD_BYTES give the 16- or 8-bit elements `first + rows` of an array whose last axis is m, for this
// invocation's four rows. That is one load if 4 divides m, and otherwise a gather.
#define HALF_AT(quads, i) (quads[(i) / 4][(i) / 2 % 2] >> (i) % 2 * 16)
#define BYTE_AT(words, i) (words[(i) / 4] >> (i) % 4 * 8)
#define GATHER(AT, array, at) uvec4(AT(array, (at).x), AT(array, (at).y), AT(array, (at).z), AT(array, (at).w))
#define LOAD_HALVES(quads, first) \
    (0xFFFFu & (ALIGNED ? quads[((first) + rows.x) / 4].xxyy >> uvec4(0, 16, 0, 16) \
                        : GATHER(HALF_AT, quads, (first) + rows)))
#define LOAD_BYTES(words, first) \
    (0xFFu & (ALIGNED ? uvec4(words[((first) + rows.x) / 4]) >> uvec4(0, 8, 16, 24) \
                      : GATHER(BYTE_AT, words, (first) + rows)))

// Scales are often subnormal, and some devices would flush them.
vec4 widen_scales(uvec4 bits) {
    vec4 normal = unpack_quad(FORMAT_FP16, bits.xz | bits.yw << 16);
    vec4 subnormal = vec4(bits & 0x3FFu) * uintBitsToFloat(0x33800000u | (bits & 0x8000u) << 16);
    return mix(normal, subnormal, equal(bits & 0x7C00u, uvec4(0)));
}

// Four codes, one in each byte, from every other nibble of `low` and every other bit of `high`.
// The product moves bit 2 i to bit 8 i + 4, and its carries reach none of those.
uvec4 alternate_codes(uvec4 low, uvec4 high) {
    return (low & 0x0F0F0F0Fu) | ((high & 0x55u) * 0x410410u & 0x10101010u);
}

void main() {
    uint octet = gl_WorkGroupID.x * OCTETS, first_token = octet * 8;
    uint first_row = (gl_WorkGroupID.y * GROUP_SUMS + own_sum()) * 4;
    bool in_range = first_token < psc(n) && first_row < psc(m);
    uvec4 rows = min(first_row + uvec4(0, 1, 2, 3), psc(m) - 1);  // rows past the end are computed and dropped
    uint blocks = psc(k) / 256, octets = CEIL_DIV(psc(n), 8);

    mat4 sums[2 * OCTETS];  // a column per token
    REPEAT(i, 2 * OCTETS) sums[i] = mat4(0);
    for (uint block = in_range ? own_share() : blocks; block < blocks; block += SHARES) {
        vec4 block_scale = widen_scales(LOAD_HALVES(d, block * psc(m)));
        vec4 block_min = widen_scales(LOAD_HALVES(dm, block * psc(m)));
        uvec4 at = (rows * blocks + block) * 3;
        uvec4 packed[3];
        REPEAT(w, 3) packed[w] = uvec4(s[at.x + w], s[at.y + w], s[at.z + w], s[at.w + w]);

        // Summing each block apart keeps the rounding error of deep products small.
        mat4 block_sums[2 * OCTETS];
        REPEAT(i, 2 * OCTETS) block_sums[i] = mat4(0);
        vec4 scale, minimum;
        [[dont_unroll]] for (uint step = 0; step < 32; step++) {
            uint group = step / 4, column = block * 256 + step * 8, shift = group % 4 * 8;
            uvec4 low = LOAD_HALVES(q, column / 4 * psc(m)) | LOAD_HALVES(q, (column / 4 + 1) * psc(m)) << 16;
            uvec4 high = LOAD_BYTES(qh, column / 8 * psc(m));
            if (step % 4 == 0) {
                uvec4 a = packed[0] >> shift, b = packed[1] >> shift, c = packed[2] >> shift;
                scale = block_scale * vec4(group < 4 ? a & 63u : (c & 15u) | (a >> 2 & 48u));
                minimum = block_min * vec4(group < 4 ? b & 63u : (c >> 4 & 15u) | (b >> 2 & 48u));
            }
            uvec4 codes[2] = {alternate_codes(low, high), alternate_codes(low >> 4, high >> 1)};
            REPEAT(e, 8) {
                vec4 weights = scale * vec4(codes[e % 2] >> e / 2 * 8 & 255u) - minimum;
                REPEAT(o, OCTETS) {
                    mat2x4 tokens = load_tokens((column + e) * octets + min(octet + o, octets - 1));
                    REPEAT(i, 2) block_sums[2 * o + i] += outerProduct(weights, tokens[i]);
                }
            }
        }
        REPEAT(i, 2 * OCTETS) sums[i] += block_sums[i];
    }

    REPEAT(t, 8 * OCTETS) {
        vec4 total = total_of_shares(sums[t / 4][t % 4]);
        uint at = p.dst_offset + (first_token + t) * psc(m) + first_row;
        bool stores = own_share() == 0 && first_token + t < psc(n);
        REPEAT(r, 4) if (stores && first_row + r < psc(m)) dst[at + r] = total[r];
    }
}
