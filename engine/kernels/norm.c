// Norm: an RMS norm and the residual connection around it, in one pass.
//
//   x [..., heads * size], gain [size], residual [as x]?
//   y = (rms_norm(x) * gain + residual) * scale, head by head
#include "operators.h"

enum { X, GAIN, RESIDUAL };

static void norm_heads(void *data, size_t task) {
    const Norm *job = data;
    const Attributes *a = job->attributes;
    const RowKernels *rows = a->variant->rows;
    int64_t size = job->size;
    int64_t span = rows_per_task(job->heads, size);
    for (int64_t head = task * span; head < min64((task + 1) * span, job->heads); head++) {
        const float *x = job->x + head * size;
        const float *residual = job->residual ? job->residual + head * size : NULL;
        rows->scale(x, rows->inverse_rms(x, size, a->epsilon), job->gain, residual, a->scale, size,
                    job->y + head * size);
    }
}

void run_norm(Norm *job) { parallel_for(norm_heads, ceil_div(job->heads, rows_per_task(job->heads, job->size)), job); }

static const char *run(Call *call) {
    const Tensor *in = call->inputs;
    int64_t size = call->attributes.size;
    int64_t floats = height(in + X) * width(in + X);
    REQUIRE(size > 0 && width(in + X) % size == 0 && present(in + GAIN) && absent_or_size(in + GAIN, size));
    REQUIRE(absent_or_size(in + RESIDUAL, floats));
    Tensor y = in[X];
    REQUIRE(allocate_output(call, 0, &y));
    Norm job = {&call->attributes, in[X].data, in[GAIN].data, in[RESIDUAL].data, y.data, floats / size, size};
    run_norm(&job);
    return NULL;
}

const Operator norm = {"Norm", "FFF", "F", run};
