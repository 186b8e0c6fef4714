// Stores the rows of coopmat.comp.

layout(binding = 0) writeonly buffer ResultVectors { uvec4 result_vectors[]; };
layout(constant_id = 38) const bool RESULT_IN_CHUNKS = true;

shared float row_factor[SUBGROUPS * M];

void store_chunk(uint start, uint column, vec4 low, vec4 high, float factor) {
    if (PARTIAL) {
        result_vectors[(start + column) / 4] = floatBitsToUint(low);
        if (column + 4 < RECORD_VALUES) result_vectors[(start + column) / 4 + 1] = floatBitsToUint(high);
    } else if (RESULT_IN_CHUNKS) {
        result_vectors[(start + column) / 8] =
            uvec4(pack_operands(normalized(low.xy, factor)), pack_operands(normalized(low.zw, factor)),
                  pack_operands(normalized(high.xy, factor)), pack_operands(normalized(high.zw, factor)));
    } else {
        [[dont_unroll]] for (uint pair = 0; pair < 4; pair++) {
            store_pair(start, column + 2 * pair, normalized(low.xy, factor));
            low = vec4(low.zw, high.xy);
            high.xy = high.zw;
        }
    }
}

// The accumulators go through shared memory, so that rows are written in whole vectors under any fragment layout.
void store_rows(uint r) {
    const uint width = STAGED_ACC_TILES * N / 8;
    uint staged_at = gl_SubgroupID * M * RESULT_STRIDE;
    REPEAT(h, LANE_ROWS) {
        uint index = first_row + block_row(r) + matrix_row(h);
        bool writer = index < end_row && first_column == 0 && first_column_of_lane == 0;
        float total = reduce_row_sum(row_sum[r * LANE_ROWS + h]);
        Row row = row_at(index);
        float factor = finish_row(row, result_start(row, split), row_max[r * LANE_ROWS + h], total, writer);
        if (first_column_of_lane == 0) row_factor[gl_SubgroupID * M + matrix_row(h)] = factor;
    }
    REPEAT(batch, CEIL_DIV(COLUMN_TILES, STAGED_ACC_TILES)) {
        REPEAT(d, STAGED_ACC_TILES) if (batch * STAGED_ACC_TILES + d < COLUMN_TILES) {
            uint tile = r * COLUMN_TILES + batch * STAGED_ACC_TILES + d;
            coopMatStore(acc[tile], tiles, staged_at + d * N / 4, RESULT_STRIDE, ROW_MAJOR);
        }
        subgroupBarrier();
        REPEAT(pass, CEIL_DIV(M * width, SUBGROUP)) {
            uint place = pass * SUBGROUP + gl_SubgroupInvocationID;
            uint index = first_row + block_row(r) + place / width, column = (batch * width + place % width) * 8;
            uint at = staged_at + place / width * RESULT_STRIDE + place % width * 2;
            if (place < M * width && index < end_row && column < SLICE_COLUMNS && first_column + column < VALUE_DIM) {
                store_chunk(result_start(row_at(index), split), first_column + column, uintBitsToFloat(tiles[at]),
                            uintBitsToFloat(tiles[at + 1]), row_factor[gl_SubgroupID * M + place / width]);
            }
        }
        subgroupBarrier();
    }
}
