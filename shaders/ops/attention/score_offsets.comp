// What a row's scores lack when the keys are stored less a reference key: scale × q·reference.
// Rows are problem.glsl's, and `offsets` is dense. Grid: (workgroups over the rows, KV heads, items).
#version 450
#include "common.glsl"
#include "elements.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint HEAD_DIM = 128;
layout(constant_id = 2) const uint GROUP = 1;
layout(constant_id = 3) const uint QUERY_FORMAT = FORMAT_FP16;

layout(binding = 0) readonly buffer Query { uint query[]; };
layout(binding = 1) readonly buffer Reference { float reference[]; };
layout(binding = 2) writeonly buffer Offsets { float offsets[]; };

layout(push_constant) uniform Sizes {
    uint query_offset, query_batch, query_head, query_row;
    uint reference_offset, reference_batch, reference_head;
    uint rows;
    float scale;
} p;

void store_offset(uint item, uint kv_head, uint row) {
    uint query_start = p.query_offset + item * p.query_batch + (kv_head * GROUP + row % GROUP) * p.query_head +
                       row / GROUP * p.query_row;
    uint reference_start = p.reference_offset + item * p.reference_batch + kv_head * p.reference_head;
    float product = 0;
    for (uint first = 0; first < HEAD_DIM; first += 16) {
        REPEAT(i, 16) if (HEAD_DIM % 16 == 0 || first + i < HEAD_DIM) {
            uint at = query_start + first + i;
            product += LOAD_ELEMENT(query, QUERY_FORMAT, at) * reference[reference_start + first + i];
        }
    }
    offsets[(item * gl_NumWorkGroups.y + kv_head) * p.rows + row] = product * p.scale;
}

void main() {
    for (uint row = gl_GlobalInvocationID.x; row < p.rows; row += gl_NumWorkGroups.x * gl_WorkGroupSize.x) {
        store_offset(gl_WorkGroupID.z, gl_WorkGroupID.y, row);
    }
}
