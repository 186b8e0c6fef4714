#define NEGATIVE_INFINITY uintBitsToFloat(0xFF800000u)

// A mask of -inf hides a key whatever its logit is, even NaN.
float masked(float logit, float addend) { return addend == NEGATIVE_INFINITY ? addend : logit + addend; }
vec4 masked(vec4 logit, vec4 addend) { return mix(logit + addend, addend, equal(addend, vec4(NEGATIVE_INFINITY))); }
