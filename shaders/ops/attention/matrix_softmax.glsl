// The online softmax on a subgroup's matrices, from `products` to `weights`.
// The including shader declares ROW_TILES, SCORE_TILES, COLUMN_TILES and block_row.

const uint WEIGHT_TILES = SCORE_TILES / PARTS;
const float WEIGHT_CAP = 16384;  // within fp16

MatSum products[ROW_TILES * SCORE_TILES];
MatA weights[ROW_TILES * WEIGHT_TILES];
MatSum weighted[ROW_TILES * COLUMN_TILES];
float top[ROW_TILES * LANE_ROWS], sum[ROW_TILES * LANE_ROWS];  // a lane sums its own columns until the end
float tile_sum[ROW_TILES * LANE_ROWS];

// A block may have fewer rows than a matrix: then only a lane's first rows and elements are used.
const uint ONE_USED_IN = CEIL_DIV(M, BLOCK_ROWS);
const uint USED_ROWS = LANE_ROWS / ONE_USED_IN;
const uint USED_ELEMENTS = ELEMENTS / ONE_USED_IN;

void begin_softmax() {
    REPEAT(i, ROW_TILES * COLUMN_TILES) weighted[i] = MatSum(0);
    REPEAT(row, ROW_TILES * LANE_ROWS) {
        top[row] = LOWEST;
        sum[row] = 0;
    }
}

// Weighs a tile that hides nothing against the tops as they stand, with no search for maxima and so with nothing
// between the two products to wait for. Weights are capped; the sums are not, and tell afterwards if any was.
void weigh_quickly() {
    REPEAT(c, SCORE_TILES) REPEAT(r, ROW_TILES) {
        open_sums(products[r * SCORE_TILES + c]);
        float uncapped[ELEMENTS];
        REPEAT(e, ELEMENTS) {
            uint row = r * LANE_ROWS + lane_row_of(e);
            uncapped[e] = exp2(fma(sum_at(products[r * SCORE_TILES + c], e), p.scale * LOG2_E, top[row] * -LOG2_E));
            tile_sum[row] = c == 0 && element_place(e) % N == 0 ? uncapped[e] : tile_sum[row] + uncapped[e];
        }
        REPEAT(e, ELEMENTS) {
            OperandPair capped = capped_operands(vec2(uncapped[e / 2 * 2], uncapped[e / 2 * 2 + 1]), WEIGHT_CAP);
            Operand weight = e % 2 == 0 ? capped.x : capped.y;
            put_operand(weights[r * WEIGHT_TILES + c / PARTS], c % PARTS, e, weight)
        }
        if (c % PARTS == PARTS - 1) close_operand(weights[r * WEIGHT_TILES + c / PARTS])
    }
}

// Weighs any tile, and raises the tops to its maxima. When `mending`, weights up to `counted`, by the old tops, are in
// the weighted values already. No branch here: at each, a driver may copy every matrix to other registers.
void weigh_carefully(int tile, bool mending, float counted) {
    REPEAT(r, ROW_TILES) {
        RowRules rules[LANE_ROWS];
        float scores[SCORE_TILES * ELEMENTS], new_top[LANE_ROWS], shrink[LANE_ROWS];
        REPEAT(h, LANE_ROWS) {
            rules[h] = rules_of(row_at(first_row + block_row(r) + matrix_row(h)));
            new_top[h] = top[r * LANE_ROWS + h];
            shrink[h] = 1;
        }
        REPEAT(c, SCORE_TILES) {
            open_sums(products[r * SCORE_TILES + c]);
            REPEAT(e, ELEMENTS) {
                uint h = lane_row_of(e);
                float product = sum_at(products[r * SCORE_TILES + c], e);
                scores[c * ELEMENTS + e] = score_of(product, rules[h], tile + int(c * N + matrix_column(e)));
                new_top[h] = max(new_top[h], scores[c * ELEMENTS + e]);
            }
        }
        REPEAT(h, USED_ROWS) {
            uint row = r * LANE_ROWS + h;
            new_top[h] = row_wide_max(new_top[h]);
            shrink[h] = weight_of(top[row], new_top[h]);
            top[row] = new_top[h];
            sum[row] *= shrink[h];
        }
        MatSum factors = row_factors(shrink);
        REPEAT(d, COLUMN_TILES) REPEAT(e, USED_ELEMENTS) weighted[r * COLUMN_TILES + d][e] *= factors[e];
        REPEAT(c, SCORE_TILES) {
            REPEAT(e, ELEMENTS) {
                uint h = lane_row_of(e);
                float weight = e < USED_ELEMENTS ? weight_of(scores[c * ELEMENTS + e], new_top[h]) : 0;
                sum[r * LANE_ROWS + h] += weight;
                if (mending) weight = clamp(weight - counted * shrink[h], 0, 1);
                put_operand(weights[r * WEIGHT_TILES + c / PARTS], c % PARTS, e, to_operand(weight))
            }
            if (c % PARTS == PARTS - 1) close_operand(weights[r * WEIGHT_TILES + c / PARTS])
        }
    }
}
