// Linear: up to three products of one input, which is normed and rounded once.
//
//   x [..., K], gain [K]?, multiplier and residual [..., N]?, then each product's packed weights and bias [N]?,
//   and limits [1 + products, 2]?, which clamp x after its norm, and each product before its activation
//
// With a gain, x is RMS-normed first. The activation, multiplier and residual belong to the first product. If `gated`,
// the first product multiplies the second, and there is one result. `scale` is the cap of SOFTCAP.
#include "operators.h"

enum { X, GAIN, MULTIPLIER, RESIDUAL, WEIGHTS, BIAS, LIMITS = WEIGHTS + 2 * MATRICES };
enum { TASK_BYTES = 32768, ROUNDED_TOGETHER = 4 };

typedef struct {
    const Call *call;
    Inputs *inputs; // [groups of ROWS rows, blocks, rows of the group]
    float *y[MATRICES];
    int64_t rows, size, blocks, matrices, span, spans;
} Job;

static void round_rows(void *data, size_t task) {
    const Job *job = data;
    const Attributes *a = &job->call->attributes;
    const float *gain = job->call->inputs[GAIN].data;
    for (int64_t row = task * ROUNDED_TOGETHER; row < least((task + 1) * ROUNDED_TOGETHER, job->rows); row++) {
        const float *x = (const float *)job->call->inputs[X].data + row * job->size;
        int64_t first = row / ROWS * ROWS;
        a->variant->round(x, gain ? inverse_rms(x, job->size, a->epsilon) : 1, gain, job->call->inputs[LIMITS].data,
                          job->size, a->bits == 7, job->inputs + first * job->blocks + row - first,
                          least(ROWS, job->rows - first));
    }
}

// One group of rows by a span of tiles. The matrices' tiles are numbered through, unless they are gated.
static void multiply_span(void *data, size_t task) {
    const Job *job = data;
    const Attributes *a = &job->call->attributes;
    const Tensor *inputs = job->call->inputs;
    int64_t row = task / job->spans * ROWS, start = task % job->spans * job->span;
    for (int64_t m = 0; m < job->matrices; m++) {
        int64_t outputs = a->widths[m], tiles = pieces(outputs, TILE);
        const float *bias = inputs[BIAS + 2 * m].data, *residual = m ? NULL : inputs[RESIDUAL].data;
        const float *multiplier = !m ? inputs[MULTIPLIER].data : a->gated ? job->y[0] : NULL;
        int64_t first = most(start, 0) * TILE, end = least((start + job->span) * TILE, outputs);
        int64_t at = row * outputs + first;
        if (first < end)
            a->variant->multiply(&(Product){
                .tiles =
                    (const uint8_t *)inputs[WEIGHTS + 2 * m].data + first / TILE * tile_bytes(a->bits, job->blocks),
                .inputs = job->inputs + row * job->blocks,
                .blocks = job->blocks,
                .rows = least(ROWS, job->rows - row),
                .bits = a->bits,
                .activation = m ? IDENTITY : a->activation,
                .cap = a->scale,
                .limits = given(inputs + LIMITS) ? (const Limits *)inputs[LIMITS].data + 1 + m : NULL,
                .bias = bias ? bias + first : NULL,
                .multiplier = multiplier ? multiplier + at : NULL,
                .residual = residual ? residual + at : NULL,
                .y = job->y[a->gated ? 0 : m] + at,
                .width = end - first,
                .stride = outputs,
            });
        if (!a->gated) start -= tiles;
    }
}

static const char *run(Call *call) {
    const Attributes *a = &call->attributes;
    const Tensor *in = call->inputs;
    Job job = {.call = call, .rows = height(in + X), .size = width(in + X), .blocks = pieces(width(in + X), BLOCK)};
    REQUIRE(job.size > 0 && (a->bits == 4 || a->bits == 7 || a->bits == 8));
    REQUIRE(absent_or(in + GAIN, job.size) && absent_or(in + MULTIPLIER, job.rows * a->widths[0]));
    REQUIRE(absent_or(in + RESIDUAL, job.rows * a->widths[0]));
    REQUIRE(!a->gated || (a->widths[0] == a->widths[1] && !a->widths[2]));
    int64_t tiles = 0, bytes = tile_bytes(a->bits, job.blocks);
    for (int64_t m = 0; m < MATRICES && a->widths[m] > 0; m++, job.matrices++) {
        const Tensor *weights = in + WEIGHTS + 2 * m;
        REQUIRE(height(weights) == pieces(a->widths[m], TILE) && width(weights) == bytes);
        REQUIRE(absent_or(in + BIAS + 2 * m, a->widths[m]));
        if (m && a->gated) continue;
        Tensor y = in[X];
        y.shape[y.rank - 1] = a->widths[m];
        REQUIRE(make_output(call, 1 + m, &y));
        job.y[m] = y.data, tiles += height(weights);
    }
    REQUIRE(absent_or(in + LIMITS, 2 + 2 * job.matrices));
    Tensor scratch = {.rank = 1, .shape = {job.rows * job.blocks * sizeof(Inputs)}};
    REQUIRE(make_output(call, 0, &scratch));
    job.inputs = scratch.data;
    // The pool gives a thread neighboring tasks, so small ones still read memory in long runs.
    job.span = pieces(TASK_BYTES, WIDEST * bytes) * WIDEST, job.spans = pieces(tiles, job.span);
    REQUIRE(in_parallel(call, round_rows, pieces(job.rows, ROUNDED_TOGETHER), &job));
    REQUIRE(in_parallel(call, multiply_span, pieces(job.rows, ROWS) * job.spans, &job));
    return NULL;
}

const Operator linear = {"Linear", "FFFFBFBFBFF", "BFFF", run};
