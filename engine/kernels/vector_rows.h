// Single passes over a row. They need no instruction set's own operations, so the portable variant has them too.

// Without fused multiply-adds, every variant rounds a head alike.
#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#else
#pragma GCC optimize("fp-contract=off")
#endif

KERNEL float inverse_rms(const float *x, int64_t size, float epsilon) {
    Floats sums = {0};
    for (int64_t at = 0; size - at > 0; at += TILE) {
        Floats v = load(x + at, size - at);
        sums += v * v;
    }
    return 1 / __builtin_sqrtf(reduce_sum(sums) / size + epsilon);
}

KERNEL void scale_row(const float *x, float factor, const float *gain, const float *residual, float scale, int64_t size,
                      float *y) {
    for (int64_t at = 0; size - at > 0; at += TILE) {
        int64_t left = size - at;
        Floats gains = gain ? load(gain + at, left) : splat(1);
        Floats added = residual ? load(residual + at, left) : splat(0);
        store(y + at, (load(x + at, left) * factor * gains + added) * scale, left);
    }
}

KERNEL void rotate(float *y, const float *cosines, const float *sines, int64_t half) {
    for (int64_t at = 0; half - at > 0; at += TILE) {
        int64_t left = half - at;
        Floats a = load(y + at, left);
        Floats b = load(y + half + at, left);
        Floats cosine = load(cosines + at, left);
        Floats sine = load(sines + at, left);
        store(y + at, a * cosine - b * sine, left);
        store(y + half + at, b * cosine + a * sine, left);
    }
}

KERNEL void merge_segment(float *y, int64_t size, Softmax *running, Softmax new, const float *sums, bool last) {
    Softmax old = *running;
    if (old.total == 0) {
        *running = new;
        for (int64_t at = 0; size - at > 0; at += TILE) {
            store(y + at, load(sums + at, TILE), size - at);
        }
    } else if (new.total != 0) {
        float peak = old.peak < new.peak ? new.peak : old.peak;
        Floats factors = exponential((Floats){old.peak, new.peak} - peak);
        *running = (Softmax){peak, old.total * factors[0] + new.total *factors[1]};
        for (int64_t at = 0; size - at > 0; at += TILE) {
            store(y + at, load(y + at, size - at) * factors[0] + load(sums + at, TILE) * factors[1], size - at);
        }
    }
    if (last) {
        scale_row(y, 1 / running->total, NULL, NULL, 1, size, y);
    }
}

KERNEL float row_peak(const float *x, int64_t size) {
    Floats peaks = splat(-__builtin_inff());
    for (int64_t at = 0; size - at > 0; at += TILE) {
        Floats v = load(x + at, size - at);
        if (size - at < TILE) {
            v = blend(LANE_NUMBERS < (int32_t)(size - at), v, peaks);
        }
        peaks = maximum(peaks, blend(v < __builtin_inff(), v, splat(__builtin_inff())));
    }
    return reduce_max(peaks);
}

static const RowKernels row_kernels = {inverse_rms, scale_row, rotate, merge_segment, row_peak};
