// Joins the moments of up to THREADS segments of a row into those of them all. A workgroup takes one row.
#version 450
#include "rows.glsl"

#define ROW_THREADS THREADS
#include "moments.glsl"

layout(push_constant) uniform Parameters {
    ROW_SIZES;
    ROW_STRIDES(moments);
    ROW_STRIDES(measured);
    uint segments;
} p;

layout(binding = 0) readonly buffer Given { Moments moments[]; };
layout(binding = 1) writeonly buffer Measured { Moments measured[]; };

void main() {
    uint row = invocation() / THREADS, lane = gl_LocalInvocationID.x;
    uvec3 at = row_coordinates(min(row, p.row_count - 1), p.size1, p.size2);
    Moments segment = moments[ROW_START(moments, at) / 4 + min(lane, p.segments - 1)];
    if (lane >= p.segments) segment.count = 0;

    vec2 totals = row_sum(segment.count * vec2(1, segment.rough_mean));
    float rough_mean = totals.y / totals.x;
    float deviation = minus(minus(segment.rough_mean, rough_mean), -segment.correction);
    vec2 sums = lane < p.segments ? segment.count * vec2(deviation, segment.variance + deviation * deviation) : vec2(0);
    Moments joined = row_moments(totals.x, rough_mean, sums);
    if (row < p.row_count && lane == 0) measured[ROW_START(measured, at) / 4] = joined;
}
