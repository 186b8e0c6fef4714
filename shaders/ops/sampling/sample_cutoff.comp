// Finds the lowest rank of a row that top-k and then top-p keep, by radix selection. Grid: (1, rows).
//
// The same selection among only the buckets' highest tokens (sample_summarize.comp) gives a rank that is no higher.
// Buckets that do not reach it are never read, which for a language model's logits is nearly all of them.
// Probabilities are summed as integers, so that the order of the atomics does not change the result.
#version 450
#include "logits.glsl"

layout(constant_id = 1) const uint FORMAT = FORMAT_FP32;
layout(constant_id = 2) const uint BUCKETS = 2048;  // a power of two, and at least THREADS
layout(constant_id = 3) const uint COPIES = 8;  // of the histogram, so that fewer lanes meet in a bin
layout(constant_id = 4) const bool HAS_TOP_K = true;
layout(constant_id = 5) const bool HAS_TOP_P = true;

layout(binding = 0) readonly buffer Logits { uint logits[]; };
layout(binding = 1) readonly buffer Summaries { uvec2 summaries[]; };
layout(binding = 2) writeonly buffer Cutoffs { uint cutoffs[]; };

layout(push_constant) uniform Parameters {
    uint logits_offset, logits_row, vocabulary, top_k;
    float temperature, top_p;
} p;

DEFINE_RANK_AT

const uint BIN_BITS = 8, BINS = 1 << BIN_BITS, FAN = 16;  // FAN² = BINS
const uint LOADS = 4;  // in flight
const uint OWN_BUCKETS = BUCKETS / THREADS;
const float WHOLE = 1 << 30;  // the integer that stands for a probability of 1

shared uint histogram[BINS * COPIES], bins[BINS], bin_groups[FAN];
shared uint scratch[BUCKETS];  // the invocations' sums of weights, and later the buckets to read
shared float sum_groups[FAN];
shared uint row_highest, open_buckets;

uvec2 own_summaries[OWN_BUCKETS];
uint highest;

// A selection narrows the ranks from `low` to `high` down to the one at which the tokens, taken from the highest
// down, amount to `target`. Each counts 1, or if `unit` is not 0, that times its weight.
struct Selection {
    uint low, high, target;
    float unit;
    uint above, within;  // what the tokens above the range, and those in it, amount to
};

void tally(Selection selection, uint shift, uint rank, uint token) {
    if (rank - selection.low > selection.high - selection.low) return;  // it wraps if it is below
    float dither = float(token * 0x9E3779B9u >> 8) / (1 << 24);  // a long tail must not all round the same way
    uint weighed = uint(weight_of(rank, highest, p.temperature) * selection.unit + dither);
    bool weighs = all(bvec2(HAS_TOP_P, selection.unit != 0));
    uint amount = weighs ? weighed : 1;
    atomicAdd(histogram[((selection.high - rank) >> shift) * COPIES + gl_LocalInvocationID.x % COPIES], amount);
}

void tally_open_buckets(Selection selection, uint shift) {
    uint thread = gl_LocalInvocationID.x, count = open_buckets;
    uint width_bits = min(findMSB(count - 1) + 1, findMSB(THREADS)), width = 1 << width_bits;
    uint stride = (THREADS >> width_bits) * BUCKETS;  // the invocations that are left over share the buckets
    for (uint index = thread & (width - 1); index < count; index += width) {
        uint start = scratch[index] + (thread >> width_bits) * BUCKETS;
        for (uint first = start; first < p.vocabulary; first += LOADS * stride) {
            uint ranks[LOADS];
            REPEAT(i, LOADS) ranks[i] = rank_at(first + i * stride);
            REPEAT(i, LOADS) tally(selection, shift, ranks[i], first + i * stride);
        }
    }
}

// Sums the histogram's copies into `bins` and `bin_groups`, and clears it.
void sum_histogram() {
    uint thread = gl_LocalInvocationID.x;
    barrier();
    for (uint bin = thread; bin < BINS; bin += THREADS) {
        uint sum = 0;
        REPEAT(copy, COPIES) {
            uint at = bin * COPIES + (copy + bin / 4) % COPIES;  // staggered over the banks
            sum += histogram[at];
            histogram[at] = 0;
        }
        bins[bin] = sum;
    }
    barrier();
    for (uint group = thread; group < FAN; group += THREADS) {
        uint sum = 0;
        REPEAT(i, FAN) sum += bins[group * FAN + i];
        bin_groups[group] = sum;
    }
    barrier();
}

