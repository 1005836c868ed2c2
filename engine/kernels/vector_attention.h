// Attention over one segment. The file that includes this defines HELD: how many Floats its registers can sum into.
enum { SCORE_STRIDE = SEGMENT + TILE };

KERNEL void narrow(const float *x, int64_t size, Half *halves) {
    for (int64_t at = 0; at < size; at += TILE) {
        Floats held = smaller(larger(load(x + at, size - at), splat(-LARGEST_HALF)), splat(LARGEST_HALF));
        Halves rounded = __builtin_convertvector(held, Halves);
        memcpy(halves + at, &rounded, sizeof rounded);
    }
}

// sums[r] += a[r, k] * b[k], in the order of k. `ahead` is what will be read later, and is fetched meanwhile.
INLINE void sum_products(int rows, Floats *sums, const float *a, int stride, const Half *b, int64_t count,
                         const Half *ahead) {
    _Pragma("GCC unroll 1") for (int64_t k = 0; k < count; k++) { // Unrolled, it spills.
        if (ahead) __builtin_prefetch(ahead + k * TILE, 0, 2);
        Floats column = widen(b + k * TILE);
        UNROLLED for (int r = 0; r < rows; r++) sums[r] += a[r * stride + k] * column;
    }
}

INLINE void score(int rows, const float *queries, int64_t size, const Half *keys, const Half *ahead, float *scores) {
    Floats sums[HELD] = {0};
    sum_products(rows, sums, queries, QUERY_STRIDE, keys, size, ahead);
    UNROLLED for (int r = 0; r < rows; r++) store(scores + r * SCORE_STRIDE, sums[r], TILE);
}

INLINE void weigh(int rows, const Segment *s, const float *weights, int64_t column, float *y) {
    Floats sums[HELD] = {0};
    for (int64_t at = s->low, end; at < s->high; at = end) {
        end = least(at / PAGE * PAGE + PAGE, s->high);
        const Half *values = s->pages[at / PAGE].values + value_at(at, column);
        sum_products(rows, sums, weights + at, SCORE_STRIDE, values, end - at, NULL);
    }
    UNROLLED for (int r = 0; r < rows; r++) store(y + r * padded(s->size), sums[r], TILE);
}

// Scores become weights. A key that the row does not see gets exactly 0, and so changes no sum.
INLINE Softmax soften(float *scores, int32_t first, int32_t end, int32_t low, int32_t high) {
    const Ints lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Floats peaks = splat(-3e38f), totals = {0};
    for (int32_t at = low; at < high; at += PAGE) {
        Floats x = load(scores + at, TILE);
        if (at < first || at + PAGE > end) {
            x = choose((lanes + at >= first) & (lanes + at < end), x, splat(-__builtin_inff()));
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
    for (int32_t at = low; at < s->high; at += PAGE) {
        const Page *page = s->pages + at / PAGE;
        const Half *next = page[at + PAGE < s->high].keys;
        IN_GROUPS(s->rows, score, s->queries + r * QUERY_STRIDE, s->size, page->keys, r ? page->values : next,
                  scores + r * SCORE_STRIDE + at);
    }
    for (int64_t r = 0; r < s->rows; r++)
        s->softmax[r] = soften(scores + r * SCORE_STRIDE, s->first[r], s->end[r], low, s->high);
    for (int64_t column = 0; column < s->size; column += TILE) {
        IN_GROUPS(s->rows, weigh, s, scores + r * SCORE_STRIDE, column, s->sums + r * padded(s->size) + column);
    }
}
