// Merges a row's partial results over disjoint keys (split-KV). THREADS_PER_QUAD invocations share a quad, which is
// four columns, and take the partial results in turn. Grid: (queries × slices of columns, heads, items), or
// with a work list (its entries × slices, heads, 1).
#version 450
#include "common.glsl"

layout(push_constant) uniform Problem {
    uint partials_offset, partials_batch, partials_head, partials_row;
    uint result_offset, result_batch, result_head, result_row;
    uint lse_offset, lse_batch, lse_head;
    uint sinks_offset;
    uint list_offset, first_entry;
    uint partial_count;  // with a work list or dealt splits, of each split
} p;

#include "result.glsl"

layout(constant_id = 8) const uint THREADS_PER_QUAD = 16;
layout(constant_id = 9) const uint PARTIALS_IN_FLIGHT = 4;
layout(constant_id = 10) const bool FROM_LSE = false;  // they are finished results, with their LSE as row_max
layout(constant_id = 11) const bool IS_LISTED = false;
layout(constant_id = 12) const bool IS_DEALT = false;  // `partials_batch` leads from entry to entry: see dealing.glsl

layout(binding = 2) readonly buffer Sinks { float sinks[]; };
layout(binding = 3) readonly buffer Partials { uvec4 partials[]; };
layout(binding = 4) readonly buffer List { uint list[]; };

uint work_word(uint index) { return list[p.list_offset + index]; }
#include "work_list.glsl"

float sink_of(Row row) { return sinks[p.sinks_offset + row.head]; }
uint lse_index(Row row) { return row.item * p.lse_batch + row.head * p.lse_head + row.query; }
float true_row_max(Row row, float row_max) { return row_max; }

const uint QUADS = THREADS / THREADS_PER_QUAD;
const uint SLICES = CEIL_DIV(VALUE_DIM, QUADS * 4);

shared vec4 shared_acc[THREADS];
shared float shared_max[THREADS_PER_QUAD], shared_sum[THREADS_PER_QUAD];

vec4 acc = vec4(0);
float row_max = LOWEST, row_sum = 0;

void update_row_max(float new_max) {
    float rescale = prob_of(row_max, new_max);
    acc *= rescale;
    row_sum *= rescale;
    row_max = new_max;
}

// A split with no keys may hold any values.
void add_partial(vec4 partial_acc, float partial_max, float partial_sum) {
    float prob = prob_of(partial_max, row_max);
    if (partial_sum != 0) acc += partial_acc * prob;
    row_sum += partial_sum * prob;
}

void main() {
    Row row = Row(gl_WorkGroupID.z, gl_WorkGroupID.y, gl_WorkGroupID.x / SLICES);
    uint quad_thread = gl_LocalInvocationID.x / QUADS;
    uint quad = gl_WorkGroupID.x % SLICES * QUADS + gl_LocalInvocationID.x % QUADS;
    uint partial_count = p.partial_count, start = row.item * p.partials_batch + row.query * p.partials_row;
    if (IS_LISTED) {
        uvec2 entry = work_entry(p.first_entry + row.query);
        if (entry.x == 0) return;
        Sequence sequence = sequence_at(entry.x);
        row = Row(sequence.item, row.head, sequence.first_query + entry.y);
        partial_count *= sequence.splits;
        start = record_of(sequence, row.query, 0) * p.partials_row;
    }
    uint first = (p.partials_offset + row.head * p.partials_head + start) / 4;
    uvec2 deal = IS_DEALT ? partials[first + RECORD_VALUES / 4].zw : uvec2(1, 0);  // splits, and the second's entry
    partial_count *= deal.x;

    for (uint partial = quad_thread; partial < partial_count; partial += THREADS_PER_QUAD * PARTIALS_IN_FLIGHT) {
        vec4 values[PARTIALS_IN_FLIGHT];
        vec2 stats[PARTIALS_IN_FLIGHT];
        float new_max = row_max;
        REPEAT(i, PARTIALS_IN_FLIGHT) {
            uint index = min(partial + i * THREADS_PER_QUAD, partial_count - 1), record = first + index * (RECORD / 4);
            if (IS_DEALT) {
                uint split = index / p.partial_count, entries_on = split == 0 ? 0 : deal.y + split - 1 - row.item;
                record += entries_on * (p.partials_batch / 4) - split * p.partial_count * (RECORD / 4);
            }
            values[i] = uintBitsToFloat(partials[record + min(quad, RECORD_VALUES / 4 - 1)]);
            stats[i] = uintBitsToFloat(partials[record + RECORD_VALUES / 4].xy);
            if (FROM_LSE) stats[i].y = stats[i].x < LOWEST ? 0 : 1;
            if (partial + i * THREADS_PER_QUAD >= partial_count) stats[i].y = 0;
            new_max = max(new_max, stats[i].x);
        }
        update_row_max(new_max);
        REPEAT(i, PARTIALS_IN_FLIGHT) add_partial(values[i], stats[i].x, stats[i].y);
    }

    if (THREADS_PER_QUAD > 1) {
        shared_acc[gl_LocalInvocationID.x] = acc;
        if (gl_LocalInvocationID.x % QUADS == 0) {
            shared_max[quad_thread] = row_max;
            shared_sum[quad_thread] = row_sum;
        }
        barrier();
        if (quad_thread > 0) return;
        float new_max = row_max;
        REPEAT(other, THREADS_PER_QUAD) new_max = max(new_max, shared_max[other]);
        update_row_max(new_max);
        REPEAT(other, THREADS_PER_QUAD) if (other > 0) {
            add_partial(shared_acc[other * QUADS + gl_LocalInvocationID.x], shared_max[other], shared_sum[other]);
        }
    }
    store_quad(row_start(row), quad * 4, acc, finish_row(row, row_start(row), row_max, row_sum, quad == 0));
}
