// Weighted values, after ncnn's multiheadattention_qkv_cross: context[h,d,i] = Σ_j probs[h,i,j] · v[h,d,j].
//
// FROM_PACK packs probs along the queries, and TO_PACK packs v and context along the depth. Each is 1 or 4.
// An invocation makes FROM_PACK texels of context, and the grid is (N, M, B).
#version 450
#include "access.glsl"
#include "common.glsl"
#include "packs.glsl"

layout(local_size_x = SIDE, local_size_y = SIDE) in;

layout(constant_id = 0) const int M = 0;  // queries / FROM_PACK
layout(constant_id = 1) const int N = 0;  // depth / TO_PACK
layout(constant_id = 2) const int K = 0;  // keys
layout(constant_id = 3) const int B = 0;  // heads

layout(push_constant) uniform Sizes {
    int M;
    int N;
    int K;
    int B;
} p;

FROM_INPUT(0, probs);
TO_INPUT(1, v);
TO_OUTPUT(2, context);

from_afp probs_at(int head, int row, int key) {
    return from_afp(from_load(probs, ivec3(key, head * psc(M) + row, 0), ivec2(psc(K), 0)));
}

to_afp v_at(int head, int depth, int key) {
    return to_afp(to_load(v, ivec3(key, head * psc(N) + depth, 0), ivec2(psc(K), 0)));
}

#if FROM_PACK == 4 && TO_PACK == 4

#define Sums afpmat4  // a query in each column

shared afpvec4 probs_tile[SIDE][SIDE];  // [row][key]
shared afpvec4 v_tile[SIDE][SIDE];      // [key][depth]

// Out-of-range invocations load zeros, and must still reach every barrier.
Sums weighted_values(int head, int row, int depth) {
    ivec2 local = ivec2(gl_LocalInvocationID.xy);
    Sums sums = Sums(0);
    for (int first = 0; first < psc(K); first += SIDE) {
        ivec2 key = first + local;
        probs_tile[local.y][local.x] = row < psc(M) && key.x < psc(K) ? probs_at(head, row, key.x) : afpvec4(0);
        v_tile[local.y][local.x] = depth < psc(N) && key.y < psc(K) ? v_at(head, depth, key.y) : afpvec4(0);
        barrier();
        Sums tile = Sums(0);
        ALONG_TILE(j) tile += outerProduct(v_tile[j][local.x], probs_tile[local.y][j]);
        sums += tile;
        barrier();
    }
    return sums;
}

#else

#if FROM_PACK == 4
#define Sums afpvec4  // a query in each component
#else
#define Sums to_afp
#endif

Sums weighted_values(int head, int row, int depth) {
    Sums sums = Sums(0);
    if (row >= psc(M) || depth >= psc(N)) return sums;
    for (int key = 0; key < psc(K); key++) sums += probs_at(head, row, key) * v_at(head, depth, key);
    return sums;
}

#endif

void main() {
    int depth = int(gl_GlobalInvocationID.x), row = int(gl_GlobalInvocationID.y), head = int(gl_WorkGroupID.z);
    if (head >= psc(B)) return;
    Sums sums = weighted_values(head, row, depth);
    if (row >= psc(M) || depth >= psc(N)) return;

    ivec3 at = ivec3(row * FROM_PACK, head * psc(N) + depth, 0);
    ivec2 size = ivec2(psc(M) * FROM_PACK, 0);
#if FROM_PACK == 4
    for (int i = 0; i < 4; i++) to_store(context, at + ivec3(i, 0, 0), size, to_float(sums[i]));
#else
    to_store(context, at, size, to_float(sums));
#endif
}
