// Norm: an RMS norm and the residual connection around it, in one pass.
//
//   x [..., heads * size], gain [size], residual [as x]?
//   y = (rms_norm(x) * gain + residual) * scale, head by head
//
// It is memory-bound, so all variants share this code.
#include "operators.h"
#include "vectors.h"
#include <math.h>

enum { X, GAIN, RESIDUAL };

float inverse_rms(const float *x, int64_t size, float epsilon) {
    Floats sums = {0};
    for (int64_t at = 0; at < size; at += TILE) {
        sums += load(x + at, size - at) * load(x + at, size - at);
    }
    return 1 / sqrtf(reduce_sum(sums) / size + epsilon);
}

static void norm_heads(void *data, size_t task) {
    const Norm *job = data;
    const float *gain = job->gain;
    const float *residual = job->residual;
    float scale = job->attributes->scale;
    int64_t size = job->size;
    int64_t span = rows_per_task(job->heads, size);
    for (int64_t head = task * span; head < min64((task + 1) * span, job->heads); head++) {
        const float *x = job->x + head * size;
        float *y = job->y + head * size;
        float factor = inverse_rms(x, size, job->attributes->epsilon);
        for (int64_t at = 0; size - at > 0; at += TILE) {
            int64_t left = size - at;
            Floats added = residual ? load(residual + head * size + at, left) : splat(0);
            store(y + at, (load(x + at, left) * factor * load(gain + at, left) + added) * scale, left);
        }
    }
}

bool run_norm(Call *call, Norm *job) {
    return parallel_for(call, norm_heads, ceil_div(job->heads, rows_per_task(job->heads, job->size)), job);
}

static const char *run(Call *call) {
    const Tensor *in = call->inputs;
    int64_t size = call->attributes.size;
    int64_t floats = height(in + X) * width(in + X);
    REQUIRE(size > 0 && width(in + X) % size == 0 && present(in + GAIN) && absent_or_size(in + GAIN, size));
    REQUIRE(absent_or_size(in + RESIDUAL, floats));
    Tensor y = in[X];
    REQUIRE(allocate_output(call, 0, &y));
    Norm job = {&call->attributes, in[X].data, in[GAIN].data, in[RESIDUAL].data, y.data, floats / size, size};
    REQUIRE(run_norm(call, &job));
    return NULL;
}

const Operator norm = {"Norm", "FFF", "F", run};
