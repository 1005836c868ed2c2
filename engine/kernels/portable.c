// The reference: the matmul and attention in plain C, a number at a time.
#include "vectors.h"
#include <math.h>

#include "vector_rows.h"

static float widen(const void *from) {
    _Float16 half;
    memcpy(&half, from, sizeof half);
    return half;
}

static float clamp(float x, const ClampRange *limits) {
    if (!limits) {
        return x;
    }
    if (x < limits->low) {
        return limits->low;
    }
    return x > limits->high ? limits->high : x;
}

static void quantize_row(const float *x, float factor, const float *gain, const ClampRange *limits, int64_t size,
                         int bits, QuantizedBlock *inputs, int64_t stride) {
    for (int64_t at = 0; at < size; at += BLOCK, inputs += stride) {
        float v[BLOCK] = {0};
        float peak = 0;
        float sums[2] = {0};
        float magnitudes[2] = {0};
        for (int64_t i = 0; i < min64(BLOCK, size - at); i++) {
            v[i] = clamp(gain ? x[at + i] * factor * gain[at + i] : x[at + i], limits);
            if (fabsf(v[i]) > peak || isnan(v[i])) {
                peak = fabsf(v[i]);
            }
            sums[i / 2 % 2] += v[i];
            magnitudes[i / 2 % 2] += fabsf(v[i]);
        }
        float lowest = fmaxf(magnitudes[0] + fabsf(sums[0]), magnitudes[1] + fabsf(sums[1])) * BOUND;
        if (bits == 7 && lowest > peak) {
            peak = lowest;
        }
        *inputs = (QuantizedBlock){.scale = peak / 127};
        for (int i = 0; i < BLOCK && peak > MIN_PEAK && isfinite(peak); i++) {
            inputs->codes[i] = (int8_t)rint((double)v[i] * (127 / peak));
            inputs->sum += inputs->codes[i];
        }
    }
}

static float activate(float x, Activation activation, float cap) {
    switch (activation) {
    case GELU:
        return 0.5f * x * (1 + tanhf(0.797884561f * (x + 0.044715f * x * x * x)));
    case SILU:
        return x / (1 + expf(-x));
    case SOFTCAP:
        return cap * tanhf(x / cap);
    default:
        return x;
    }
}

static void matmul(const Matmul *p) {
    for (int64_t output = 0; output < p->width; output++) {
        const uint8_t *tile = p->tiles + output / TILE * tile_bytes(p->bits, p->blocks);
        int n = output % TILE;
        float sums[ROWS] = {0};
        for (int64_t b = 0; b < p->blocks; b++) {
            const uint8_t *codes = tile + tile_bytes(p->bits, b);
            const uint8_t *scales = codes + code_bytes(p->bits);
            const uint8_t *zeros = scales + TILE * sizeof(Half);
            int zero = p->bits != 4 ? zeros[n] : zeros[n % 8] >> n / 8 * 4 & 15;
            int16_t weights[BLOCK];
            for (int i = 0; i < BLOCK; i++) {
                int byte = codes[i / (32 / stored_bits(p->bits)) * 64 + 4 * n + i % 4];
                weights[i] = (p->bits != 4 ? byte : byte >> (i & 4) & 15) - zero;
            }
            float scale = widen(scales + n * sizeof(Half));
            for (int64_t r = 0; r < p->rows; r++) {
                const QuantizedBlock *inputs = p->inputs + b * p->rows + r;
                int32_t dot = 0;
                for (int i = 0; i < BLOCK; i++) {
                    dot += weights[i] * inputs->codes[i];
                }
                sums[r] += dot * (scale * inputs->scale);
            }
        }
        for (int64_t r = 0; r < p->rows; r++) {
            float y = sums[r] * ((const float *)tile)[n] + (p->bias ? p->bias[output] : 0);
            int64_t at = r * p->stride + output;
            y = activate(clamp(y, p->limits), p->activation, p->cap) * (p->multiplier ? p->multiplier[at] : 1);
            p->y[at] = y + (p->residual ? p->residual[at] : 0);
        }
    }
}

static void to_half(const float *x, int64_t size, Half *halves) {
    for (int64_t i = 0; i < padded(size); i++) {
        float value = 0;
        if (i < size) {
            value = fabsf(x[i]) > MAX_HALF ? copysignf(MAX_HALF, x[i]) : x[i];
        }
        _Float16 half = value;
        memcpy(halves + i, &half, sizeof half);
    }
}

static void attend(const Segment *s) {
    for (int64_t r = 0; r < s->rows; r++) {
        float scores[SEGMENT] = {0};
        float peak = -INFINITY;
        float total = 0;
        float *sums = s->sums + r * padded(s->size);
        for (int at = s->first[r]; at < s->end[r]; at++) {
            for (int64_t d = 0; d < s->size; d++) {
                scores[at] += s->queries[r * QUERY_STRIDE + d] * widen(s->pages[at / PAGE].keys + key_at(at, d));
            }
            peak = fmaxf(peak, scores[at]);
        }
        memset(sums, 0, s->size * sizeof(float));
        for (int at = s->first[r]; at < s->end[r]; at++) {
            float weight = expf(scores[at] - peak);
            total += weight;
            for (int64_t d = 0; d < s->size; d++) {
                sums[d] += weight * widen(s->pages[at / PAGE].values + value_at(at, d));
            }
        }
        s->softmax[r] = (Softmax){peak, total};
    }
}

static void attend_rounded(const RoundedSegment *s, RoundedQueries *q) {
    int64_t size = wide_padded(s->size);
    for (int64_t r = 0; r < q->rows; r++) {
        float scores[SEGMENT];
        float peak = -INFINITY;
        float total = 0;
        double sums[MAX_HEAD_SIZE] = {0};
        for (int64_t at = 0; at < s->count; at++) {
            int64_t dot = 0;
            for (int64_t d = 0; d < s->size; d++) {
                dot += q->codes[r * size + d] * s->keys[pair_at(size, d, at)];
            }
            scores[at] = dot * s->key_scales[at];
            peak = fmaxf(peak, scores[at]);
        }
        for (int64_t at = 0; at < s->count; at++) {
            float weight = rintf(WEIGHT_PEAK * expf((scores[at] - peak) * q->scales[r]));
            total += weight;
            for (int64_t d = 0; d < s->size; d++) {
                sums[d] += weight * s->values[pair_at(SEGMENT, at, d)];
            }
        }
        peak *= q->scales[r];
        float highest = fmaxf(q->peaks[r], peak);
        float kept = expf(q->peaks[r] - highest);
        float added = expf(peak - highest);
        q->peaks[r] = highest;
        q->totals[r] = q->totals[r] * kept + total * added;
        for (int64_t d = 0; d < size; d++) {
            q->sums[r * size + d] = q->sums[r * size + d] * kept + sums[d] * s->value_scales[d] * added;
        }
    }
}

const Variant portable = {"portable", quantize_row, matmul, to_half, attend, attend_rounded, &row_kernels};
