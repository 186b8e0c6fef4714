// Attention logits, after ncnn's multiheadattention_qk_cross: scores[h,i,j] = Σ_d q[h,d,i] · k[h,d,j] + mask.
//
// FROM_PACK packs q and k along the depth, and TO_PACK packs scores and mask along the queries. Each is 1 or 4:
// 1 to 4 is qk_cross_pack1to4. An invocation makes one texel of scores, and the grid is (N, M, B).
#version 450
#include "access.glsl"
#include "common.glsl"
#include "packs.glsl"

layout(local_size_x = SIDE, local_size_y = SIDE) in;

layout(constant_id = 0) const int attn_mask = 0;       // 1 adds the mask
layout(constant_id = 1) const int M = 0;               // queries / TO_PACK
layout(constant_id = 2) const int N = 0;               // keys
layout(constant_id = 3) const int K = 0;               // depth / FROM_PACK
layout(constant_id = 4) const int B = 0;               // heads
layout(constant_id = 5) const int attn_mask_dims = 0;  // 2: one mask for all heads; 3: one each

layout(push_constant) uniform Sizes {
    int M;
    int N;
    int K;
    int B;
    int attn_mask_dims;
} p;

FROM_INPUT(0, q);
FROM_INPUT(1, k);
TO_OUTPUT(2, scores);
TO_INPUT(3, mask);

from_afp q_at(int head, int depth, int query) {
    return from_afp(from_load(q, ivec3(query, head * psc(K) + depth, 0), ivec2(psc(M) * TO_PACK, 0)));
}

from_afp k_at(int head, int depth, int key) {
    return from_afp(from_load(k, ivec3(key, head * psc(K) + depth, 0), ivec2(psc(N), 0)));
}

#if FROM_PACK == 4 && TO_PACK == 4

shared afpmat4 q_tile[SIDE][SIDE];  // [row][depth], a query in each column
shared afpvec4 k_tile[SIDE][SIDE];  // [depth][key]

// Out-of-range invocations load zeros, and must still reach every barrier.
afpvec4 logits(int head, int row, int key) {
    ivec2 local = ivec2(gl_LocalInvocationID.xy);
    afpvec4 sum = afpvec4(0);
    for (int first = 0; first < psc(K); first += SIDE) {
        afpmat4 queries = afpmat4(0);
        if (row < psc(M) && first + local.x < psc(K)) {
            REPEAT(i, 4) queries[i] = q_at(head, first + local.x, row * 4 + int(i));
        }
        q_tile[local.y][local.x] = queries;
        k_tile[local.y][local.x] =
            key < psc(N) && first + local.y < psc(K) ? k_at(head, first + local.y, key) : afpvec4(0);
        barrier();
        ALONG_TILE(depth) sum += k_tile[depth][local.x] * q_tile[local.y][depth];
        barrier();
    }
    return sum;
}

#else

to_afp logits(int head, int row, int key) {
    to_afp sum = to_afp(0);
    if (row >= psc(M) || key >= psc(N)) return sum;
    for (int depth = 0; depth < psc(K); depth++) {
#if TO_PACK == 4
        afpvec4 queries;
        REPEAT(i, 4) queries[i] = q_at(head, depth, row * 4 + int(i));
        sum += queries * k_at(head, depth, key);
#else
        sum += dot(q_at(head, depth, row), k_at(head, depth, key));
#endif
    }
    return sum;
}

#endif

#include "masked.glsl"

void main() {
    int key = int(gl_GlobalInvocationID.x), row = int(gl_GlobalInvocationID.y), head = int(gl_WorkGroupID.z);
    if (head >= psc(B)) return;
    to_float score = to_float(logits(head, row, key));
    if (row >= psc(M) || key >= psc(N)) return;

    // The mask comes last and in fp32: a sum that began with it would swallow small terms.
    ivec2 size = ivec2(psc(N), psc(M));
    if (attn_mask == 1) {
        score = masked(score, to_load(mask, ivec3(key, row, psc(attn_mask_dims) == 3 ? head : 0), size));
    }
    to_store(scores, ivec3(key, head * psc(M) + row, 0), size, score);
}
