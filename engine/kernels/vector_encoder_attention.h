// Attention over one rounded segment. The file that includes this defines what vector_attention.h needs, and:
//   add_pair_products   adds to each 32-bit lane the products of its two int16 with two others
typedef union {
    Ints tiles[WIDE];
    Register parts[WIDE * TILE / LANES];
} IntegerSums;

// sums[r] = a[r, :count] * b, for WIDE tiles of b that have room for `depth` rows each. See pair_at.
INLINE void multiply_pairs(IntegerSums *sums, const int16_t *a, const int16_t *b, int64_t depth, int64_t count) {
    enum { EACH = TILE / LANES };
    Register dots[ACCUMULATOR_ROWS][WIDE * EACH] = {0};
    NOT_UNROLLED
    for (int64_t k = 0; k < count; k += 2) {
        Register columns[WIDE * EACH];
        UNROLLED
        for (int p = 0; p < WIDE * EACH; p++) {
            memcpy(columns + p, b + (p / EACH * depth + k) * TILE + p % EACH * 2 * LANES, sizeof(Register));
        }
        UNROLLED
        for (int r = 0; r < ACCUMULATOR_ROWS; r++) {
            int32_t pair;
            memcpy(&pair, a + r * depth + k, sizeof pair);
            Register x = SPLAT_INT(pair);
            UNROLLED
            for (int p = 0; p < WIDE * EACH; p++) {
                dots[r][p] = add_pair_products(dots[r][p], columns[p], x);
            }
        }
    }
    UNROLLED
    for (int r = 0; r < ACCUMULATOR_ROWS; r++) {
        UNROLLED
        for (int p = 0; p < WIDE * EACH; p++) {
            sums[r].parts[p] = dots[r][p];
        }
    }
}

INLINE Floats scaled(Ints sums, const float *scales) {
    return __builtin_convertvector(sums, Floats) * load(scales, TILE);
}

// ROUNDER + WEIGHT_PEAK * 2^x for x <= 0. Before that sum rounds it, the power has a relative error within 3e-7.
INLINE Floats shifted_weight(Floats x) {
    x = maximum(x, splat(-32));
    Floats shifted = x + (ROUNDER + 127);
    Floats r = x - (shifted - (ROUNDER + 127));
    Floats p = r * (WEIGHT_PEAK * 1.32647e-3f) + WEIGHT_PEAK * 9.671513e-3f;
    p = ((p * r + WEIGHT_PEAK * 5.5507337e-2f) * r + WEIGHT_PEAK * 0.24022242f) * r + WEIGHT_PEAK * 0.69314698f;
    return (p * r + (float)WEIGHT_PEAK) * (Floats)((Bits)shifted << 23) + ROUNDER;
}

// scores = queries * keys, for the rows from `row` on. Lane r of the result is the peak of that row.
INLINE Floats score_rounded(const RoundedSegment *s, const RoundedQueries *q, int64_t row, float (*scores)[SEGMENT]) {
    int64_t size = wide_padded(s->size);
    for (int64_t at = 0; at < s->count; at += WIDE * TILE) {
        IntegerSums sums[ACCUMULATOR_ROWS];
        multiply_pairs(sums, q->codes + row * size, s->keys + at * size, size, s->size);
        UNROLLED
        for (int r = 0; r < ACCUMULATOR_ROWS; r++) {
            UNROLLED
            for (int t = 0; t < WIDE; t++) {
                store(scores[r] + at + t * TILE, scaled(sums[r].tiles[t], s->key_scales + at + t * TILE), TILE);
            }
        }
    }
    for (int r = 0; r < ACCUMULATOR_ROWS; r++) {
        for (int64_t at = s->count; at < padded(s->count); at++) {
            scores[r][at] = -__builtin_inff();
        }
    }
    Floats lanes[ACCUMULATOR_ROWS];
    UNROLLED
    for (int r = 0; r < ACCUMULATOR_ROWS; r++) {
        lanes[r] = splat(-3e38f);
    }
    for (int64_t at = 0; at < s->count; at += TILE) {
        UNROLLED
        for (int r = 0; r < ACCUMULATOR_ROWS; r++) {
            lanes[r] = maximum(lanes[r], load(scores[r] + at, TILE));
        }
    }
    Floats peaks = {0};
    UNROLLED
    for (int r = 0; r < ACCUMULATOR_ROWS; r++) {
        peaks[r] = reduce_max(lanes[r]);
    }
    return peaks;
}

// weights = round(WEIGHT_PEAK * exp(scale * (score - peak))), which is exactly 0 past `count`. Returns their sum.
INLINE float round_weights(const float *scores, int64_t count, float peak, float scale, int16_t *weights) {
    Floats totals = {0};
    for (int64_t at = 0; at < count; at += TILE) {
        Floats shifted = shifted_weight((load(scores + at, TILE) - peak) * (scale * LOG2_E));
        Shorts rounded = __builtin_convertvector((Bits)shifted, Shorts);
        memcpy(weights + at, &rounded, sizeof rounded);
        totals += shifted - ROUNDER;
    }
    return reduce_sum(totals);
}

// sums[r] = sums[r] * kept[r] + weights[r] * values * fresh[r]
INLINE void add_rounded_values(const RoundedSegment *s, const int16_t *weights, Floats kept, Floats fresh,
                               float *sums) {
    for (int64_t d = 0; d < s->size; d += WIDE * TILE) {
        IntegerSums products[ACCUMULATOR_ROWS];
        multiply_pairs(products, weights, s->values + d * SEGMENT, SEGMENT, s->count);
        UNROLLED
        for (int r = 0; r < ACCUMULATOR_ROWS; r++) {
            UNROLLED
            for (int t = 0; t < WIDE; t++) {
                float *y = sums + r * wide_padded(s->size) + d + t * TILE;
                Floats added = scaled(products[r].tiles[t], s->value_scales + d + t * TILE) * fresh[r];
                store(y, load(y, TILE) * kept[r] + added, TILE);
            }
        }
    }
}

// What it needs of each row lies in one lane of a vector.
KERNEL void attend_rounded(const RoundedSegment *s, RoundedQueries *q) {
    _Static_assert(QUERIES % ACCUMULATOR_ROWS == 0, "rows past the last are computed too");
    for (int64_t row = 0; row < q->rows; row += ACCUMULATOR_ROWS) {
        _Alignas(64) float scores[ACCUMULATOR_ROWS][SEGMENT];
        _Alignas(64) int16_t weights[ACCUMULATOR_ROWS * SEGMENT];
        Floats peaks = score_rounded(s, q, row, scores);
        float totals[TILE] = {0};
        for (int r = 0; r < ACCUMULATOR_ROWS; r++) {
            totals[r] = round_weights(scores[r], s->count, peaks[r], q->scales[row + r], weights + r * SEGMENT);
        }
        peaks *= load(q->scales + row, ACCUMULATOR_ROWS);
        Floats before = load(q->peaks + row, ACCUMULATOR_ROWS);
        Floats highest = maximum(before, peaks);
        Floats kept = exponential(before - highest);
        Floats fresh = exponential(peaks - highest);
        Floats total = load(q->totals + row, ACCUMULATOR_ROWS) * kept + load(totals, TILE) * fresh;
        store(q->peaks + row, highest, ACCUMULATOR_ROWS);
        store(q->totals + row, total, ACCUMULATOR_ROWS);
        add_rounded_values(s, weights, kept, fresh, q->sums + row * wide_padded(s->size));
    }
}
