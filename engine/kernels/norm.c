// Norm: an RMS norm and the residual connection around it, in one pass.
//
//   x [..., heads * size], gain [size], residual [as x]?
//   y = (rms_norm(x) * gain + residual) * scale, head by head
//
// It is bound by memory, so all variants share this code.
#include "operators.h"
#include "vectors.h"
#include <math.h>

enum { X, GAIN, RESIDUAL };
enum { TASK_FLOATS = 8192 };

float inverse_rms(const float *x, int64_t size, float epsilon) {
    Floats sums = {0};
    for (int64_t at = 0; at < size; at += TILE) sums += load(x + at, size - at) * load(x + at, size - at);
    return 1 / sqrtf(FOLD(plus, sums) / size + epsilon);
}

typedef struct {
    const Call *call;
    float *y;
    int64_t heads, span; // In all rows together, and in one task.
} Job;

static void norm_heads(void *data, size_t task) {
    const Job *job = data;
    const Tensor *in = job->call->inputs;
    const float *gain = in[GAIN].data, *residual = in[RESIDUAL].data;
    float scale = job->call->attributes.scale;
    int64_t size = job->call->attributes.size;
    for (int64_t head = task * job->span; head < least((task + 1) * job->span, job->heads); head++) {
        const float *x = (const float *)in[X].data + head * size;
        float *restrict y = job->y + head * size, factor = inverse_rms(x, size, job->call->attributes.epsilon);
        for (int64_t at = 0, left; (left = size - at) > 0; at += TILE) {
            Floats added = residual ? load(residual + head * size + at, left) : splat(0);
            store(y + at, (load(x + at, left) * factor * load(gain + at, left) + added) * scale, left);
        }
    }
}

static const char *run(Call *call) {
    const Tensor *in = call->inputs;
    int64_t size = call->attributes.size, rows = height(in + X);
    REQUIRE(size > 0 && width(in + X) % size == 0 && given(in + GAIN) && absent_or(in + GAIN, size));
    REQUIRE(absent_or(in + RESIDUAL, rows * width(in + X)));
    Tensor y = in[X];
    REQUIRE(make_output(call, 0, &y));
    Job job = {call, y.data, rows * width(in + X) / size, pieces(TASK_FLOATS, size)};
    REQUIRE(in_parallel(call, norm_heads, pieces(job.heads, job.span), &job));
    return NULL;
}

const Operator norm = {"Norm", "FFF", "F", run};
