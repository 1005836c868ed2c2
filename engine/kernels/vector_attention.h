// Attention over one segment. The file that includes this defines:
//   WIDE               how many tiles are computed together
//   ACCUMULATOR_ROWS   how many rows of WIDE tiles fit the registers as accumulators
enum { SCORE_STRIDE = SEGMENT + TILE }; // With room for a page past the end.

KERNEL void to_half(const float *x, int64_t size, Half *halves) {
    for (int64_t at = 0; at < size; at += TILE) {
        Floats clamped = minimum(maximum(load(x + at, size - at), splat(-MAX_HALF)), splat(MAX_HALF));
        Halves rounded = __builtin_convertvector(clamped, Halves);
        memcpy(halves + at, &rounded, sizeof rounded);
    }
}

// sums[r] += a[r, k] * b[k], in the order of k. It also prefetches `ahead`.
INLINE void sum_products(int rows, Floats (*sums)[WIDE], const float *a, int stride, const Half **b, int64_t count,
                         const Half **ahead) {
    // Unrolling this loop would spill registers.
    NOT_UNROLLED
    for (int64_t k = 0; k < count; k++) {
        Floats columns[WIDE];
        UNROLLED
        for (int t = 0; t < WIDE; t++) {
            __builtin_prefetch(ahead[t] + k * TILE);
            columns[t] = from_half(b[t] + k * TILE);
        }
        UNROLLED
        for (int r = 0; r < rows; r++) {
            UNROLLED
            for (int t = 0; t < WIDE; t++) {
                sums[r][t] += a[r * stride + k] * columns[t];
            }
        }
    }
}

// The page of position `at`, clamped to the last page in use.
INLINE const Page *page_at(const Segment *s, int64_t at) { return s->pages + min64(at, s->high - 1) / PAGE; }

// scores = queries * keys, for `rows` rows from `row` and WIDE pages from position `at`.
INLINE void score_keys(int rows, const Segment *s, int64_t row, int64_t at, float *scores) {
    Floats sums[ACCUMULATOR_ROWS][WIDE] = {0};
    const Half *keys[WIDE], *ahead[WIDE];
    UNROLLED
    for (int t = 0; t < WIDE; t++) {
        const Page *page = page_at(s, at + t * PAGE);
        keys[t] = page->keys;
        ahead[t] = row ? page->values : page_at(s, at + (WIDE + t) * PAGE)->keys;
    }
    sum_products(rows, sums, s->queries + row * QUERY_STRIDE, QUERY_STRIDE, keys, s->size, ahead);
    UNROLLED
    for (int r = 0; r < rows; r++) {
        UNROLLED
        for (int t = 0; t < WIDE; t++) {
            store(scores + (row + r) * SCORE_STRIDE + at + t * PAGE, sums[r][t], TILE);
        }
    }
}

// sums = weights * values, for `rows` rows from `row` and WIDE tiles from `column`, clamped to the head's last tile.
INLINE void sum_values(int rows, const Segment *s, int64_t row, int64_t column, const float *weights) {
    Floats sums[ACCUMULATOR_ROWS][WIDE] = {0};
    int64_t size = padded(s->size);
    int64_t columns[WIDE];
    UNROLLED
    for (int t = 0; t < WIDE; t++) {
        columns[t] = min64(column + t * TILE, size - TILE);
    }
    for (int64_t at = s->low, end; at < s->high; at = end) {
        end = min64(at / PAGE * PAGE + PAGE, s->high);
        const Half *values[WIDE], *ahead[WIDE];
        UNROLLED
        for (int t = 0; t < WIDE; t++) {
            values[t] = s->pages[at / PAGE].values + value_at(at, columns[t]);
            // The next columns. After the last, that is past the page, which is harmless.
            ahead[t] = (const Half *)((uintptr_t)values[t] + WIDE * TILE * PAGE * sizeof(Half));
        }
        sum_products(rows, sums, weights + row * SCORE_STRIDE + at, SCORE_STRIDE, values, end - at, ahead);
    }
    UNROLLED
    for (int r = 0; r < rows; r++) {
        UNROLLED
        for (int t = 0; t < WIDE; t++) {
            store(s->sums + (row + r) * size + columns[t], sums[r][t], TILE);
        }
    }
}

// Replaces each score with exp(score - peak). A masked key gets exactly 0, and so changes no sum.
INLINE Softmax softmax_row(float *scores, int32_t first, int32_t end, int32_t low, int32_t high) {
    Floats peaks = splat(-3e38f);
    Floats totals = {0};
    for (int32_t at = low; at < high; at += PAGE) {
        Floats x = load(scores + at, TILE);
        if (at < first || at + PAGE > end) {
            x = blend((LANE_NUMBERS + at >= first) & (LANE_NUMBERS + at < end), x, splat(-__builtin_inff()));
            store(scores + at, x, TILE);
        }
        peaks = maximum(peaks, x);
    }
    float peak = reduce_max(peaks);
    for (int32_t at = low; at < high; at += PAGE) {
        Floats weights = exponential(load(scores + at, TILE) - peak);
        store(scores + at, weights, TILE);
        totals += weights;
    }
    return (Softmax){peak, reduce_sum(totals)};
}

// Calls f(count, ...) for groups of rows that start at `r`. The count is a constant, so the sums stay in registers.
#define IN_GROUPS(rows, f, ...)                                                                                        \
    for (int64_t r = 0; rows - r > 0;) {                                                                               \
        int64_t left = rows - r;                                                                                       \
        if (left >= ACCUMULATOR_ROWS && left != 8) {                                                                   \
            f(ACCUMULATOR_ROWS, __VA_ARGS__);                                                                          \
            r += ACCUMULATOR_ROWS;                                                                                     \
        } else if (left >= 8 && ACCUMULATOR_ROWS > 8) {                                                                \
            f(8, __VA_ARGS__);                                                                                         \
            r += 8;                                                                                                    \
        } else if (left >= 4) {                                                                                        \
            f(4, __VA_ARGS__);                                                                                         \
            r += 4;                                                                                                    \
        } else if (left == 3) {                                                                                        \
            f(3, __VA_ARGS__);                                                                                         \
            r += 3;                                                                                                    \
        } else if (left == 2) {                                                                                        \
            f(2, __VA_ARGS__);                                                                                         \
            r += 2;                                                                                                    \
        } else {                                                                                                       \
            f(1, __VA_ARGS__);                                                                                         \
            r += 1;                                                                                                    \
        }                                                                                                              \
    }

KERNEL void attend(const Segment *s) {
    _Alignas(64) float scores[QUERIES * SCORE_STRIDE];
    _Static_assert(sizeof scores <= KERNEL_STACK, "too much stack");
    int32_t low = s->low / PAGE * PAGE;
    for (int32_t at = low; at < s->high; at += WIDE * PAGE) {
        IN_GROUPS(s->rows, score_keys, s, r, at, scores);
    }
    for (int64_t r = 0; r < s->rows; r++) {
        s->softmax[r] = softmax_row(scores + r * SCORE_STRIDE, s->first[r], s->end[r], low, s->high);
    }
    for (int64_t column = 0; column < s->size; column += WIDE * TILE) {
        IN_GROUPS(s->rows, sum_values, s, r, column, scores);
    }
}
