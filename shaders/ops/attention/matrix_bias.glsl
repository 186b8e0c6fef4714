// Fetches a 16-bit bias 8 keys at a time, for coopmat.comp.
//
// A fragment has few adjacent columns, and a load for each would keep the cache busier than the matrix units.
// But a tile's keys may come in any order, if K and V are staged in the same one: KEY_ORDER gives each lane runs of 8.

layout(binding = 6) KV_ACCESS buffer BiasWords { uint bias_words[]; };
layout(binding = 6) KV_ACCESS buffer BiasVectors { uvec4 bias_vectors[]; };

const uint TILE_RUNS = CEIL_DIV(TILE_KEYS, 8);
uvec4 fetched_bias[ROW_TILES * LANE_ROWS * TILE_RUNS];  // by a run's distance from the lane's first; some stay unused

// Keys past the end get any terms of the row.
uvec4 bias_run(uint row_start, uint key_index, bool masked) {
    uint first = row_start + key_index, last = row_start + uint(key_count - 1);
    if (BIAS_LOADS == BIAS_BY_VECTOR) return bias_vectors[(masked ? min(first, last) : first) / 8];
    uint words[5], odd = row_start % 2;
    REPEAT(w, 5) {
        uint at = first / 2 + (w < 4 ? w : 3 + odd);
        words[w] = bias_words[masked ? min(at, last / 2) : at];
    }
    uvec4 low = uvec4(words[0], words[1], words[2], words[3]), high = uvec4(low.yzw, words[4]);
    return mix(low, low >> 16 | high << 16, bvec4(odd != 0));
}

void fetch_bias(int tile, bool masked) {
    if (BIAS_LOADS == BIAS_BY_ELEMENT) return;
    uint lane_key_bits = key_at(flat_index_of(SUBGROUP - 1, LANE_BITS) % N);
    REPEAT(row, ROW_TILES * LANE_ROWS) REPEAT(run, TILE_RUNS) if ((8 * run & lane_key_bits) == 0) {
        uint key_index = uint(tile) + key_at(first_column_of_lane) + 8 * run;
        uint row_start = lane_terms(row / LANE_ROWS, row % LANE_ROWS).bias_start;
        fetched_bias[row * TILE_RUNS + run] = bias_run(row_start, key_index, masked);
    }
}

float element_score(float product, RowTerms terms, int tile, uint r, uint c, uint e, bool masked) {
    uint place = key_at(c * N + element_flat_index(e) % N);
    int key_index = tile + int(key_at(first_column_of_lane) + place);
    uint run = (r * LANE_ROWS + lane_row_of(e)) * TILE_RUNS + place / 8;
    float bias = BIAS_LOADS == BIAS_BY_ELEMENT ? bias_of(terms, key_index, masked)
                                               : element_in(BIAS_FORMAT, fetched_bias[run][place % 8 / 2], place);
    return biased_score(product, bias, terms, key_index, masked);
}
