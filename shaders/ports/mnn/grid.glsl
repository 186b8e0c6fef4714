// MNN's 3-D grids, flattened to 1-D, so that the host can split a dispatch wherever a device's limits ask.
// Include it after the push constants, whose first_group is the dispatch's first workgroup.
// A shader whose workgroups vary in size defines THREADS_ID, a free constant id.
#include "common.glsl"

#ifdef THREADS_ID
layout(local_size_x_id = THREADS_ID) in;
layout(constant_id = THREADS_ID) const uint THREADS = 64;
#else
const uint THREADS = 64;
layout(local_size_x = THREADS) in;
#endif

uint workgroup_index() { return p.first_group + gl_WorkGroupID.x; }

uint invocation_index() { return workgroup_index() * THREADS + gl_LocalInvocationID.x; }

// (x, y, z) of a flat index, in a grid that is `width` by `height`. An out-of-range invocation gets a z past the end.
uvec3 grid_coords(uint index, uint width, uint height) {
    return uvec3(index % width, index / width % height, index / width / height);
}

uint quads(uint count) { return CEIL_DIV(count, 4); }

uint padded(uint count) { return quads(count) * 4; }
