// Where a row of attention ends: its result and LSE, or a partial result for merge.comp.
// The including shader's push constants have result_offset, result_batch, result_head, result_row and lse_offset.
#include "elements.glsl"
#include "softmax.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint THREADS = 128;  // equal to constant 0
layout(constant_id = 2) const uint VALUE_DIM = 128;
layout(constant_id = 3) const uint RESULT_FORMAT = FORMAT_FP16;
layout(constant_id = 4) const bool RESULT_IN_PAIRS = true;  // rows start and end on even elements
layout(constant_id = 5) const bool PARTIAL = false;
layout(constant_id = 6) const bool HAS_LSE = false;
layout(constant_id = 7) const bool HAS_SINKS = false;

layout(binding = 0) buffer Result { uint result[]; };
layout(binding = 1) writeonly buffer Lse { float lse[]; };

// A partial result is fp32: the accumulator P·V, padded to whole vectors, then row_max and row_sum, and two
// words for dealing.glsl.
// An LSE would not do, since beside a score of LOWEST it no longer tells how many keys there were.
const uint RECORD_VALUES = CEIL_DIV(VALUE_DIM, 4) * 4;
const uint RECORD = RECORD_VALUES + 4;

struct Row {
    uint item, head, query;
};

// The including shader defines these.
float sink_of(Row row);
uint lse_index(Row row);
float true_row_max(Row row, float row_max);  // with anything that was left out of all the row's scores

uint row_start(Row row) {
    return p.result_offset + row.item * p.result_batch + row.head * p.result_head + row.query * p.result_row;
}

// The factor that turns the row's accumulator into what is stored. One invocation per row is the `writer`.
float finish_row(Row row, uint start, float row_max, float row_sum, bool writer) {
    if (row_sum != 0) row_max = true_row_max(row, row_max);
    if (PARTIAL) {
        if (writer) {
            result[start + RECORD_VALUES] = floatBitsToUint(row_max);
            result[start + RECORD_VALUES + 1] = floatBitsToUint(row_sum);
        }
        return 1;
    }
    float rescale = row_sum == 0 ? 0 : 1;
    if (HAS_SINKS) {
        float sink = sink_of(row);
        if (sink > -LOWEST) sink = -LOWEST;  // +∞ takes all the probability too, but would give NaN
        float new_max = max(row_max, sink);
        rescale *= prob_of(row_max, new_max);
        row_sum = row_sum * rescale + prob_of(sink, new_max);
        row_max = new_max;
    }
    if (HAS_LSE && writer) {
        lse[p.lse_offset + lse_index(row)] = row_sum == 0 ? MINUS_INFINITY : row_max + log(row_sum);
    }
    return row_sum == 0 ? 0 : rescale / row_sum;
}

// A row with no visible key is 0, even if the hidden values are not finite. The matrix units get P rounded to fp16
// after it was summed, which can lift a mean of fp16's largest values just past them.
vec2 normalized(vec2 acc, float factor) {
    vec2 pair = factor == 0 ? vec2(0) : acc * factor;
    if (RESULT_FORMAT != FORMAT_FP16) return pair;
    return mix(pair, clamp(pair, -65504, 65504), lessThan(abs(pair), vec2(65600)));
}

// Columns `column`, which is even, and `column` + 1, where the row has them.
void store_pair(uint start, uint column, vec2 pair) {
    if (column >= VALUE_DIM) return;
    if (RESULT_FORMAT != FORMAT_FP32 && RESULT_IN_PAIRS) {
        result[(start + column) >> 1] = pack_pair(RESULT_FORMAT, pair);
        return;
    }
    STORE_ELEMENT(result, RESULT_FORMAT, start + column, pair.x)
    if (VALUE_DIM % 2 == 0 || column + 1 < VALUE_DIM) STORE_ELEMENT(result, RESULT_FORMAT, start + column + 1, pair.y)
}

void store_quad(uint start, uint column, vec4 acc, float factor) {
    store_pair(start, column, normalized(acc.xy, factor));
    store_pair(start, column + 2, normalized(acc.zw, factor));
}
