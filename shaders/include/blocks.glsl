// A matrix product in fp32, of which a workgroup makes one block and an invocation several tiles of 4 by 4.
// One step of both operands is in shared memory while the next is fetched.
//
// The including shader declares THREADS and these, and defines the two fetch functions:
//   BLOCKING_ID                            the first free constant id
//   ROWS_FORMAT, COLUMNS_FORMAT            of what the functions give
//   ROWS_ALONG_TERMS, COLUMNS_ALONG_TERMS  an operand's terms are adjacent in memory, and not its quads
//   LONG_SUMS                              sum each 256 terms separately, so that rounding errors stay small
#include "common.glsl"
#include "elements.glsl"

layout(constant_id = BLOCKING_ID) const uint ACROSS = 8;  // invocations along the columns
layout(constant_id = BLOCKING_ID + 1) const uint TILES_DOWN = 1;
layout(constant_id = BLOCKING_ID + 2) const uint TILES_ACROSS = 1;
layout(constant_id = BLOCKING_ID + 3) const uint STEP = 8;  // terms

const uint DOWN = THREADS / ACROSS;
const uint ROW_QUADS = DOWN * TILES_DOWN, COLUMN_QUADS = ACROSS * TILES_ACROSS;  // of a block
const uint ROW_FETCHES = STEP * ROW_QUADS / THREADS, COLUMN_FETCHES = STEP * COLUMN_QUADS / THREADS;

// One term of four rows, or columns, of the block, as bits: 16-bit elements fill x and y. The term exists, but the quad
// may lie outside the matrix, and may then hold anything.
uvec4 fetch_rows(uint term, uint quad);
uvec4 fetch_columns(uint term, uint quad);

// The spare vector of each term spreads the terms over the banks.
shared vec4 staged_rows[STEP * (ROW_QUADS + 1)];
shared vec4 staged_columns[STEP * (COLUMN_QUADS + 1)];

uvec4 fetched_rows[ROW_FETCHES], fetched_columns[COLUMN_FETCHES];

// Tile (i, j) is tiles[i * TILES_ACROSS + j], with a row in each vector. It has the quads row_quad(i), column_quad(j).
mat4 tiles[TILES_DOWN * TILES_ACROSS];

uint row_quad(uint i) { return i * DOWN + gl_LocalInvocationIndex / ACROSS; }

uint column_quad(uint j) { return j * ACROSS + gl_LocalInvocationIndex % ACROSS; }

// The (term, quad) of a step that this invocation's fetch number `i` takes.
uvec2 fetch_place(uint i, uint quads, bool along_terms) {
    uint index = i * THREADS + gl_LocalInvocationIndex;
    return along_terms ? uvec2(index % STEP, index / STEP) : uvec2(index / quads, index % quads);
}

void fetch_step(uint first, uint terms) {
    REPEAT(i, ROW_FETCHES) {
        uvec2 at = fetch_place(i, ROW_QUADS, ROWS_ALONG_TERMS);
        fetched_rows[i] = fetch_rows(min(first + at.x, terms - 1), at.y);
    }
    REPEAT(i, COLUMN_FETCHES) {
        uvec2 at = fetch_place(i, COLUMN_QUADS, COLUMNS_ALONG_TERMS);
        fetched_columns[i] = fetch_columns(min(first + at.x, terms - 1), at.y);
    }
}

vec4 widened(uint format, uvec4 bits, bool exists) {
    bits = mix(uvec4(0), bits, bvec4(exists));
    return format == FORMAT_FP32 ? uintBitsToFloat(bits) : unpack_quad(format, bits.xy);
}

void stage_step(uint first, uint terms) {
    REPEAT(i, ROW_FETCHES) {
        uvec2 at = fetch_place(i, ROW_QUADS, ROWS_ALONG_TERMS);
        staged_rows[at.x * (ROW_QUADS + 1) + at.y] = widened(ROWS_FORMAT, fetched_rows[i], first + at.x < terms);
    }
    REPEAT(i, COLUMN_FETCHES) {
        uvec2 at = fetch_place(i, COLUMN_QUADS, COLUMNS_ALONG_TERMS);
        staged_columns[at.x * (COLUMN_QUADS + 1) + at.y] =
            widened(COLUMNS_FORMAT, fetched_columns[i], first + at.x < terms);
    }
}

// Fills `tiles`. Every invocation of the workgroup must call it.
void multiply_block(uint terms) {
    const uint TILES = TILES_DOWN * TILES_ACROSS;
    mat4 sums[TILES];
    REPEAT(i, TILES) tiles[i] = sums[i] = mat4(0);
    fetch_step(0, terms);
    [[dont_unroll]] for (uint first = 0; first < terms; first += STEP) {
        stage_step(first, terms);
        barrier();
        fetch_step(first + STEP, terms);
        REPEAT(term, STEP) REPEAT(i, TILES_DOWN) REPEAT(j, TILES_ACROSS) {
            vec4 rows = staged_rows[term * (ROW_QUADS + 1) + row_quad(i)];
            vec4 columns = staged_columns[term * (COLUMN_QUADS + 1) + column_quad(j)];
            sums[i * TILES_ACROSS + j] += outerProduct(columns, rows);
        }
        barrier();
        if (LONG_SUMS && (first + STEP) % 256 == 0) REPEAT(i, TILES) tiles[i] += sums[i], sums[i] = mat4(0);
    }
    REPEAT(i, TILES) tiles[i] = LONG_SUMS ? tiles[i] + sums[i] : sums[i];
}
