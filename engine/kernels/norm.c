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
enum { TASK_FLOATS = 8192 };

float inverse_rms(const float *x, int64_t size, float epsilon) {
    Floats sums = {0};
    for (int64_t at = 0; at < size; at += TILE) {
        sums += load(x + at, size - at) * load(x + at, size - at);
    }
    return 1 / sqrtf(reduce_sum(sums) / size + epsilon);
}

typedef struct {
    const Call *call;
    float *y;
    int64_t heads; // In all rows together.
    int64_t span;  // Heads per task.
} Job;

static void norm_heads(void *data, size_t task) {
    const Job *job = data;
    const Tensor *in = job->call->inputs;
    const float *gain = in[GAIN].data;
    const float *residual = in[RESIDUAL].data;
    float scale = job->call->attributes.scale;
    int64_t size = job->call->attributes.size;
    for (int64_t head = task * job->span; head < min64((task + 1) * job->span, job->heads); head++) {
        const float *x = (const float *)in[X].data + head * size;
        float *restrict y = job->y + head * size;
        float factor = inverse_rms(x, size, job->call->attributes.epsilon);
        for (int64_t at = 0; size - at > 0; at += TILE) {
            int64_t left = size - at;
            Floats added = residual ? load(residual + head * size + at, left) : splat(0);
            store(y + at, (load(x + at, left) * factor * load(gain + at, left) + added) * scale, left);
        }
    }
}

static const char *run(Call *call) {
    const Tensor *in = call->inputs;
    int64_t size = call->attributes.size;
    int64_t rows = height(in + X);
    REQUIRE(size > 0 && width(in + X) % size == 0 && present(in + GAIN) && absent_or_size(in + GAIN, size));
    REQUIRE(absent_or_size(in + RESIDUAL, rows * width(in + X)));
    Tensor y = in[X];
    REQUIRE(allocate_output(call, 0, &y));
    Job job = {call, y.data, rows * width(in + X) / size, ceil_div(TASK_FLOATS, size)};
    REQUIRE(parallel_for(call, norm_heads, ceil_div(job.heads, job.span), &job));
    return NULL;
}

const Operator norm = {"Norm", "FFF", "F", run};
