// The mean and the variance of a row that ROW_THREADS adjacent invocations share, by the corrected two-pass algorithm:
// a rough mean is subtracted first, and the mean of what is left corrects it. The two are never added, since one fp32
// number cannot hold a large mean closely enough. The including shader declares ROW_THREADS, a power of two.
#ifndef VKATTN_LAYERS_MOMENTS
#define VKATTN_LAYERS_MOMENTS

struct Moments {
    float count, rough_mean, correction, variance;
};

// A sum takes two steps, of about equal length: each of a row's first SUBTOTALS invocations adds a share of the terms,
// and then all add those subtotals.
const uint SUBTOTALS = ROW_THREADS >= 256 ? 16 : ROW_THREADS >= 64 ? 8 : ROW_THREADS >= 16 ? 4 : 1;

shared vec2 terms[THREADS];
shared vec2 subtotals[THREADS / ROW_THREADS * SUBTOTALS];

// The whole workgroup calls this.
vec2 row_sum(vec2 term) {
    uint thread = gl_LocalInvocationID.x, lane = thread % ROW_THREADS, first = thread / ROW_THREADS * SUBTOTALS;
    terms[thread] = term;
    barrier();
    if (lane < SUBTOTALS) {
        REPEAT(i, ROW_THREADS / SUBTOTALS - 1) term += terms[thread + (i + 1) * SUBTOTALS];
        subtotals[first + lane] = term;
    }
    barrier();
    vec2 total = subtotals[first];
    REPEAT(i, SUBTOTALS - 1) total += subtotals[first + i + 1];
    return total;
}

// A subtraction that the compiler may not regroup with the next.
float minus(float a, float b) {
    precise float difference = a - b;
    return difference;
}

// `sums` are this invocation's, of the deviations from the rough mean and of their squares.
Moments row_moments(float count, float rough_mean, vec2 sums) {
    vec2 means = row_sum(sums) / count;
    float variance = means.y - means.x * means.x;
    return Moments(count, rough_mean, means.x, variance < 0 ? 0 : variance);  // max() may drop a NaN
}

#endif
