// The online softmax on a subgroup's matrices, from `qk`, the products Q·Kᵀ, to `probs`, the A operand of P·V.
// The including shader declares ROW_TILES, SCORE_TILES, COLUMN_TILES, block_row and element_score.

const uint PROB_TILES = SCORE_TILES / TILES_PER_OPERAND;
const float PROB_CAP = 61440;  // the largest P on the fast path; exact in both fp16 and bf16

MatAcc qk[ROW_TILES * SCORE_TILES];
MatA probs[ROW_TILES * PROB_TILES];
MatAcc acc[ROW_TILES * COLUMN_TILES];
float row_max[ROW_TILES * LANE_ROWS], row_sum[ROW_TILES * LANE_ROWS];  // a lane sums its own columns until the end
float tile_sum[ROW_TILES * LANE_ROWS];

// A block may have fewer rows than a matrix: then only the first rows and elements of a fragment are used.
const uint M_PER_BLOCK_ROWS = CEIL_DIV(M, BLOCK_ROWS);
const uint USED_ROWS = LANE_ROWS / M_PER_BLOCK_ROWS;
const uint USED_ELEMENTS = ELEMENTS / M_PER_BLOCK_ROWS;

void begin_softmax() {
    REPEAT(i, ROW_TILES * COLUMN_TILES) acc[i] = MatAcc(0);
    REPEAT(row, ROW_TILES * LANE_ROWS) {
        row_max[row] = LOWEST;
        row_sum[row] = 0;
    }
}

RowTerms lane_terms(uint r, uint h) { return terms_of(row_at(first_row + block_row(r) + matrix_row(h))); }

// score_of, for element e of qk's matrix (r, c).
float element_score(float product, RowTerms terms, int tile, uint r, uint c, uint e, bool masked);

// The fast path, for a tile with no masking: P against row_max as it stands. It needs no reduction across lanes and
// no rescaling, so P·V can follow Q·Kᵀ at once. P is clamped to PROB_CAP, but tile_sum is not, and so shows
// afterwards whether any was clamped.
void softmax_fast_path(int tile) {
    REPEAT(c, SCORE_TILES) REPEAT(r, ROW_TILES) {
        begin_reading(qk[r * SCORE_TILES + c]);
        float uncapped[ELEMENTS];
        REPEAT(e, ELEMENTS) {
            uint row = r * LANE_ROWS + lane_row_of(e);
            float score = read_element(qk[r * SCORE_TILES + c], e);
            if (has_score_terms()) score = element_score(score, lane_terms(r, lane_row_of(e)), tile, r, c, e, false);
            uncapped[e] = exp2(fma(score, has_score_terms() ? LOG2_E : p.scale * LOG2_E, row_max[row] * -LOG2_E));
            tile_sum[row] = c == 0 && element_flat_index(e) % N == 0 ? uncapped[e] : tile_sum[row] + uncapped[e];
        }
        REPEAT(e, ELEMENTS) {
            OperandPair capped = capped_operands(vec2(uncapped[e / 2 * 2], uncapped[e / 2 * 2 + 1]), PROB_CAP);
            Operand prob = e % 2 == 0 ? capped.x : capped.y;
            write_element(probs[r * PROB_TILES + c / TILES_PER_OPERAND], c % TILES_PER_OPERAND, e, prob)
        }
        if (c % TILES_PER_OPERAND == TILES_PER_OPERAND - 1) end_writing(probs[r * PROB_TILES + c / TILES_PER_OPERAND])
    }
}

// The general path, FlashAttention's: mask the tile, raise row_max to its maxima, and rescale the accumulators.
//
// It also redoes a tile that overflowed on the fast path. That has already added min(P, PROB_CAP)·V, so the caller
// passes PROB_CAP as `accumulated`, and only the excess of P over it is added now. Otherwise `accumulated` is 0.
// `may_redo` must fold to a constant: at a real branch, a driver may copy every matrix to other registers.
// `headroom` is added to the tile's maxima. Returns the least factor by which a row that had seen a key was rescaled.
float softmax_general_path(int tile, bool may_redo, float accumulated, float headroom) {
    float least_rescale = 1;
    REPEAT(r, ROW_TILES) {
        RowTerms terms[LANE_ROWS];
        float scores[SCORE_TILES * ELEMENTS], new_max[LANE_ROWS], rescale[LANE_ROWS];
        REPEAT(h, LANE_ROWS) {
            terms[h] = in_span(lane_terms(r, h), tile);
            new_max[h] = LOWEST;
            rescale[h] = 1;
        }
        REPEAT(c, SCORE_TILES) {
            begin_reading(qk[r * SCORE_TILES + c]);
            REPEAT(e, ELEMENTS) {
                uint h = lane_row_of(e);
                float product = read_element(qk[r * SCORE_TILES + c], e);
                scores[c * ELEMENTS + e] = element_score(product, terms[h], tile, r, c, e, true);
                new_max[h] = max(new_max[h], scores[c * ELEMENTS + e]);
            }
        }
        REPEAT(h, USED_ROWS) {
            uint row = r * LANE_ROWS + h;
            new_max[h] = reduce_row_max(new_max[h]);
            new_max[h] = max(row_max[row], may_redo ? new_max[h] + headroom : new_max[h]);
            rescale[h] = prob_of(row_max[row], new_max[h]);
            if (row_max[row] != LOWEST) least_rescale = min(least_rescale, rescale[h]);
            row_max[row] = new_max[h];
            row_sum[row] *= rescale[h];
        }
        MatAcc factors = row_factors(rescale);
        REPEAT(d, COLUMN_TILES) REPEAT(e, USED_ELEMENTS) acc[r * COLUMN_TILES + d][e] *= factors[e];
        REPEAT(c, SCORE_TILES) {
            REPEAT(e, ELEMENTS) {
                uint h = lane_row_of(e);
                float prob = e < USED_ELEMENTS ? prob_of(scores[c * ELEMENTS + e], new_max[h]) : 0;
                row_sum[r * LANE_ROWS + h] += prob;
                if (may_redo) prob = clamp(prob - accumulated * rescale[h], 0, 1);
                write_element(probs[r * PROB_TILES + c / TILES_PER_OPERAND], c % TILES_PER_OPERAND, e, to_operand(prob))
            }
            if (c % TILES_PER_OPERAND == TILES_PER_OPERAND - 1) {
                end_writing(probs[r * PROB_TILES + c / TILES_PER_OPERAND])
            }
        }
    }
    return least_rescale;
}
