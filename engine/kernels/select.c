// Select: some tokens and columns of a tensor, scaled. It does the work of Gather, Slice and Mul inside a chain.
//
//   x [1, tokens, ...], rows [count]?
//   y [1, count, size] = x[0, rows, offset : offset + size] * scale
//
// All of a token's numbers count as its columns. Without rows, it takes every token, and with a size of 0 every column.
#include "operators.h"

enum { X, CHOSEN };

typedef struct {
    const Call *call;
    float *y;
    int64_t rows, size, stride;
} Job;

static void select_rows(void *data, size_t task) {
    const Job *job = data;
    const Attributes *a = &job->call->attributes;
    const int64_t *chosen = job->call->inputs[CHOSEN].data;
    int64_t share = rows_per_task(job->rows, job->size);
    for (int64_t row = task * share; row < min64((task + 1) * share, job->rows); row++) {
        const float *x = (const float *)job->call->inputs[X].data + (chosen ? chosen[row] : row) * job->stride;
        a->variant->rows->scale(x + a->offset, a->scale, NULL, NULL, 1, job->size, job->y + row * job->size);
    }
}

static const char *run(Call *call) {
    const Attributes *a = &call->attributes;
    const Tensor *x = call->inputs + X;
    const Tensor *chosen = call->inputs + CHOSEN;
    REQUIRE(x->rank >= 3 && x->shape[0] == 1 && chosen->rank <= 1);
    Job job = {.call = call, .rows = present(chosen) ? width(chosen) : x->shape[1], .stride = 1};
    for (int64_t i = 2; i < x->rank; i++) {
        job.stride *= x->shape[i];
    }
    job.size = a->size ? a->size : job.stride;
    REQUIRE(job.size > 0 && a->offset >= 0 && a->offset + job.size <= job.stride);
    const int64_t *rows = chosen->data;
    for (int64_t i = 0; i < width(chosen); i++) {
        REQUIRE(rows[i] >= 0 && rows[i] < x->shape[1]);
    }
    Tensor y = {.rank = 3, .shape = {1, job.rows, job.size}};
    REQUIRE(allocate_output(call, 0, &y));
    job.y = y.data;
    parallel_for(select_rows, ceil_div(job.rows, rows_per_task(job.rows, job.size)), &job);
    return NULL;
}

const Operator selection = {"Select", "FL", "F", run};
