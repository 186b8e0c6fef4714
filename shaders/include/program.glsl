// A scalar function spelled as specialization constants, so that a user's function needs no shader compiler. The
// driver unrolls `run_program` and folds every choice in it, which leaves the code that one would have written by hand.
//
// A value is a 32-bit word: a float, an int, or a bool as 0 or 1. Values are numbered: the inputs, then the literals,
// then the result of each step. A step is `operation | a << 8 | b << 16 | c << 24`, where a, b and c number earlier
// values. vkattn/core/expressions/program.py is the host's half of this.
//
// Define PROGRAM_FIRST_ID, the first of the constant ids that this takes, after all of the shader's own. Define
// PROGRAM_ONLY_CONVERTS to leave out float arithmetic, which SwiftShader compiles even if no step uses it.
//
// Define PROGRAM_HAS_TABLES for programs that index arrays, and before the include `uint program_header(uint word)`
// and `uint program_table(uint index)`, which read the header and the words of vkattn/core/expressions/tables.py.
#include "common.glsl"
#include "elements.glsl"
#include "functions.glsl"

const uint MOST_INPUTS = 16, MOST_LITERALS = 48, MOST_STEPS = 128;

const uint OP_ADD = 0, OP_SUBTRACT = 1, OP_MULTIPLY = 2, OP_DIVIDE = 3, OP_FMOD = 4, OP_POWER = 5, OP_MINIMUM = 6,
           OP_MAXIMUM = 7, OP_LESS = 8, OP_LESS_EQUAL = 9, OP_EQUAL = 10, OP_FLOOR = 11, OP_RINT = 12, OP_SQRT = 13,
           OP_EXP2 = 14, OP_LOG = 15, OP_LOG2 = 16, OP_TANH = 17, OP_ERF = 18, OP_SIN = 19, OP_COS = 20,
           OP_INT_ADD = 21, OP_INT_SUBTRACT = 22, OP_INT_MULTIPLY = 23, OP_INT_FLOOR_DIVIDE = 24, OP_INT_POWER = 25,
           OP_INT_LESS = 26, OP_INT_EQUAL = 27, OP_AND = 28, OP_OR = 29, OP_XOR = 30, OP_SHIFT_LEFT = 31,
           OP_SHIFT_RIGHT = 32, OP_SELECT = 33, OP_TO_FLOAT = 34, OP_TO_INT = 35, OP_ROUND_TO_FP16 = 36,
           OP_ROUND_TO_BF16 = 37, OP_INDEX = 38, OP_LOAD = 39;

layout(constant_id = PROGRAM_FIRST_ID) const uint PROGRAM_STEPS = 0;
layout(constant_id = PROGRAM_FIRST_ID + 1) const uint PROGRAM_RESULT = 0;  // the number of the value to return
// A bit for each operation that a step has. The others go at once, so that the driver has little to unroll.
layout(constant_id = PROGRAM_FIRST_ID + 2) const uint PROGRAM_OPS_0 = 0;
layout(constant_id = PROGRAM_FIRST_ID + 3) const uint PROGRAM_OPS_1 = 0;
#define IS(op) ((op < 32 ? PROGRAM_OPS_0 : PROGRAM_OPS_1) >> op % 32 & 1) != 0 && operation == op

#define DECLARE(name, first, i) layout(constant_id = PROGRAM_FIRST_ID + first + i) const uint name##_##i = 0;
#define DECLARE_8(name, first, a, b, c, d, e, f, g, h) \
    DECLARE(name, first, a) DECLARE(name, first, b) DECLARE(name, first, c) DECLARE(name, first, d) \
    DECLARE(name, first, e) DECLARE(name, first, f) DECLARE(name, first, g) DECLARE(name, first, h)
