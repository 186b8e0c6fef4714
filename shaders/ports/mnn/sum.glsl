// The fp32 sum of a matrix product. The shader first defines the type Sum, the constants PARTS and unroll, and
//     void add_terms(uint first, inout Sum sums[PARTS])
// which adds terms first to first + 3. Terms past the end must be 0. The constant id after THREADS_ID must be free.

layout(constant_id = THREADS_ID + 1) const uint SHARES = 1;
#include "shares.glsl"

// Each block of terms is summed separately, so that rounding errors stay small over many keys.
const uint BLOCK = 256;

// Which of the grid's sums this invocation has a share in.
uint sum_index() { return workgroup_index() * GROUP_SUMS + own_sum(); }

// Every invocation must call it, and one that is not `in_range` reads nothing. True for the one that is to store.
bool sum_terms(uint count, bool in_range, out Sum totals[PARTS]) {
    uint share_terms = CEIL_DIV(count, SHARES * 8) * 8, start = own_share() * share_terms;
    uint end = in_range ? min(start + share_terms, count) : 0;
    REPEAT(part, PARTS) totals[part] = Sum(0);
    [[dont_unroll]] for (uint block = start; block < end; block += BLOCK) {
        Sum sums[PARTS];
        REPEAT(part, PARTS) sums[part] = Sum(0);
        [[dont_unroll]] for (uint first = block; first < min(block + BLOCK, end); first += unroll) {
            add_terms(first, sums);
            if (unroll == 8) add_terms(first + 4, sums);
        }
        REPEAT(part, PARTS) totals[part] += sums[part];
    }
    REPEAT(part, PARTS) totals[part] = total_of_shares(totals[part]);
    return in_range && own_share() == 0;
}
