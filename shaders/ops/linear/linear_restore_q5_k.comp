// Gives Q5_K rows back as the GGUF blocks that linear_repack.comp took.
// Grid: (blocks in a row / THREADS, rows).
#version 450
#include "common.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 64;

layout(push_constant) uniform Parameters {
    uint weights_offset, blocks_offset;
    uint rows, groups, first_row, first_block;
    uint zero;
} p;

#define LAYOUT_ID 2
#define RUNS 1
#include "runs.glsl"

layout(binding = 1) writeonly buffer Blocks { uint blocks[]; };

void main() {
    uint block = p.first_block + gl_GlobalInvocationID.x, row = gl_WorkGroupID.y;
    if (block * 8 >= p.groups) return;
    uint at = p.blocks_offset + (row * (p.groups / 8) + block) * 44;
    uvec3 scales = uvec3(0);
    uint low[8], high[8];
    REPEAT(w, 8) low[w] = high[w] = 0;
    [[dont_unroll]] for (uint u = 0; u < 8; u++) {
        load_run(0, p.first_row + row, block * 8 + u);
        uvec2 sm = uvec2(run_group_scales[0] >> run_scales_shift[0]) >> uvec2(0, 8) & 63u;  // scale, minimum
        scales |= (u < 4 ? uvec3(sm, 0) : uvec3(sm / 16 * 64, sm.x % 16 + sm.y % 16 * 16)) << (u % 4 * 8);
        REPEAT(w, 8) {
            uint codes = 0;
            REPEAT(i, 4) codes |= uint(centered_code(0, w * 4 + i)) << (i * 8);
            high[w] |= ((codes >> 4) & 0x01010101u) << u;
            codes &= 0x0F0F0F0Fu;
            if (u % 2 == 1) blocks[at + 12 + u / 2 * 8 + w] = low[w] | codes << 4;
            low[w] = codes;
        }
    }
    blocks[at] = run_block_scales[0];
    REPEAT(w, 3) blocks[at + 1 + w] = scales[w];
    REPEAT(w, 8) blocks[at + 4 + w] = high[w];
}
