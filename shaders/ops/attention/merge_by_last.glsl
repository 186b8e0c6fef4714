// Saves the dispatch of merge.comp: the last split of a KV head to finish merges them all, in a fixed order.
// No workgroup waits for another. It is for one block and one slice, and no LSE, whose binding holds the exchange.
// The including shader defines split_quad and merged_stats, which give the workgroup's own partial result.

const uint MOST_HEADS = 256;
// Counts are 0 between dispatches (exchange.py). The records are result.glsl's, by item, KV head, row and split.
layout(binding = 1) queuefamilycoherent buffer Exchange {
    uint finished_splits[MOST_HEADS];
    vec4 exchanged_records[];
};

const uint ROW_QUADS = RECORD_VALUES / 4;
const uint SPLITS_IN_FLIGHT = 16;
shared bool finished_last;

uint record_at(uint head, uint row) { return (head * end_row + row) * gl_NumWorkGroups.x * (RECORD / 4); }

void merge_quad(uint head, uint r, uint quad) {
    uint splits = gl_NumWorkGroups.x;
    vec4 total = vec4(0);
    vec2 stats = vec2(LOWEST, 0);  // row_max and row_sum
    for (uint first = 0; first < splits; first += SPLITS_IN_FLIGHT) {
        vec4 split_acc[SPLITS_IN_FLIGHT];
        vec2 split_stats[SPLITS_IN_FLIGHT];
        REPEAT(i, SPLITS_IN_FLIGHT) {
            uint at = record_at(head, r) + min(first + i, splits - 1) * (RECORD / 4);
            split_acc[i] = exchanged_records[at + quad];
            split_stats[i] = exchanged_records[at + ROW_QUADS].xy;
        }
        float new_max = stats.x;
        REPEAT(i, SPLITS_IN_FLIGHT) new_max = max(new_max, split_stats[i].x);
        float rescale = prob_of(stats.x, new_max);
        total *= rescale;
        stats = vec2(new_max, stats.y * rescale);
        REPEAT(i, SPLITS_IN_FLIGHT) {
            bool counts = first + i < splits && split_stats[i].y != 0;  // a split with no keys may hold any values
            float prob = counts ? prob_of(split_stats[i].x, new_max) : 0;
            total += mix(vec4(0), split_acc[i], bvec4(counts)) * prob;
            stats.y += split_stats[i].y * prob;
        }
    }
    Row row = row_at(r);
    store_quad(row_start(row), 4 * quad, total, finish_row(row, row_start(row), stats.x, stats.y, false));
}

void merge_by_last() {
    uint head = item * gl_NumWorkGroups.y + kv_head;
    for (uint i = gl_LocalInvocationID.x; i < end_row * ROW_QUADS; i += THREADS) {
        uint row = i / ROW_QUADS, quad = i % ROW_QUADS, at = record_at(head, row) + split * (RECORD / 4);
        exchanged_records[at + quad] = split_quad(row, quad);
        if (quad == 0) exchanged_records[at + ROW_QUADS].xy = merged_stats(row);
    }
    const int storage = gl_StorageSemanticsBuffer | gl_StorageSemanticsShared;
    controlBarrier(gl_ScopeWorkgroup, gl_ScopeWorkgroup, storage, gl_SemanticsAcquireRelease);
    if (gl_LocalInvocationID.x == 0) {
        uint before = atomicAdd(finished_splits[head], 1u, gl_ScopeQueueFamily, storage, gl_SemanticsAcquireRelease);
        finished_last = before == gl_NumWorkGroups.x - 1;
        if (finished_last) finished_splits[head] = 0;
    }
    controlBarrier(gl_ScopeWorkgroup, gl_ScopeWorkgroup, storage, gl_SemanticsAcquireRelease);
    if (finished_last) {
        for (uint i = gl_LocalInvocationID.x; i < end_row * ROW_QUADS; i += THREADS) {
            merge_quad(head, i / ROW_QUADS, i % ROW_QUADS);
        }
    }
}
