// qk_cross_pack1to4 in fp32, with an invocation making many texels: one alone reads five numbers for four products.
// It may take only the first N of k's columns. The grid is (keys, queries, heads), in blocks.
#version 450
#include "access.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 64;
layout(constant_id = 1) const bool attn_mask = false;

layout(push_constant) uniform Sizes {
    int M, N, K, attn_mask_dims;  // as in qk_cross.comp
    int slots;                    // the width of k
} p;

INPUT1(0, q);
INPUT1(1, k);
OUTPUT4(2, scores);
INPUT4(3, mask);

#define BLOCKING_ID 2
#define ROWS_FORMAT FORMAT_FP32
#define COLUMNS_FORMAT FORMAT_FP32
const bool ROWS_ALONG_TERMS = false, COLUMNS_ALONG_TERMS = false, LONG_SUMS = false;
#include "blocks.glsl"
#include "masked.glsl"

int row_of(uint quad) { return int(gl_WorkGroupID.y * ROW_QUADS + quad); }

// A quad's keys lie apart, so that neighbouring invocations read and write neighbouring texels.
int key_of(uint quad, uint i) { return int((gl_WorkGroupID.x * 4 + i) * COLUMN_QUADS + quad); }

uvec4 fetch_rows(uint depth, uint quad) {
    ivec3 at = ivec3(min(row_of(quad), p.M - 1) * 4, gl_WorkGroupID.z * p.K + depth, 0);
    vec4 queries;
    REPEAT(i, 4) queries[i] = load1(q, at + ivec3(i, 0, 0), ivec2(p.M * 4, 0));
    return floatBitsToUint(queries);
}

uvec4 fetch_columns(uint depth, uint quad) {
    vec4 keys;
    REPEAT(i, 4) {
        keys[i] = load1(k, ivec3(min(key_of(quad, i), p.N - 1), gl_WorkGroupID.z * p.K + depth, 0), ivec2(p.slots, 0));
    }
    return floatBitsToUint(keys);
}

void main() {
    multiply_block(p.K);
    int head = int(gl_WorkGroupID.z);
    ivec2 size = ivec2(p.N, p.M);
    REPEAT(i, TILES_DOWN) REPEAT(j, TILES_ACROSS) REPEAT(c, 4) {
        int row = row_of(row_quad(i)), key = key_of(column_quad(j), c);
        vec4 score = transpose(tiles[i * TILES_ACROSS + j])[c];
        ivec3 in_mask = ivec3(min(ivec2(key, row), size - 1), p.attn_mask_dims == 3 ? head : 0);
        if (attn_mask) score = masked(score, load4(mask, in_mask, size));
        if (row < p.M && key < p.N) store4(scores, ivec3(key, head * p.M + row, 0), size, score);
    }
}
