// result = program(arrays, scalars), element by element, over views of any strides. The variant `copy` has one array:
// it moves, converts and fills. An invocation takes WIDTH adjacent elements along axis 0, the innermost.
// Grid: (workgroups over those chunks; more of them).
#version 450
#ifndef ARRAYS
#define ARRAYS 7
#endif

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint RANK = 1;
layout(constant_id = 2) const uint WIDTH = 4;
layout(constant_id = 3) const bool RAGGED = false;  // a row's last chunk is not whole
layout(constant_id = 4) const uint ARRAYS_USED = 1;  // the program's other inputs are scalars
layout(constant_id = 5) const uint SCALARS_AT = 1;   // in `words`
layout(constant_id = 6) const bool NATIVE_HALVES = false;  // packHalf2x16 is known to round to nearest

// How an array is stored and walked. The masks have a bit for each axis.
struct View {
    uint format;
    bool in_chunks;   // it is dense along axis 0, and its chunks are aligned, so one access takes a chunk
    uint strided;     // the axes with a stride in `words`. It is broadcast along any other
    uint reversed;    // the axes that it runs along backwards
    uint strides_at;  // in `words`
};
#define DECLARE_VIEW(name, id) \
    layout(constant_id = id) const uint name##_FORMAT = 0; \
    layout(constant_id = id + 1) const bool name##_IN_CHUNKS = false; \
    layout(constant_id = id + 2) const uint name##_STRIDED = 0; \
    layout(constant_id = id + 3) const uint name##_REVERSED = 0; \
    layout(constant_id = id + 4) const uint name##_STRIDES_AT = 0;
#define VIEW(name) View(name##_FORMAT, name##_IN_CHUNKS, name##_STRIDED, name##_REVERSED, name##_STRIDES_AT)

#if ARRAYS == 1
#define EACH_ARRAY(DO) DO(0)
#define PROGRAM_FIRST_ID 17
#define PROGRAM_ONLY_CONVERTS
#else
#define EACH_ARRAY(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6)
#define PROGRAM_FIRST_ID 47
#endif
#include "program.glsl"

const uint MOST_AXES = 8;
// This is moved unchanged. So are FORMAT_FP32 and FORMAT_BOOL, which serve any type of their size.
const uint FORMAT_BITS16 = 6;

// `words` holds the size of each axis, then each array's strides, then the scalars.
layout(push_constant) uniform Sizes {
    uint result_offset;
#define OFFSET(i) uint array##i##_offset;
    EACH_ARRAY(OFFSET)
    uint chunks;
    uint word0, word1, word2, word3, word4, word5, word6, word7, word8, word9, word10, word11, word12, word13, word14,
        word15, word16, word17, word18, word19, word20, word21, word22;
} p;
uint words[23];
uint coordinates[MOST_AXES];
uint elements;  // in this invocation's chunk

uint bits_of(View view) { return view.format == FORMAT_FP32 ? 32 : view.format == FORMAT_BOOL ? 8 : 16; }

// The index of element e of this invocation's chunk, from the view's lowest element.
uint index_in(View view, uint e) {
    uint index = view.in_chunks ? coordinates[0] + e : 0;
    REPEAT(axis, RANK) if ((view.strided >> axis & 1) != 0) {
        uint coordinate = coordinates[axis] + (axis == 0 ? e : 0);
        if ((view.reversed >> axis & 1) != 0) coordinate = words[axis] - 1 - coordinate;
        index += coordinate * words[view.strides_at + bitCount(view.strided & ((1u << axis) - 1))];
    }
    return index;
}

// Element `index` of the elements in `word`, as a value of the program.
uint value_in(View view, uint word, uint index) {
    if (view.format == FORMAT_FP32) return word;
    if (view.format == FORMAT_BOOL) return word >> (index % 4 * 8) & 0xFFu;
    if (view.format == FORMAT_BITS16) return word >> (index % 2 * 16) & 0xFFFFu;
    return floatBitsToUint(element_in(view.format, word, index));
}

uint stored_bits(View view, uint value) {
    if (view.format == FORMAT_FP32) return value;
    if (view.format == FORMAT_BOOL) return value & 0xFFu;
    return view.format == FORMAT_BITS16 ? value & 0xFFFFu : half_bits(view.format, uintBitsToFloat(value));
}

uint operands[ARRAYS][WIDTH];