DECLARE_8(LITERAL, 4, 0, 1, 2, 3, 4, 5, 6, 7)
DECLARE_8(LITERAL, 4, 8, 9, 10, 11, 12, 13, 14, 15)
DECLARE_8(LITERAL, 4, 16, 17, 18, 19, 20, 21, 22, 23)
DECLARE_8(LITERAL, 4, 24, 25, 26, 27, 28, 29, 30, 31)
DECLARE_8(LITERAL, 4, 32, 33, 34, 35, 36, 37, 38, 39)
DECLARE_8(LITERAL, 4, 40, 41, 42, 43, 44, 45, 46, 47)
DECLARE_8(STEP, 52, 0, 1, 2, 3, 4, 5, 6, 7)
DECLARE_8(STEP, 52, 8, 9, 10, 11, 12, 13, 14, 15)
DECLARE_8(STEP, 52, 16, 17, 18, 19, 20, 21, 22, 23)
DECLARE_8(STEP, 52, 24, 25, 26, 27, 28, 29, 30, 31)
DECLARE_8(STEP, 52, 32, 33, 34, 35, 36, 37, 38, 39)
DECLARE_8(STEP, 52, 40, 41, 42, 43, 44, 45, 46, 47)
DECLARE_8(STEP, 52, 48, 49, 50, 51, 52, 53, 54, 55)
DECLARE_8(STEP, 52, 56, 57, 58, 59, 60, 61, 62, 63)
DECLARE_8(STEP, 52, 64, 65, 66, 67, 68, 69, 70, 71)
DECLARE_8(STEP, 52, 72, 73, 74, 75, 76, 77, 78, 79)
DECLARE_8(STEP, 52, 80, 81, 82, 83, 84, 85, 86, 87)
DECLARE_8(STEP, 52, 88, 89, 90, 91, 92, 93, 94, 95)
DECLARE_8(STEP, 52, 96, 97, 98, 99, 100, 101, 102, 103)
DECLARE_8(STEP, 52, 104, 105, 106, 107, 108, 109, 110, 111)
DECLARE_8(STEP, 52, 112, 113, 114, 115, 116, 117, 118, 119)
DECLARE_8(STEP, 52, 120, 121, 122, 123, 124, 125, 126, 127)

uint literals[MOST_LITERALS] = uint[](
    LITERAL_0, LITERAL_1, LITERAL_2, LITERAL_3, LITERAL_4, LITERAL_5, LITERAL_6, LITERAL_7,
    LITERAL_8, LITERAL_9, LITERAL_10, LITERAL_11, LITERAL_12, LITERAL_13, LITERAL_14, LITERAL_15,
    LITERAL_16, LITERAL_17, LITERAL_18, LITERAL_19, LITERAL_20, LITERAL_21, LITERAL_22, LITERAL_23,
    LITERAL_24, LITERAL_25, LITERAL_26, LITERAL_27, LITERAL_28, LITERAL_29, LITERAL_30, LITERAL_31,
    LITERAL_32, LITERAL_33, LITERAL_34, LITERAL_35, LITERAL_36, LITERAL_37, LITERAL_38, LITERAL_39,
    LITERAL_40, LITERAL_41, LITERAL_42, LITERAL_43, LITERAL_44, LITERAL_45, LITERAL_46, LITERAL_47);
uint steps[MOST_STEPS] = uint[](
    STEP_0, STEP_1, STEP_2, STEP_3, STEP_4, STEP_5, STEP_6, STEP_7,
    STEP_8, STEP_9, STEP_10, STEP_11, STEP_12, STEP_13, STEP_14, STEP_15,
    STEP_16, STEP_17, STEP_18, STEP_19, STEP_20, STEP_21, STEP_22, STEP_23,
    STEP_24, STEP_25, STEP_26, STEP_27, STEP_28, STEP_29, STEP_30, STEP_31,
    STEP_32, STEP_33, STEP_34, STEP_35, STEP_36, STEP_37, STEP_38, STEP_39,
    STEP_40, STEP_41, STEP_42, STEP_43, STEP_44, STEP_45, STEP_46, STEP_47,
    STEP_48, STEP_49, STEP_50, STEP_51, STEP_52, STEP_53, STEP_54, STEP_55,
    STEP_56, STEP_57, STEP_58, STEP_59, STEP_60, STEP_61, STEP_62, STEP_63,
    STEP_64, STEP_65, STEP_66, STEP_67, STEP_68, STEP_69, STEP_70, STEP_71,
    STEP_72, STEP_73, STEP_74, STEP_75, STEP_76, STEP_77, STEP_78, STEP_79,
    STEP_80, STEP_81, STEP_82, STEP_83, STEP_84, STEP_85, STEP_86, STEP_87,
    STEP_88, STEP_89, STEP_90, STEP_91, STEP_92, STEP_93, STEP_94, STEP_95,
    STEP_96, STEP_97, STEP_98, STEP_99, STEP_100, STEP_101, STEP_102, STEP_103,
    STEP_104, STEP_105, STEP_106, STEP_107, STEP_108, STEP_109, STEP_110, STEP_111,
    STEP_112, STEP_113, STEP_114, STEP_115, STEP_116, STEP_117, STEP_118, STEP_119,
    STEP_120, STEP_121, STEP_122, STEP_123, STEP_124, STEP_125, STEP_126, STEP_127);