// Counts in `passed` the first of FAN amounts that leave `above` short of the target, and adds them to it.
#define PASS_OVER(amounts, first, passed) \
    { \
        uint sum = selection.above; \
        REPEAT(i, FAN) { \
            sum += amounts[(first) + i]; \
            uint is_short = uint(sum < selection.target); \
            selection.above = max(selection.above, sum * is_short); \
            passed += is_short; \
        } \
    }

// A target of 0 stands for top_p of all that is in the range. One that is out of reach leaves `low` as it is.
Selection select(Selection selection, bool among_summaries, uint passes) {
    [[dont_unroll]] for (uint pass = 0; pass < passes; pass++) {
        uint shift = max(findMSB(selection.high - selection.low) + 1 - int(BIN_BITS), 0);
        if (among_summaries) {
            REPEAT(i, OWN_BUCKETS) tally(selection, shift, own_summaries[i].x, i * THREADS + gl_LocalInvocationID.x);
        } else {
            tally_open_buckets(selection, shift);
        }
        sum_histogram();
        selection.within = 0;
        REPEAT(i, FAN) selection.within += bin_groups[i];
        if (selection.target == 0) selection.target = clamp(uint(p.top_p * selection.within), 1, selection.within);
        if (selection.above + selection.within < selection.target) break;

        uint group = 0, bin = 0;
        PASS_OVER(bin_groups, 0, group)
        PASS_OVER(bins, group * FAN, bin)
        bin += group * FAN;
        selection.within = bins[bin];
        selection.high -= bin << shift;
        selection.low = selection.high - min(selection.high - selection.low, (1u << shift) - 1);
        if (shift == 0) break;
    }
    return selection;
}

float row_weight() {
    uint thread = gl_LocalInvocationID.x;
    float sum = 0;
    REPEAT(i, OWN_BUCKETS) {
        sum += uintBitsToFloat(own_summaries[i].y) * weight_of(own_summaries[i].x, highest, p.temperature);
    }
    scratch[thread] = floatBitsToUint(sum);
    barrier();
    for (uint group = thread; group < FAN; group += THREADS) {
        sum = 0;
        for (uint i = group; i < THREADS; i += FAN) sum += uintBitsToFloat(scratch[i]);
        sum_groups[group] = sum;
    }
    barrier();
    sum = 0;
    REPEAT(i, FAN) sum += sum_groups[i];
    return sum;
}

uint find_cutoff() {
    const uint ROUGH = 2, EXACT = 32 / BIN_BITS;  // passes
    float weight = HAS_TOP_P ? row_weight() : 1;
    Selection first = HAS_TOP_K ? Selection(NEVER + 1, highest, p.top_k, 0, 0, 0)
                                : Selection(NEVER + 1, highest, max(uint(p.top_p * WHOLE), 1), WHOLE / weight, 0, 0);
    first.low = select(first, true, ROUGH).low;
    REPEAT(i, OWN_BUCKETS) if (own_summaries[i].x >= first.low) {
        scratch[atomicAdd(open_buckets, 1)] = i * THREADS + gl_LocalInvocationID.x;
    }
    barrier();
    Selection kept = select(first, false, EXACT);
    if (HAS_TOP_K && HAS_TOP_P) {
        float most_weight = min(weight, kept.above + kept.within);
        kept = select(Selection(kept.low, highest, 0, WHOLE / most_weight, 0, 0), false, EXACT);
    }
    return kept.low;
}

void main() {
    uint thread = gl_LocalInvocationID.x, own_highest = NEVER;
    REPEAT(i, OWN_BUCKETS) {
        own_summaries[i] = summaries[gl_WorkGroupID.y * BUCKETS + i * THREADS + thread];
        own_highest = max(own_highest, own_summaries[i].x);
    }
    for (uint i = thread; i < BINS * COPIES; i += THREADS) histogram[i] = 0;
    if (thread == 0) row_highest = open_buckets = 0;
    barrier();
    atomicMax(row_highest, own_highest);
    barrier();
    highest = row_highest;
    uint cutoff = NEVER + 1;
    if (highest != NEVER) cutoff = find_cutoff();
    if (thread == 0) cutoffs[gl_WorkGroupID.y] = cutoff;
}
