// MNN's 3-D grids, flattened to 1-D, so that the host can split a dispatch wherever a device's limits ask.
// Include it after the push constants, whose first_group is the dispatch's first workgroup.
#include "common.glsl"

const uint THREADS = 64;
layout(local_size_x = THREADS) in;

uint workgroup_index() { return p.first_group + gl_WorkGroupID.x; }

uint invocation_index() { return workgroup_index() * THREADS + gl_LocalInvocationID.x; }

// (x, y, z) of a flat index, in a grid that is `width` by `height`. An out-of-range invocation gets a z past the end.
uvec3 grid_coords(uint index, uint width, uint height) {
    return uvec3(index % width, index / width % height, index / width / height);
}

uint quads(uint count) { return CEIL_DIV(count, 4); }

uint padded(uint count) { return quads(count) * 4; }

// The first column and row of this invocation's 4x4 tile, and its plane, where a workgroup takes 32 by 32 elements.
uvec3 gemm_tile_origin(uint columns, uint rows) {
    uvec3 block = grid_coords(workgroup_index(), CEIL_DIV(columns, 32), CEIL_DIV(rows, 32));
    return uvec3(block.xy * 32 + grid_coords(gl_LocalInvocationID.x, 8, 8).xy * 4, block.z);
}
