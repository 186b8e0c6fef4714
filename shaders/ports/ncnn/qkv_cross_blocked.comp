// qkv_cross_pack4 in fp32, in larger workgroups. It may take only the first K of v's columns.
// The grid is (channels, queries, heads), in blocks.
#version 450
#include "access.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 64;

layout(push_constant) uniform Sizes {
    int M, N, K;  // as in qkv_cross.comp
    int slots;    // the width of v
} p;

INPUT4(0, probs);
INPUT4(1, v);
OUTPUT4(2, context);

#define BLOCKING_ID 1
#define ROWS_FORMAT FORMAT_FP32
#define COLUMNS_FORMAT FORMAT_FP32
const bool ROWS_ALONG_TERMS = true, COLUMNS_ALONG_TERMS = true, LONG_SUMS = true;
#include "blocks.glsl"

int row_of(uint quad) { return int(gl_WorkGroupID.y * ROW_QUADS + quad); }

int depth_of(uint quad) { return int(gl_WorkGroupID.x * COLUMN_QUADS + quad); }

uvec4 fetch_rows(uint key, uint quad) {
    ivec3 at = ivec3(key, gl_WorkGroupID.z * p.M + min(row_of(quad), p.M - 1), 0);
    return floatBitsToUint(load4(probs, at, ivec2(p.K, 0)));
}

uvec4 fetch_columns(uint key, uint quad) {
    ivec3 at = ivec3(key, gl_WorkGroupID.z * p.N + min(depth_of(quad), p.N - 1), 0);
    return floatBitsToUint(load4(v, at, ivec2(p.slots, 0)));
}

void main() {
    multiply_block(p.K);
    REPEAT(i, TILES_DOWN) REPEAT(j, TILES_ACROSS) {
        int row = row_of(row_quad(i)), depth = depth_of(column_quad(j));
        if (row < p.M && depth < p.N) REPEAT(r, 4) {
            ivec3 at = ivec3(row * 4 + r, gl_WorkGroupID.z * p.N + depth, 0);
            store4(context, at, ivec2(p.M * 4, 0), tiles[i * TILES_ACROSS + j][r]);
        }
    }
}
