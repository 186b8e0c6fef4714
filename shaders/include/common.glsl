// What every shader uses.
#ifndef VKATTN_COMMON
#define VKATTN_COMMON
#extension GL_EXT_control_flow_attributes : require

// A size is a specialization constant, or the push constant of the same name where that is 0 (ncnn's rule).
// The push-constant block is named p.
#define psc(size) (size == 0 ? p.size : size)

// An unrolled loop, so that the arrays that it indexes stay in registers.
#define REPEAT(i, count) [[unroll]] for (uint i = 0; i < (count); i++)

// A macro, so that it also works in the sizes of arrays.
#define CEIL_DIV(value, divisor) (((value) + (divisor) - 1) / (divisor))

#endif
