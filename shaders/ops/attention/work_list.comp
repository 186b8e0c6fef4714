// Writes the work list (work_list.glsl) from the sequences' lengths. Long sequences are split among more workgroups
// than short ones, and the longest pieces of work go first. Whatever the lengths hold, no entry leads out of bounds,
// and no two sequences share a query. Grid: one workgroup.
#version 450
#include "common.glsl"

const uint THREADS = 128;
layout(local_size_x = 128) in;

const uint KEY_STARTS = 1, KV_LENS = 2, Q_OFFSETS = 4, POSITION = 8;
layout(push_constant) uniform Problem {
    uint q_starts_offset, key_starts_offset, kv_lens_offset, q_offsets_offset;
    uint given;  // which of the above
    uint items;
    int all_queries, all_keys;
    int first_query, queries;  // the part of Q that this list is for
    int shortest, longest;     // only sequences with so many queries are listed
    int position, window_left, window_right;
    uint group, block_rows, tile_keys;
    uint fewest_splits;
    uint workgroups, fewest_tiles;  // the work is shared out among about so many, if each gets so much. 0 is no sharing
    uint block_entries, merge_entries;
} p;

layout(binding = 0) coherent buffer List { uint list[]; };
layout(binding = 1) readonly buffer QStarts { int q_starts[]; };
layout(binding = 2) readonly buffer KeyStarts { int key_starts[]; };
layout(binding = 3) readonly buffer KvLens { int kv_lens[]; };
layout(binding = 4) readonly buffer QOffsets { int q_offsets[]; };

uint work_word(uint index) { return list[index]; }
#include "work_list.glsl"

const int MAX_POSITION = 1 << 29;
// Behind each sequence's words, this shader keeps its first entry of either kind.
const uint STRIDE = SEQUENCE_WORDS + 2;
const uint BLOCK_ENTRIES = 0, MERGE_ENTRIES = 1;

bool is_given(uint what) { return (p.given & what) != 0; }

// The queries before the first item and after the last are two more sequences, with no keys, so that they get zeros.
uint sequence_count() { return p.items + 2; }
uint address_of(uint index) { return 2 * (p.block_entries + p.merge_entries) + index * STRIDE; }

int stated_end(uint index) {
    return index > p.items ? p.all_queries : clamp(q_starts[p.q_starts_offset + index], 0, p.all_queries);
}

// `start` is where the sequences before it end, and is moved to its own end. It has no splits or numbers yet.
Sequence read_sequence(uint index, inout int start) {
    bool is_item = index >= 1 && index <= p.items;
    uint item = clamp(index, 1, p.items) - 1;
    int first = start;
    start = max(start, stated_end(index));
    int queries = start - first;

    int first_key = 0, keys = p.all_keys;
    if (is_given(KEY_STARTS)) {
        first_key = clamp(key_starts[p.key_starts_offset + item], 0, p.all_keys);
        keys = clamp(key_starts[p.key_starts_offset + item + 1], first_key, p.all_keys) - first_key;
    }
    if (is_given(KV_LENS)) keys = clamp(kv_lens[p.kv_lens_offset + item], 0, keys);
    int position = is_given(POSITION) ? p.position : keys - queries;
    if (is_given(Q_OFFSETS)) position = clamp(q_offsets[p.q_offsets_offset + item], -MAX_POSITION, MAX_POSITION);

    int origin = p.first_query - first;
    int listed = queries >= p.shortest && queries <= p.longest ? queries : 0;
    return Sequence(item, uint(clamp(-origin, 0, p.queries)), uint(clamp(listed - origin, 0, p.queries)), origin,
                    position + origin, first_key, is_item ? keys : 0, 1, 0, 0);
}

uint blocks_of(Sequence sequence) {
    return CEIL_DIV((sequence.end_query - sequence.first_query) * p.group, p.block_rows);
}

// About how many tiles of keys a block sees.
uint tiles_of(Sequence sequence, uint block) {
    uint row = sequence.first_query * p.group + block * p.block_rows;
    int first = sequence.position + int(row / p.group);
    int last = sequence.position + int(min((row + p.block_rows - 1) / p.group, sequence.end_query - 1));
    int keys = min(last + p.window_right + 1, sequence.keys) - min(max(first - p.window_left, 0), sequence.keys);
    return CEIL_DIV(uint(clamp(keys, 0, sequence.keys)), p.tile_keys);
}

uint most_tiles(Sequence sequence) {
    return blocks_of(sequence) == 0 ? 0 : tiles_of(sequence, blocks_of(sequence) - 1);
}

uint splits_of(Sequence sequence, uint share) {
    return max(p.fewest_splits, p.workgroups == 0 ? 1 : most_tiles(sequence) / share);
}

// Its blocks, partial results, and entries of either kind.
uvec4 sizes_of(Sequence sequence) {
    uint blocks = blocks_of(sequence), queries = sequence.end_query - sequence.first_query;
    return uvec4(blocks, queries * sequence.splits, blocks * sequence.splits, queries);
}

const uint TEAM = 8;
shared uvec4 values[THREADS], team_totals[THREADS / TEAM];
uvec4 total;  // of the last scan

