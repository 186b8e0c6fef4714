// Rotary position embedding. A row is one head of one token. In one step an invocation turns WIDTH pairs, which are two
// vectors, or copies one vector of the channels behind the pairs.
#version 450
#include "rotary.glsl"
#include "rows.glsl"
#include "vectors.glsl"

layout(constant_id = 3) const uint X_FORMAT = FORMAT_FP32;
layout(constant_id = 4) const uint FREQUENCY_FORMAT = FORMAT_NONE;  // with none they are rates already, of two words
layout(constant_id = 5) const bool INTERLEAVED = false;

layout(push_constant) uniform Parameters {
    ROW_SIZES;
    ROW_STRIDES(x);
    ROW_STRIDES(positions);
    ROW_STRIDES(result);
    uint frequencies_offset, pairs, steps;
} p;

VECTOR_INPUT(0, x, X_FORMAT)
layout(binding = 1) readonly buffer Positions { int positions[]; };
layout(binding = 2) readonly buffer Frequencies { uint frequencies[]; };
layout(binding = 2) readonly buffer FrequencyQuads { uvec4 frequency_quads[]; };
VECTOR_OUTPUT(3, result, X_FORMAT)

uvec2 rate_of_pair(uint first, uint i) {
    if (FREQUENCY_FORMAT != FORMAT_NONE) {
        uint index = p.frequencies_offset + first + i;
        return rate_of(LOAD_ELEMENT(frequencies, FREQUENCY_FORMAT, index));
    }
    uvec4 two = frequency_quads[p.frequencies_offset / 4 + first / 2 + i / 2];
    return (WIDTH == 1 ? first : i) % 2 == 0 ? two.xy : two.zw;
}

void turn_pairs(uint first, int position, uint from, uint to) {
    uvec2 columns = INTERLEAVED ? 2 * first + uvec2(0, WIDTH) : first + uvec2(0, p.pairs);
    mat2x4 low = load_x(from + columns.x), high = load_x(from + columns.y);
    float values[2 * WIDTH];
    REPEAT(i, WIDTH) {
        values[i] = ELEMENT(low, i);
        values[WIDTH + i] = ELEMENT(high, i);
    }
    REPEAT(i, WIDTH) {
        uint a = INTERLEAVED ? 2 * i : i, b = INTERLEAVED ? 2 * i + 1 : WIDTH + i;
        vec2 pair = rotate(vec2(values[a], values[b]), rotation(position, rate_of_pair(first, i)));
        values[a] = pair.x;
        values[b] = pair.y;
    }
    REPEAT(i, WIDTH) {
        ELEMENT(low, i) = values[i];
        ELEMENT(high, i) = values[WIDTH + i];
    }
    store_result(to + columns.x, low);
    store_result(to + columns.y, high);
}

void main() {
    uint row = invocation() / p.row_threads;
    if (row >= p.row_count) return;
    uvec3 at = row_coordinates(row, p.size1, p.size2);
    uint from = ROW_START(x, at), to = ROW_START(result, at);
    int position = positions[ROW_START(positions, at)];
    [[dont_unroll]] for (uint step = invocation() % p.row_threads; step < p.steps; step += p.row_threads) {
        uint first = step * WIDTH;
        if (first < p.pairs) turn_pairs(first, position, from, to);
        else store_result_bits(to + p.pairs + first, load_x_bits(from + p.pairs + first));
    }
}
