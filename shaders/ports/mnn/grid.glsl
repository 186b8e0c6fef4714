// The originals' 3-D grids, laid out in one line, so that the host can cut it wherever a device's limits ask.
// Include it after the push constants, which hold first_group.
#include "common.glsl"

const uint GROUP_SIZE = 64;
layout(local_size_x = GROUP_SIZE) in;

uint group_index() { return p.first_group + gl_WorkGroupID.x; }

uint invocation_index() { return group_index() * GROUP_SIZE + gl_LocalInvocationID.x; }

// Place `index` of a grid that is `width` by `height`. A surplus invocation has a z past the end.
uvec3 grid_place(uint index, uint width, uint height) {
    return uvec3(index % width, index / width % height, index / width / height);
}

uint quads(uint count) { return CEIL_DIV(count, 4); }

uint padded(uint count) { return quads(count) * 4; }

// The first column and row of this invocation's 4x4 tile, and its plane, where a workgroup takes 32 by 32 elements.
uvec3 gemm_corner(uint columns, uint rows) {
    uvec3 block = grid_place(group_index(), CEIL_DIV(columns, 32), CEIL_DIV(rows, 32));
    return uvec3(block.xy * 32 + grid_place(gl_LocalInvocationID.x, 8, 8).xy * 4, block.z);
}