uvec4 combine(uvec4 a, uvec4 b, bool maximum) { return maximum ? max(a, b) : a + b; }

// The sum, or the maximum, of what the invocations before this one pass: first within teams, and then across them.
uvec4 scan(uvec4 own, bool maximum) {
    uint thread = gl_LocalInvocationID.x;
    uvec4 before = total = uvec4(0);
    values[thread] = own;
    barrier();
    REPEAT(i, TEAM - 1) if (i < thread % TEAM) before = combine(before, values[thread / TEAM * TEAM + i], maximum);
    if (thread % TEAM == TEAM - 1) team_totals[thread / TEAM] = combine(before, own, maximum);
    barrier();
    REPEAT(team, THREADS / TEAM) {
        if (team == thread / TEAM) before = combine(before, total, maximum);
        total = combine(total, team_totals[team], maximum);
    }
    return before;
}

// Each invocation takes a run of adjacent sequences.
uint run_length() { return CEIL_DIV(sequence_count(), THREADS); }
shared uvec2 first_entries[THREADS];  // of each run

// Returns the numbers of real entries of both kinds.
uvec2 write_sequences() {
    uint first = gl_LocalInvocationID.x * run_length(), end = min(first + run_length(), sequence_count());
    int start = 0;
    for (uint index = first; index < end; index++) start = max(start, stated_end(index));
    int run_start = int(scan(uvec4(start), true).x);

    uint share = 1;
    if (p.workgroups != 0) {
        uint tiles = 0;
        start = run_start;
        for (uint index = first; index < end; index++) {
            Sequence sequence = read_sequence(index, start);
            tiles += blocks_of(sequence) * most_tiles(sequence);
        }
        scan(uvec4(tiles), false);
        share = max(CEIL_DIV(total.x, p.workgroups), p.fewest_tiles);
    }

    uvec4 sizes = uvec4(0);
    start = run_start;
    for (uint index = first; index < end; index++) {
        Sequence sequence = read_sequence(index, start);
        sequence.splits = splits_of(sequence, share);
        sizes += sizes_of(sequence);
    }
    uvec4 before = scan(sizes, false);
    first_entries[gl_LocalInvocationID.x] = before.zw;

    start = run_start;
    for (uint index = first; index < end; index++) {
        Sequence sequence = read_sequence(index, start);
        sequence.splits = splits_of(sequence, share);
        uint words[STRIDE] = uint[](sequence.item, sequence.first_query, sequence.end_query, sequence.query_origin,
                                    sequence.position, sequence.first_key, sequence.keys, sequence.splits, before.x,
                                    before.y, before.z, before.w);
        REPEAT(word, STRIDE) list[address_of(index) + word] = words[word];
        before += sizes_of(sequence);
    }
    return total.zw;
}

// Entry `number` of a kind, as counted in the order of the sequences: first which run has it, and then which sequence.
uvec2 find_entry(uint kind, uint number) {
    uint run = 0;
    REPEAT(step, 7) if (first_entries[run + (THREADS / 2 >> step)][kind] <= number) run += THREADS / 2 >> step;
    uint low = run * run_length(), high = min(low + run_length(), sequence_count()), first = first_entries[run][kind];
    while (high - low > 1) {
        uint middle = (low + high) / 2, entry = list[address_of(middle) + SEQUENCE_WORDS + kind];
        if (entry > number) {
            high = middle;
        } else {
            low = middle;
            first = entry;
        }
    }
    return uvec2(address_of(low), number - first);
}

void store_entry(uint place, uvec2 entry) {
    list[2 * place] = entry.x;
    list[2 * place + 1] = entry.y;
}

// A counting sort by the amount of work, in four buckets to an octave. The order within one changes no result.
shared uint buckets[THREADS];

uint bucket_of(uvec2 entry) {
    Sequence sequence = sequence_at(entry.x);
    float tiles = float(1 + tiles_of(sequence, entry.y / sequence.splits) / sequence.splits);
    return THREADS - 1 - ((floatBitsToUint(tiles) - floatBitsToUint(1.0)) >> 21);
}

void main() {
    uint thread = gl_LocalInvocationID.x;
    buckets[thread] = 0;
    uvec2 counts = write_sequences();
    memoryBarrierBuffer();
    barrier();
    uint first_bucket = 0;  // most invocations have only one entry
    for (uint number = thread; number < counts.x; number += THREADS) {
        uint bucket = bucket_of(find_entry(BLOCK_ENTRIES, number));
        if (number == thread) first_bucket = bucket;
        atomicAdd(buckets[bucket], 1);
    }
    barrier();
    buckets[thread] = scan(uvec4(buckets[thread]), false).x;
    barrier();
    for (uint number = thread; number < counts.x; number += THREADS) {
        uvec2 entry = find_entry(BLOCK_ENTRIES, number);
        store_entry(atomicAdd(buckets[number == thread ? first_bucket : bucket_of(entry)], 1), entry);
    }
    for (uint number = counts.x + thread; number < p.block_entries; number += THREADS) store_entry(number, uvec2(0));
    for (uint number = thread; number < p.merge_entries; number += THREADS) {
        store_entry(p.block_entries + number, number < counts.y ? find_entry(MERGE_ENTRIES, number) : uvec2(0));
    }
}
