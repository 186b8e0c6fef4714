// The transposes of ggml's OpenCL back end: an invocation moves a tile of 4 x 4 elements, a quad at a time.
// Elements move as integers, since a float path may alter the NaN patterns that packed weights contain.
// The including file defines SOURCE_BITS, TARGET_BITS, and ROW_UNIT, to which the rows are padded with zeros.
// Grid: (cols / 4, padded rows / 4).
#include "common.glsl"
#include "elements.glsl"
#include "texels.glsl"

layout(local_size_x = 8, local_size_y = 8) in;
layout(constant_id = 0) const uint rows = 0;
layout(constant_id = 1) const uint cols = 0;
layout(push_constant) uniform Sizes { uint rows, cols; } p;

#if SOURCE_BITS == 32
#define SourceQuad uvec4
#define SOURCE_TEXEL rgba32ui
#elif SOURCE_BITS == 16
#define SourceQuad uvec2
#define SOURCE_TEXEL rgba16ui
#else
#define SourceQuad uint
#define SOURCE_TEXEL rgba8ui
#endif

#if TARGET_BITS == 32
#define TargetQuad uvec4
#define TARGET_TEXEL rgba32ui
#define PACK(quad) (quad)
#elif TARGET_BITS == 16
#define TargetQuad uvec2
#define TARGET_TEXEL rgba16ui
#define PACK(quad) (quad.xz | quad.yw << 16)
#else
#define TargetQuad uint
#define TARGET_TEXEL rgba8ui
#define PACK(quad) (quad.x | quad.y << 8 | quad.z << 16 | quad.w << 24)
#endif

#ifdef IMAGE
TEXELS_IN(0, SOURCE_TEXEL, source);
TEXELS_INOUT(1, TARGET_TEXEL, target);

uvec4 load_source(uint quad) { return fetch_texel(source, quad); }
uvec4 load_target(uint quad) { return imageLoad(target, texel_at(quad)); }
void store_target(uint quad, uvec4 elements) { imageStore(target, texel_at(quad), elements); }
#else
layout(binding = 0) readonly buffer Source { SourceQuad source[]; };
layout(binding = 1) buffer Target { TargetQuad target[]; };

uvec4 unpack(uvec4 words) { return words; }
uvec4 unpack(uvec2 words) { return (words.xxyy >> uvec4(0, 16, 0, 16)) & 0xFFFFu; }
uvec4 unpack(uint word) { return (uvec4(word) >> uvec4(0, 8, 16, 24)) & 0xFFu; }

uvec4 load_source(uint quad) { return unpack(source[quad]); }
uvec4 load_target(uint quad) { return unpack(target[quad]); }
void store_target(uint quad, uvec4 elements) { target[quad] = PACK(elements); }
#endif

uint convert(uint element) { return SOURCE_BITS == TARGET_BITS ? element : fp16_bits(uintBitsToFloat(element)); }

void move_tile(uint row, uint col, uint padded_rows) {
    uvec4 tile[4];
    REPEAT(i, 4) tile[i] = row + i < psc(rows) ? load_source(((row + i) * psc(cols) + col) / 4) : uvec4(0);
    REPEAT(j, 4) {
        uvec4 column = uvec4(convert(tile[0][j]), convert(tile[1][j]), convert(tile[2][j]), convert(tile[3][j]));
        store_target(((col + j) * padded_rows + row) / 4, column);
    }
}

// Where 4 does not divide the sizes, quads straddle rows. A quad belongs to the tile that holds its first element.
void gather_quad(uint row, uint col, uint padded_rows) {
    uint quad = CEIL_DIV(col * padded_rows + row, 4);
    if (col >= psc(cols) || quad * 4 >= col * padded_rows + min(row + 4, padded_rows)) return;
    uint count = min(4, psc(cols) * padded_rows - quad * 4);
    uvec4 elements = count < 4 ? load_target(quad) : uvec4(0);  // what follows the array keeps its value
    REPEAT(i, 4) {
        uint source_row = (quad * 4 + i) % padded_rows;
        uint index = source_row * psc(cols) + (quad * 4 + i) / padded_rows;
        if (i < count) elements[i] = source_row < psc(rows) ? convert(load_source(index / 4)[index % 4]) : 0;
    }
    store_target(quad, elements);
}

void main() {
    uint col = gl_GlobalInvocationID.x * 4, row = gl_GlobalInvocationID.y * 4;
    uint padded_rows = CEIL_DIV(psc(rows), ROW_UNIT) * ROW_UNIT;
    if (col >= psc(cols) || row >= padded_rows) return;
    if (psc(cols) % 4 == 0 && padded_rows % 4 == 0) move_tile(row, col, padded_rows);
    else for (uint j = 0; j < 4; j++) gather_quad(row, col + j, padded_rows);
}
