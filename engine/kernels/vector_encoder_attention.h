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

// y[r, :WIDE * TILE] = sums[r] * scales
INLINE void store_scaled(float *y, int64_t stride, const IntegerSums *sums, const float *scales) {
    UNROLLED
    for (int r = 0; r < ACCUMULATOR_ROWS; r++) {
        UNROLLED
        for (int t = 0; t < WIDE; t++) {
            Floats whole = __builtin_convertvector(sums[r].tiles[t], Floats);
            store(y + r * stride + t * TILE, whole * load(scales + t * TILE, TILE), TILE);
        }
    }
}

// WEIGHT_PEAK * 2^x for x <= 0, with a relative error within 3e-7. It takes half the operations of `exponential`.
INLINE Floats weight_of(Floats x) {
    x = maximum(x, splat(-32));
    Floats shifted = x + (ROUNDER + 127);
    Floats r = x - (shifted - (ROUNDER + 127));
    Floats p = r * (WEIGHT_PEAK * 1.32647e-3f) + WEIGHT_PEAK * 9.671513e-3f;
    p = ((p * r + WEIGHT_PEAK * 5.5507337e-2f) * r + WEIGHT_PEAK * 0.24022242f) * r + WEIGHT_PEAK * 0.69314698f;
    return (p * r + (float)WEIGHT_PEAK) * (Floats)((Bits)shifted << 23);
}

// weights = round(WEIGHT_PEAK * exp(scale * (score - peak))), and exactly 0 past `count`.
INLINE Softmax round_weights(float *scores, int64_t count, float scale, int16_t *weights) {
    for (int64_t at = count; at < padded(count); at++) {
        scores[at] = -__builtin_inff();
    }
    Floats peaks = splat(-3e38f);
    Floats totals = {0};
    for (int64_t at = 0; at < count; at += TILE) {
        peaks = maximum(peaks, load(scores + at, TILE));
    }
    float peak = reduce_max(peaks);
    for (int64_t at = 0; at < count; at += TILE) {
        Floats shifted = weight_of((load(scores + at, TILE) - peak) * (scale * LOG2_E)) + ROUNDER;
        Shorts rounded = __builtin_convertvector((Bits)shifted, Shorts);
        memcpy(weights + at, &rounded, sizeof rounded);
        totals += shifted - ROUNDER;
    }
    return (Softmax){peak * scale, reduce_sum(totals)};
}

KERNEL void attend_rounded(const RoundedSegment *s, RoundedQueries *q) {
    _Static_assert(QUERIES % ACCUMULATOR_ROWS == 0, "rows past the last are computed too");
    int64_t size = wide_padded(s->size);
    for (int64_t row = 0; row < q->rows; row += ACCUMULATOR_ROWS) {
        _Alignas(64) float scores[ACCUMULATOR_ROWS * SEGMENT];
        _Alignas(64) int16_t weights[ACCUMULATOR_ROWS * SEGMENT];
        IntegerSums sums[ACCUMULATOR_ROWS];
        for (int64_t at = 0; at < s->count; at += WIDE * TILE) {
            multiply_pairs(sums, q->codes + row * size, s->keys + at * size, size, s->size);
            store_scaled(scores + at, SEGMENT, sums, s->key_scales + at);
        }
        for (int r = 0; r < ACCUMULATOR_ROWS; r++) {
            q->softmax[row + r] =
                round_weights(scores + r * SEGMENT, s->count, q->scales[row + r], weights + r * SEGMENT);
        }
        for (int64_t d = 0; d < s->size; d += WIDE * TILE) {
            multiply_pairs(sums, weights, s->values + d * SEGMENT, SEGMENT, s->count);
            store_scaled(q->sums + row * size + d, size, sums, s->value_scales + d);
        }
    }
}
