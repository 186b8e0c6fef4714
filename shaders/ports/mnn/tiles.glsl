// Reads and writes 4 elements, or a tile of 4 by 4, of a matrix that lies in a buffer.
// Elements outside the matrix read as 0 and are not written, so no kernel needs edge handling of its own.
#include "common.glsl"
#include "elements.glsl"

// A size for psc().
#define SIZE(id, name) layout(constant_id = id) const uint name = 0

// A short loop that the driver unrolls if it sees fit.
// Outside inner loops, forcing it only makes pipelines slow to build.
#define EACH(i, count) for (uint i = 0; i < (count); i++)

struct Matrix {
    uint rows, columns;
    uint first, row_stride;  // in elements
    uint first_column;
    uint quad_stride;  // from 4 columns to the next 4. It is 4, except in MNN's C4 layout, [columns / 4, rows, 4]
    bool aligned;      // a compile-time promise that every access is to one whole, aligned vector
};

// The bits of the elements, row by row.
#define Tile uvec4[4]

// One of the [rows, columns] planes of a dense array.
Matrix plane(uint index, uint rows, uint columns, bool aligned) {
    return Matrix(rows, columns, index * rows * columns, columns, 0, 4, aligned);
}

// The [tokens, depth] matrix of one head of [batch, tokens, heads, depth], or of its C4 form.
// `index` counts the heads of all items.
Matrix head_of(uint index, uint batch, uint tokens, uint heads, uint depth, bool c4) {
    uint row_stride = c4 ? 4 : heads * depth;
    uint first = index / heads * tokens * row_stride;
    return Matrix(tokens, depth, first, row_stride, index % heads * depth, c4 ? batch * tokens * 4 : 4, false);
}

// `count` rows, or columns, from `start` on.
Matrix some_rows(Matrix matrix, uint start, uint count) {
    matrix.first += start * matrix.row_stride;
    matrix.rows = count;
    return matrix;
}

Matrix some_columns(Matrix matrix, uint start, uint count) {
    matrix.first_column += start;
    matrix.columns = count;
    return matrix;
}

const uvec4 IOTA = uvec4(0, 1, 2, 3);  // first + IOTA is four consecutive indices

uvec4 indices(Matrix matrix, uint row, uint column) {
    uvec4 columns = matrix.first_column + column + IOTA;
    return matrix.first + row * matrix.row_stride + (columns >> 2) * matrix.quad_stride + (columns & 3u);
}

// A negative column has wrapped round, and so is outside too.
bvec4 inside(Matrix matrix, uint row, uint column) {
    return lessThan(column + IOTA, uvec4(uint(row < matrix.rows) * matrix.columns));
}

bool is_vector(Matrix matrix, uint row, uint column) {
    bool whole = all(inside(matrix, row, column)), starts_one = (indices(matrix, row, column).x & 3u) == 0;
    bool vector = whole && starts_one;
    return vector || matrix.aligned;
}

// (the vector's index, 1), or (0, 0) outside the matrix. A load is multiplied by the second, to need no branch.
uvec2 vector_at(Matrix matrix, uint row, uint column) {
    return uvec2(indices(matrix, row, column).x >> 2, 1) * uint(inside(matrix, row, column).x);
}

Tile transposed(Tile tile) {
    Tile result;
    REPEAT(i, 4) result[i] = uvec4(tile[0][i], tile[1][i], tile[2][i], tile[3][i]);
    return result;
}

uvec4 split_words(uvec2 words) { return (words.xxyy >> uvec4(0, 16, 0, 16)) & 0xFFFFu; }

vec4 decode(uint format, uvec4 bits) {
    return format == FORMAT_FP32 ? uintBitsToFloat(bits) : unpack_quad(format, bits.xz | (bits.yw << 16));
}

uvec4 encode(uint format, vec4 values) {
    if (format == FORMAT_FP32) return floatBitsToUint(values);
    uvec4 bits;
    if (format == FORMAT_FP16) REPEAT(i, 4) bits[i] = fp16_bits(values[i]);
    else REPEAT(i, 4) bits[i] = bf16_bits(values[i]);
    return bits;
}

#define VIEWS(slot, access, name) \
    layout(binding = slot) access buffer name##_as_words { uint name[]; }; \
    layout(binding = slot) access buffer name##_as_pairs { uvec2 name##_pairs[]; }; \
    layout(binding = slot) access buffer name##_as_quads { uvec4 name##_quads[]; };

