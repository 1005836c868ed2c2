#include "heads.h"
#include "vectors.h"
#include <math.h>

const char *check_heads(const Call *call) {
    const Tensor *in = call->inputs;
    int64_t size = call->attributes.size;
    REQUIRE(size > 0 && size <= MAX_HEAD_SIZE);
    REQUIRE(present(in + K) == present(in + V) && absent_or_size(in + V, height(in + K) * width(in + K)));
    REQUIRE(present(in + COS) == present(in + SIN) && absent_or_size(in + SIN, height(in + COS) * (size / 2)));
    REQUIRE(!present(in + COS) || (2 * width(in + COS) == size && height(in + COS) >= height(in + K)));
    for (int which = Q; which <= V; which++) {
        REQUIRE(absent_or_size(in + GAINS + which, size));
    }
    return NULL;
}

void prepare_head(const Call *call, int which, int64_t from, int64_t token, float *restrict y) {
    const Tensor *in = call->inputs;
    const float *x = (const float *)in[which].data + from;
    const float *gain = in[GAINS + which].data;
    int64_t size = call->attributes.size;
    int64_t half = size / 2;
    float scale = which == Q ? call->attributes.scale : 1;
    if (gain) {
        scale *= inverse_rms(x, size, call->attributes.epsilon);
    }
    for (int64_t d = 0; size - d > 0; d += TILE) {
        int64_t left = size - d;
        store(y + d, load(x + d, left) * scale * (gain ? load(gain + d, left) : splat(1)), left);
    }
    if (which == V || !present(in + COS)) {
        return;
    }
    const float *cosines = (const float *)in[COS].data + token * half;
    const float *sines = (const float *)in[SIN].data + token * half;
    for (int64_t d = 0; half - d > 0; d += TILE) {
        int64_t left = half - d;
        Floats a = load(y + d, left);
        Floats b = load(y + half + d, left);
        Floats cosine = load(cosines + d, left);
        Floats sine = load(sines + d, left);
        store(y + d, a * cosine - b * sine, left);
        store(y + half + d, b * cosine + a * sine, left);
    }
}

void merge_segment(float *restrict y, int64_t size, Softmax *running, Softmax new, const float *sums, bool last) {
    Softmax old = *running;
    if (old.total == 0) {
        *running = new;
        memcpy(y, sums, size * sizeof(float));
    } else if (new.total != 0) {
        float rescale = expf(-fabsf(old.peak - new.peak));
        float a = old.peak < new.peak ? rescale : 1;
        float b = old.peak < new.peak ? 1 : rescale;
        *running = (Softmax){fmaxf(old.peak, new.peak), old.total * a + new.total * b};
        for (int64_t d = 0; d < size; d += TILE) {
            store(y + d, load(y + d, size - d) * a + load(sums + d, TILE) * b, size - d);
        }
    }
    for (int64_t d = 0; last && d < size; d += TILE) {
        store(y + d, load(y + d, size - d) * (1 / running->total), size - d);
    }
}
