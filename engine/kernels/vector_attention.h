// Attention over one segment. The file that includes this defines WIDE, and HELD: how many rows of
// WIDE tiles its registers can sum into.
enum { SCORE_STRIDE = SEGMENT + TILE }; // With room for a page past the end.

KERNEL void narrow(const float *x, int64_t size, Half *halves) {
    for (int64_t at = 0; at < size; at += TILE) {
        Floats held = smaller(larger(load(x + at, size - at), splat(-LARGEST_HALF)), splat(LARGEST_HALF));
        Halves rounded = __builtin_convertvector(held, Halves);
        memcpy(halves + at, &rounded, sizeof rounded);
    }
}

// sums[r] += a[r, k] * b[k], in the order of k. What lies `ahead` will be read later, and is fetched meanwhile.
INLINE void sum_products(int rows, Floats (*sums)[WIDE], const float *a, int stride, const Half **b, int64_t count,
                         const Half **ahead) {
    _Pragma("GCC unroll 1") for (int64_t k = 0; k < count; k++) { // Unrolled, it spills.
        Floats columns[WIDE];
        UNROLLED for (int t = 0; t < WIDE; t++) {
            if (ahead) __builtin_prefetch(ahead[t] + k * TILE, 0, 2);
            columns[t] = widen(b[t] + k * TILE);
        }
        UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int t = 0; t < WIDE; t++) sums[r][t] +=
            a[r * stride + k] * columns[t];
    }
}

// The last page stands in for any that would lie past the end, as does the last tile of a head below.
INLINE const Page *page_at(const Segment *s, int64_t at) { return s->pages + least(at, s->high - 1) / PAGE; }

INLINE void score(int rows, const Segment *s, int64_t row, int64_t at, float *scores) {
    Floats sums[HELD][WIDE] = {0};
    const Half *keys[WIDE], *ahead[WIDE];
    UNROLLED for (int t = 0; t < WIDE; t++) {
        const Page *page = page_at(s, at + t * PAGE);
        keys[t] = page->keys, ahead[t] = row ? page->values : page_at(s, at + (WIDE + t) * PAGE)->keys;
    }
    sum_products(rows, sums, s->queries + row * QUERY_STRIDE, QUERY_STRIDE, keys, s->size, ahead);
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int t = 0; t < WIDE; t++)
        store(scores + (row + r) * SCORE_STRIDE + at + t * PAGE, sums[r][t], TILE);
}

INLINE void weigh(int rows, const Segment *s, int64_t row, int64_t column, const float *weights) {
    Floats sums[HELD][WIDE] = {0};
    int64_t size = padded(s->size), columns[WIDE];
    UNROLLED for (int t = 0; t < WIDE; t++) columns[t] = least(column + t * TILE, size - TILE);
    for (int64_t at = s->low, end; at < s->high; at = end) {
        end = least(at / PAGE * PAGE + PAGE, s->high);
        const Half *values[WIDE];
        UNROLLED for (int t = 0; t < WIDE; t++) values[t] = s->pages[at / PAGE].values + value_at(at, columns[t]);
        sum_products(rows, sums, weights + row * SCORE_STRIDE + at, SCORE_STRIDE, values, end - at, NULL);
    }
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int t = 0; t < WIDE; t++)
        store(s->sums + (row + r) * size + columns[t], sums[r][t], TILE);
}

// Scores become weights. A key that the row does not see gets exactly 0, and so changes no sum.
INLINE Softmax soften(float *scores, int32_t first, int32_t end, int32_t low, int32_t high) {
    Floats peaks = splat(-3e38f), totals = {0};
    for (int32_t at = low; at < high; at += PAGE) {
        Floats x = load(scores + at, TILE);
        if (at < first || at + PAGE > end) {
            x = choose((LANE_NUMBERS + at >= first) & (LANE_NUMBERS + at < end), x, splat(-__builtin_inff()));
            store(scores + at, x, TILE);
        }
        peaks = larger(peaks, x);
    }
    float peak = FOLD(larger, peaks);
    for (int32_t at = low; at < high; at += PAGE) {
        Floats weights = exponential(load(scores + at, TILE) - peak);
        store(scores + at, weights, TILE);
        totals += weights;
    }
    return (Softmax){peak, FOLD(plus, totals)};
}

// Calls f(count, ...) for groups of rows that start at `r`. The count is a constant, so the sums stay in registers.
#define IN_GROUPS(rows, f, ...)                                                                                        \
    for (int64_t r = 0, left; (left = rows - r) > 0;)                                                                  \
        if (left >= HELD && left != 8) f(HELD, __VA_ARGS__), r += HELD;                                                \
        else if (left >= 8 && HELD > 8) f(8, __VA_ARGS__), r += 8;                                                     \
        else if (left >= 4) f(4, __VA_ARGS__), r += 4;                                                                 \
        else if (left == 3) f(3, __VA_ARGS__), r += 3;                                                                 \
        else if (left == 2) f(2, __VA_ARGS__), r += 2;                                                                 \
        else f(1, __VA_ARGS__), r += 1

KERNEL void attend(const Segment *s) {
    _Alignas(64) float scores[QUERIES * SCORE_STRIDE];
    int32_t low = s->low / PAGE * PAGE;
    for (int32_t at = low; at < s->high; at += WIDE * PAGE) {
        IN_GROUPS(s->rows, score, s, r, at, scores);
    }
    for (int64_t r = 0; r < s->rows; r++)
        s->softmax[r] = soften(scores + r * SCORE_STRIDE, s->first[r], s->end[r], low, s->high);
    for (int64_t column = 0; column < s->size; column += WIDE * TILE) {
        IN_GROUPS(s->rows, weigh, s, r, column, scores);
    }
}