// What a step calls has no real loop, no switch and no early return, which compilers turn into loops too: a driver
// does not unroll a loop that holds another, and the program would then be interpreted.
float float_result(uint operation, float x, float y) {
    precise float sum = x + y, difference = x - y, product = x * y;
    return IS(OP_ADD) ? sum
         : IS(OP_SUBTRACT) ? difference
         : IS(OP_MULTIPLY) ? product
         : IS(OP_DIVIDE) ? divide(x, y)
         : IS(OP_FMOD) ? truncated_remainder(x, y)
         : IS(OP_POWER) ? power(x, y)
         : IS(OP_MINIMUM) ? (is_nan(x) ? x : is_nan(y) ? y : min(x, y))
         : IS(OP_MAXIMUM) ? (is_nan(x) ? x : is_nan(y) ? y : max(x, y))
         : IS(OP_FLOOR) ? floor(x)
         : IS(OP_RINT) ? roundEven(x)
         : IS(OP_SQRT) ? square_root(x)
         : IS(OP_EXP2) ? power_of_two(x)
         : IS(OP_LOG) ? logarithm(x, 1, 0.693147181)
         : IS(OP_LOG2) ? logarithm(x, 1.44269504, 1)
         : IS(OP_TANH) ? stable_tanh(x)
         : IS(OP_ERF) ? error_function(x)
         : IS(OP_SIN) ? sine(x)
         : IS(OP_COS) ? cosine(x)
         : IS(OP_ROUND_TO_FP16) ? unpack_pair(FORMAT_FP16, fp16_bits(x)).x
         : IS(OP_ROUND_TO_BF16) ? unpack_pair(FORMAT_BF16, bf16_bits(x)).x
         : 0;
}

uint result_of(uint operation, uint a, uint b, uint c) {
    float x = uintBitsToFloat(a), y = uintBitsToFloat(b);
    bool ordered = max(magnitude_bits(x), magnitude_bits(y)) <= INFINITY_BITS;
    return IS(OP_LESS) ? uint(ordered && x < y)
         : IS(OP_LESS_EQUAL) ? uint(ordered && x <= y)
         : IS(OP_EQUAL) ? uint(ordered && (a == b || (a | b) << 1 == 0))
         : IS(OP_INT_ADD) ? a + b
         : IS(OP_INT_SUBTRACT) ? a - b
         : IS(OP_INT_MULTIPLY) ? a * b
         : IS(OP_INT_FLOOR_DIVIDE) ? uint(floor_divide(int(a), int(b)))
         : IS(OP_INT_POWER) ? uint(integer_power(int(a), int(b)))
         : IS(OP_INT_LESS) ? uint(int(a) < int(b))
         : IS(OP_INT_EQUAL) ? uint(a == b)
         : IS(OP_AND) ? a & b
         : IS(OP_OR) ? a | b
         : IS(OP_XOR) ? a ^ b
         : IS(OP_SHIFT_LEFT) ? (b < 32 ? a << (b & 31u) : 0)
         : IS(OP_SHIFT_RIGHT) ? uint(int(a) >> min(b, 31u))
         : IS(OP_SELECT) ? (a != 0 ? b : c)
         : IS(OP_TO_FLOAT) ? floatBitsToUint(float(int(a)))
         : IS(OP_TO_INT) ? (is_nan(x) ? 0 : x >= 2147483648.0 ? ~SIGN_BIT : uint(int(max(x, -2147483648.0))))
#ifdef PROGRAM_ONLY_CONVERTS
         : 0;
#else
         : floatBitsToUint(float_result(operation, x, y));
#endif
}

#ifdef PROGRAM_HAS_TABLES
// One more axis of an offset in C order. A negative index counts from the end, and one outside the axis is clamped.
uint indexed(uint offset, int index, uint size) {
    return offset * size + uint(clamp(index < 0 ? index + int(size) : index, 0, int(size) - 1));
}

// The last field of these steps is the number of a header word: the size of the axis, or the start of the table.
uint result_with_tables(uint step, uint a, uint b, uint c) {
    uint operation = step & 255;
    return IS(OP_INDEX) ? indexed(a, int(b), program_header(step >> 24))
         : IS(OP_LOAD) ? program_table(program_header(step >> 16 & 255) + a)
         : result_of(operation, a, b, c);
}
#endif

uint run_program(uint inputs[MOST_INPUTS]) {
    const uint first_result = MOST_INPUTS + MOST_LITERALS;
    uint values[first_result + PROGRAM_STEPS];
    REPEAT(i, MOST_INPUTS) values[i] = inputs[i];
    REPEAT(i, MOST_LITERALS) values[MOST_INPUTS + i] = literals[i];
    REPEAT(i, PROGRAM_STEPS) {
        uint step = steps[i];
        values[first_result + i] =
#ifdef PROGRAM_HAS_TABLES
            result_with_tables(step, values[step >> 8 & 255], values[step >> 16 & 255], values[step >> 24]);
#else
            result_of(step & 255, values[step >> 8 & 255], values[step >> 16 & 255], values[step >> 24]);
#endif
    }
    return values[PROGRAM_RESULT];
}
