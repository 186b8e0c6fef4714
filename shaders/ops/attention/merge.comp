// Joins a row's partial results over disjoint keys. TEAMS invocations share a quad of columns, each with every
// TEAMS-th part. Grid: (queries × slices of columns, heads, items).
#version 450
#include "common.glsl"

layout(push_constant) uniform Problem {
    uint partials_offset, partials_batch, partials_head, partials_row;
    uint result_offset, result_batch, result_head, result_row;
    uint lse_offset, lse_batch, lse_head;
    uint first_head;
    uint parts;
} p;

#include "result.glsl"

layout(constant_id = 8) const uint TEAMS = 16;
layout(constant_id = 9) const uint AT_ONCE = 4;  // parts that an invocation has in flight
layout(constant_id = 10) const bool FROM_LSE = false;  // the parts are finished results, with their LSE as the top

layout(binding = 3) readonly buffer Partials { vec4 partials[]; };

const uint QUADS = THREADS / TEAMS;
const uint SLICES = CEIL_DIV(VALUE_DIM, QUADS * 4);

shared vec4 team_weighted[THREADS];
shared float team_top[TEAMS], team_sum[TEAMS];

vec4 weighted = vec4(0);
float top = LOWEST, sum = 0;

void raise_top(float new_top) {
    float shrink = weight_of(top, new_top);
    weighted *= shrink;
    sum *= shrink;
    top = new_top;
}

// A part with no keys may hold any values.
void add_part(vec4 part_weighted, float part_top, float part_sum) {
    float weight = weight_of(part_top, top);
    if (part_sum != 0) weighted += part_weighted * weight;
    sum += part_sum * weight;
}

void main() {
    Row row = Row(gl_WorkGroupID.z, gl_WorkGroupID.y, gl_WorkGroupID.x / SLICES);
    uint team = gl_LocalInvocationID.x / QUADS;
    uint quad = gl_WorkGroupID.x % SLICES * QUADS + gl_LocalInvocationID.x % QUADS;
    uint first = (p.partials_offset + row.item * p.partials_batch + row.head * p.partials_head +
                  row.query * p.partials_row) / 4;

    for (uint part = team; part < p.parts; part += TEAMS * AT_ONCE) {
        vec4 values[AT_ONCE];
        vec2 totals[AT_ONCE];
        float new_top = top;
        REPEAT(i, AT_ONCE) {
            uint record = first + min(part + i * TEAMS, p.parts - 1) * (RECORD / 4);
            values[i] = partials[record + min(quad, RECORD_VALUES / 4 - 1)];
            totals[i] = partials[record + RECORD_VALUES / 4].xy;
            if (FROM_LSE) totals[i].y = totals[i].x < LOWEST ? 0 : 1;
            if (part + i * TEAMS >= p.parts) totals[i].y = 0;
            new_top = max(new_top, totals[i].x);
        }
        raise_top(new_top);
        REPEAT(i, AT_ONCE) add_part(values[i], totals[i].x, totals[i].y);
    }

    if (TEAMS > 1) {
        team_weighted[gl_LocalInvocationID.x] = weighted;
        if (gl_LocalInvocationID.x % QUADS == 0) {
            team_top[team] = top;
            team_sum[team] = sum;
        }
        barrier();
        if (team > 0) return;
        float new_top = top;
        REPEAT(other, TEAMS) new_top = max(new_top, team_top[other]);
        raise_top(new_top);
        REPEAT(other, TEAMS) if (other > 0) {
            add_part(team_weighted[other * QUADS + gl_LocalInvocationID.x], team_top[other], team_sum[other]);
        }
    }
    uint start = result_start(row, 0);
    store_quad(start, quad * 4, weighted, finish_row(row, start, top, sum, quad == 0));
}
