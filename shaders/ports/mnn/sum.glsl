// The fp32 sum of a matrix product. The shader first defines the type Sum, the constants PARTS and unroll, and
//     void add_terms(uint first, inout Sum sums[PARTS])
// which adds terms first to first + 3. Terms past the end must be 0.

// Each block of terms is summed separately, so that rounding errors stay small over many keys.
const uint BLOCK = 256;

void sum_terms(uint count, out Sum totals[PARTS]) {
    REPEAT(part, PARTS) totals[part] = Sum(0);
    [[dont_unroll]] for (uint block = 0; block < count; block += BLOCK) {
        Sum sums[PARTS];
        REPEAT(part, PARTS) sums[part] = Sum(0);
        [[dont_unroll]] for (uint first = block; first < min(block + BLOCK, count); first += unroll) {
            add_terms(first, sums);
            if (unroll == 8) add_terms(first + 4, sums);
        }
        REPEAT(part, PARTS) totals[part] += sums[part];
    }
}
