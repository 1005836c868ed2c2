// Linear: up to three matmuls of one input, which is normed and quantized once.
//
//   x [..., K], gain [K]?, multiplier and residual [..., N]?, then each matmul's packed weights and bias [N]?,
//   limits [1 + matmuls, 2]?, which clamp x after its norm, and each matmul's result before its activation,
//   and a post gain [N]?
//
// With a gain, x is RMS-normed first. The activation, multiplier and residual belong to the first matmul. If `gated`,
// the first result multiplies the second, and there is one output. With a post gain, the first result is RMS-normed
// before the residual is added, and the sum is multiplied by `scale`. `symmetric` promises that 8-bit weights
// all have the zero point 128.
#include "operators.h"

enum { X, GAIN, MULTIPLIER, RESIDUAL, WEIGHTS, BIAS, LIMITS = WEIGHTS + 2 * MATRICES, POST_GAIN };
enum { TASK_BYTES = 32768, ROWS_PER_READ = 8 }; // So many rows take about as long as reading their weights.

typedef struct {
    const Call *call;
    QuantizedBlock *inputs; // [groups of rows, blocks, rows of the group]
    float *y[MATRICES];
    int64_t rows, size, blocks, matrices;
    int64_t group; // Rows that one task multiplies.
    int64_t share; // Rows that one task quantizes.
    int64_t span;  // Tiles per task.
    int64_t spans; // Tasks per group of rows.
} Job;

static void quantize_rows(void *data, size_t task) {
    const Job *job = data;
    const Attributes *a = &job->call->attributes;
    const float *gain = job->call->inputs[GAIN].data;
    for (int64_t row = task * job->share; row < min64((task + 1) * job->share, job->rows); row++) {
        const float *x = (const float *)job->call->inputs[X].data + row * job->size;
        int64_t first = row / job->group * job->group;
        float factor = gain ? a->variant->rows->inverse_rms(x, job->size, a->epsilon) : 1;
        a->variant->quantize(x, factor, gain, job->call->inputs[LIMITS].data, job->size, a->bits,
                             job->inputs + first * job->blocks + row - first, min64(job->group, job->rows - first));
    }
}

// One group of rows by a span of tiles. Tile numbers run on from one matrix to the next, except that
// gated matrices share theirs, so that one task computes the same columns of both.
static void matmul_span(void *data, size_t task) {
    const Job *job = data;
    const Attributes *a = &job->call->attributes;
    const Tensor *inputs = job->call->inputs;
    int64_t row = task / job->spans * job->group;
    int64_t start = task % job->spans * job->span;
    for (int64_t m = 0; m < job->matrices; m++) {
        int64_t outputs = a->widths[m];
        int64_t tiles = ceil_div(outputs, TILE);
        const float *bias = inputs[BIAS + 2 * m].data;
        const float *residual = m || present(inputs + POST_GAIN) ? NULL : inputs[RESIDUAL].data;
        const float *multiplier = NULL;
        if (m == 0) {
            multiplier = inputs[MULTIPLIER].data;
        } else if (a->gated) {
            multiplier = job->y[0];
        }
        int64_t first = max64(start, 0) * TILE;
        int64_t end = min64((start + job->span) * TILE, outputs);
        int64_t at = row * outputs + first;
        if (first < end) {
            a->variant->matmul(&(Matmul){
                .tiles =
                    (const uint8_t *)inputs[WEIGHTS + 2 * m].data + first / TILE * tile_bytes(a->bits, job->blocks),
                .inputs = job->inputs + row * job->blocks,
                .blocks = job->blocks,
                .rows = min64(job->group, job->rows - row),
                .bits = a->bits,
                .symmetric = a->symmetric,
                .activation = m ? IDENTITY : a->activation,
                .cap = a->cap,
                .limits = present(inputs + LIMITS) ? (const ClampRange *)inputs[LIMITS].data + 1 + m : NULL,
                .bias = bias ? bias + first : NULL,
                .multiplier = multiplier ? multiplier + at : NULL,
                .residual = residual ? residual + at : NULL,
                .y = job->y[a->gated ? 0 : m] + at,
                .width = end - first,
                .stride = outputs,
            });
        }
        if (!a->gated) {
            start -= tiles;
        }
    }
}

static const char *run(Call *call) {
    const Attributes *a = &call->attributes;
    const Tensor *in = call->inputs;
    Job job = {.call = call, .rows = height(in + X), .size = width(in + X), .blocks = ceil_div(width(in + X), BLOCK)};
    REQUIRE(job.size > 0 && a->widths[0] > 0 && (a->bits == 4 || a->bits == 7 || a->bits == 8));
    REQUIRE(absent_or_size(in + GAIN, job.size) && absent_or_size(in + MULTIPLIER, job.rows * a->widths[0]));
    REQUIRE(absent_or_size(in + RESIDUAL, job.rows * a->widths[0]) && absent_or_size(in + POST_GAIN, a->widths[0]));
    REQUIRE(!a->gated || (a->widths[0] == a->widths[1] && !a->widths[2]));
    int64_t tiles = 0;
    int64_t bytes = tile_bytes(a->bits, job.blocks);
    for (int64_t m = 0; m < MATRICES && a->widths[m] > 0; m++, job.matrices++) {
        const Tensor *weights = in + WEIGHTS + 2 * m;
        REQUIRE(height(weights) == ceil_div(a->widths[m], TILE) && width(weights) == bytes);
        REQUIRE(absent_or_size(in + BIAS + 2 * m, a->widths[m]));
        if (m && a->gated) {
            continue;
        }
        Tensor y = in[X];
        y.shape[y.rank - 1] = a->widths[m];
        REQUIRE(allocate_output(call, 1 + m, &y));
        job.y[m] = y.data;
        tiles += height(weights);
    }
    REQUIRE(absent_or_size(in + LIMITS, 2 + 2 * job.matrices));
    Tensor scratch = {.rank = 1, .shape = {job.rows * job.blocks * sizeof(QuantizedBlock)}};
    REQUIRE(allocate_output(call, 0, &scratch));
    job.inputs = scratch.data;
    // Large groups unpack the weights less often, but would leave a short chunk too few tasks.
    job.group = job.rows > ROWS ? ROWS : ROWS / 2;
    // The pool gives a thread neighboring tasks, so small ones still read memory in long runs.
    int64_t work = bytes * (1 + min64(job.rows, job.group) / ROWS_PER_READ);
    job.span = ceil_div(TASK_BYTES, MAX_WIDE * work) * MAX_WIDE;
    job.spans = ceil_div(tiles, job.span);
    job.share = rows_per_task(job.rows, job.size);
    parallel_for(quantize_rows, ceil_div(job.rows, job.share), &job);
    parallel_for(matmul_span, ceil_div(job.rows, job.group) * job.spans, &job);
    if (present(in + POST_GAIN)) {
        run_norm(&(Norm){a, job.y[0], in[POST_GAIN].data, in[RESIDUAL].data, job.y[0], job.rows, a->widths[0]});
    }
    return NULL;
}

const Operator linear = {"Linear", "FFFFBFBFBFFF", "BFFF", run};