// A chunk is at most 16 bytes, and buffers are padded to that, so a ragged chunk can be read whole.
#define DECLARE_ARRAY(i) \
    DECLARE_VIEW(ARRAY##i, 12 + 5 * i) \
    layout(binding = 1 + i) readonly buffer Array##i { uint array##i[]; }; \
    layout(binding = 1 + i) readonly buffer ArrayPairs##i { uvec2 array_pairs##i[]; }; \
    layout(binding = 1 + i) readonly buffer ArrayQuads##i { uvec4 array_quads##i[]; }; \
    void load_array##i() { \
        View view = VIEW(ARRAY##i); \
        uint per_word = 32 / bits_of(view); \
        if (view.in_chunks && WIDTH >= per_word) { \
            uint chunk = (p.array##i##_offset + index_in(view, 0)) / WIDTH; \
            uvec4 loaded = WIDTH == per_word ? uvec4(array##i[chunk]) \
                         : WIDTH == 2 * per_word ? array_pairs##i[chunk].xyxy : array_quads##i[chunk]; \
            REPEAT(e, WIDTH) operands[i][e] = value_in(view, loaded[e / per_word], e); \
        } else { \
            REPEAT(e, WIDTH) { \
                uint index = p.array##i##_offset + index_in(view, RAGGED ? min(e, elements - 1) : e); \
                operands[i][e] = value_in(view, array##i[index / per_word], index); \
            } \
        } \
    }
EACH_ARRAY(DECLARE_ARRAY)

DECLARE_VIEW(RESULT, 7)
layout(binding = 0) buffer Result { uint result[]; };
layout(binding = 0) writeonly buffer ResultPairs { uvec2 result_pairs[]; };
layout(binding = 0) writeonly buffer ResultQuads { uvec4 result_quads[]; };

void store(uint values[WIDTH]) {
    View view = VIEW(RESULT);
    uint bits = bits_of(view), per_word = 32 / bits;
    if (view.in_chunks && WIDTH >= per_word && elements == WIDTH) {
        uvec4 packed = uvec4(0);
        REPEAT(e, WIDTH) packed[e / per_word] |= stored_bits(view, values[e]) << (e % per_word * bits);
        if (NATIVE_HALVES && view.format == FORMAT_FP16) REPEAT(i, WIDTH / 2) {
            packed[i] = packHalf2x16(uintBitsToFloat(uvec2(values[2 * i], values[2 * i + 1])));
        }
        uint chunk = (p.result_offset + index_in(view, 0)) / WIDTH;
        if (WIDTH == per_word) result[chunk] = packed.x;
        else if (WIDTH == 2 * per_word) result_pairs[chunk] = packed.xy;
        else result_quads[chunk] = packed;
        return;
    }
    REPEAT(e, WIDTH) if (e < elements) {
        uint index = p.result_offset + index_in(view, e);
        if (bits == 32) result[index] = values[e];
        else STORE_BITS(result, index / per_word, index % per_word * bits, (1u << bits) - 1,
                        stored_bits(view, values[e]))
    }
}

void main() {
    uint chunk = gl_WorkGroupID.y * gl_NumWorkGroups.x * gl_WorkGroupSize.x + gl_GlobalInvocationID.x;
    if (chunk >= p.chunks) return;
    words = uint[](p.word0, p.word1, p.word2, p.word3, p.word4, p.word5, p.word6, p.word7, p.word8, p.word9, p.word10,
                   p.word11, p.word12, p.word13, p.word14, p.word15, p.word16, p.word17, p.word18, p.word19, p.word20,
                   p.word21, p.word22);
    REPEAT(axis, RANK) {
        uint size = axis == 0 ? CEIL_DIV(words[0], WIDTH) : words[axis];
        coordinates[axis] = axis == RANK - 1 ? chunk : chunk % size;
        chunk /= size;
    }
    coordinates[0] *= WIDTH;
    elements = RAGGED ? min(words[0] - coordinates[0], WIDTH) : WIDTH;

#define LOAD(i) if (i < ARRAYS_USED) load_array##i();
    EACH_ARRAY(LOAD)
    uint values[WIDTH];
    REPEAT(e, WIDTH) {
        uint inputs[MOST_INPUTS];
        REPEAT(i, MOST_INPUTS) {
            inputs[i] = i < ARRAYS_USED ? operands[min(i, ARRAYS - 1)][e]
                                        : words[min(SCALARS_AT + i - ARRAYS_USED, 22)];
        }
        values[e] = run_program(inputs);
    }
    store(values);
}