// Declares a buffer, with read_<name> and read_tile_<name> for bits, and load_<name> and load_tile_<name> for floats.
// A mat4 holds row i of a tile as its vector i. The loads are for inner loops: they branch only on constants, and
// only once per tile, since SwiftShader takes minutes to build a loop that has hundreds of branches.
// fetch_<name> gives the aligned vector at an element's index, for blocks.glsl.
#define INPUT(slot, name, format) \
    VIEWS(slot, readonly, name) \
    uvec4 gather_##name(Matrix matrix, uint row, uint column) { \
        uint halves = uint(format != FORMAT_FP32); \
        uvec4 live = uvec4(inside(matrix, row, column)), at = indices(matrix, row, column) * live, \
              word = at >> halves; \
        uvec4 words = uvec4(name[word.x], name[word.y], name[word.z], name[word.w]); \
        return ((words >> ((at & halves) * 16)) & (0xFFFFFFFFu >> (halves * 16))) * live; \
    } \
    uvec4 quad_##name(uvec2 at) { return name##_quads[at.x] * at.y; } \
    uvec4 pair_##name(uvec2 at) { return split_words(name##_pairs[at.x] * at.y); } \
    uvec4 fetch_##name(uint index) { \
        return format == FORMAT_FP32 ? name##_quads[index / 4] : uvec4(name##_pairs[index / 4], 0, 0); \
    } \
    uvec4 read_##name(Matrix matrix, uint row, uint column) { \
        uvec2 at = vector_at(matrix, row, column); \
        if (!is_vector(matrix, row, column)) return gather_##name(matrix, row, column); \
        return format == FORMAT_FP32 ? quad_##name(at) : pair_##name(at); \
    } \
    Tile read_tile_##name(Matrix matrix, uint row, uint column) { \
        Tile tile; \
        EACH(i, 4) tile[i] = read_##name(matrix, row + i, column); \
        return tile; \
    } \
    vec4 load_##name(Matrix matrix, uint row, uint column) { \
        return decode(format, gather_##name(matrix, row, column)); \
    } \
    mat4 load_tile_##name(Matrix matrix, uint row, uint column) { \
        Tile tile; \
        if (!matrix.aligned) REPEAT(i, 4) tile[i] = gather_##name(matrix, row + i, column); \
        else if (format == FORMAT_FP32) REPEAT(i, 4) tile[i] = quad_##name(vector_at(matrix, row + i, column)); \
        else REPEAT(i, 4) tile[i] = pair_##name(vector_at(matrix, row + i, column)); \
        mat4 values; \
        if (format == FORMAT_FP32) REPEAT(i, 4) values[i] = decode(FORMAT_FP32, tile[i]); \
        else if (format == FORMAT_FP16) REPEAT(i, 4) values[i] = decode(FORMAT_FP16, tile[i]); \
        else REPEAT(i, 4) values[i] = decode(FORMAT_BF16, tile[i]); \
        return values; \
    }

// Declares a buffer, with write_<name> and write_tile_<name> for bits, and store_<name> for floats.
#define OUTPUT(slot, name, format) \
    VIEWS(slot, , name) \
    void write_##name(Matrix matrix, uint row, uint column, uvec4 bits) { \
        uvec4 at = indices(matrix, row, column); \
        bvec4 live = inside(matrix, row, column); \
        if (!is_vector(matrix, row, column)) { \
            [[dont_unroll]] for (uint left = uint(dot(vec4(live), vec4(1.0))); left > 0; left--) { \
                if (format == FORMAT_FP32) name[at.x] = bits.x; \
                else STORE_BITS(name, at.x >> 1, (at.x & 1u) * 16, 0xFFFFu, bits.x) \
                at = at.yzww, bits = bits.yzww; \
            } \
        } else if (live.x) { \
            if (format == FORMAT_FP32) name##_quads[at.x >> 2] = bits; \
            else name##_pairs[at.x >> 2] = bits.xz | (bits.yw << 16); \
        } \
    } \
    void write_tile_##name(Matrix matrix, uint row, uint column, Tile tile) { \
        EACH(i, 4) write_##name(matrix, row + i, column, tile[i]); \
    } \
    void store_##name(Matrix matrix, uint row, uint column, vec4 values) { \
        write_##name(matrix, row, column, encode(format, values)); \
    }
