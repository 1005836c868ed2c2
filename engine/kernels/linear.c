// Linear: up to three matmuls of one input, which is normed and quantized once.
//
//   x [..., K], gain [K]?, multiplier and residual [..., N]?, then each matmul's packed weights and bias [N]?,
//   limits [1 + matmuls, 2]?, which clamp x after its norm, and each matmul's result before its activation,
//   and a post gain [N]?
//
// With a gain, x is RMS-normed first. The activation, multiplier and residual belong to the first matmul. With a post
// gain, the first result is RMS-normed before the residual is added, and the sum is multiplied by `scale`. `symmetric`
// promises that 8-bit weights all have the zero point 128.
//
// Mlp: down(activation(gate(x)) * up(x)), with the same inputs. The multiplier, residual and post gain belong to
// `down`, and a fifth row of limits clamps its input. That input is whole blocks, which are quantized as they are made.
#include "operators.h"

enum { X, GAIN, MULTIPLIER, RESIDUAL, WEIGHTS, BIAS, LIMITS = WEIGHTS + 2 * MATRICES, POST_GAIN };
enum { GATE, UP, DOWN };
enum { FEWEST_BYTES = 32768, MOST_BYTES = 131072 }; // Of weights, in a task of one row.
enum { ENOUGH_TASKS = 64 };
enum { ROWS_PER_READ = 8 }; // So many rows take about as long as reading their weights.
enum { GATED_SPAN = 16 };   // The most tiles whose gated results a task holds.

typedef struct {
    const Call *call;
    Matmul matmuls[MATRICES]; // Each is whole. Its inputs are [groups of rows, blocks, rows of the group].
    int64_t count;
    int64_t rows;
    int64_t group; // Rows that one task multiplies.
    int64_t span;  // Tiles per task.
    int64_t spans; // Tasks per group of rows.
} Job;

static Job job_of(const Call *call) {
    int64_t rows = height(call->inputs + X);
    // Large groups unpack the weights less often, but would leave a short chunk too few tasks.
    return (Job){.call = call, .rows = rows, .group = rows > ROWS ? ROWS : ROWS / 2};
}

static const ClampRange *limits_at(const Call *call, int64_t row) {
    return present(call->inputs + LIMITS) ? (const ClampRange *)call->inputs[LIMITS].data + row : NULL;
}

static void quantize_rows(void *data, size_t task) {
    const Job *job = data;
    const Attributes *a = &job->call->attributes;
    const Tensor *in = job->call->inputs;
    const float *gain = in[GAIN].data;
    int64_t size = width(in + X);
    int64_t share = rows_per_task(job->rows, size);
    for (int64_t row = task * share; row < min64((task + 1) * share, job->rows); row++) {
        const float *x = (const float *)in[X].data + row * size;
        int64_t first = row / job->group * job->group;
        QuantizedBlock *blocks = job->matmuls->inputs + first * job->matmuls->blocks + row - first;
        float factor = gain ? a->variant->rows->inverse_rms(x, size, a->epsilon) : 1;
        a->variant->quantize(x, factor, gain, limits_at(job->call, 0), size, a->bits, blocks,
                             min64(job->group, job->rows - first));
    }
}

// The group of rows that starts at `row`, by the outputs from `first` to `end`.
static Matmul part_of(const Job *job, const Matmul *whole, int64_t row, int64_t first, int64_t end) {
    Matmul part = *whole;
    int64_t at = row * whole->stride + first;
    part.tiles += first / TILE * tile_bytes(part.bits, part.blocks);
    part.inputs += row * part.blocks;
    part.rows = min64(job->group, job->rows - row);
    part.width = min64(end, whole->width) - first;
    part.bias = part.bias ? part.bias + first : NULL;
    part.multiplier = part.multiplier ? part.multiplier + at : NULL;
    part.residual = part.residual ? part.residual + at : NULL;
    part.y = part.y ? part.y + at : NULL;
    return part;
}

// One group of rows by a span of tiles. Tile numbers run on from one matrix to the next.
static void multiply_span(void *data, size_t task) {
    const Job *job = data;
    int64_t start = task % job->spans * job->span * TILE;
    for (const Matmul *whole = job->matmuls; whole < job->matmuls + job->count; whole++) {
        int64_t end = start + job->span * TILE;
        if (start < whole->width && end > 0) {
            Matmul part = part_of(job, whole, task / job->spans * job->group, max64(start, 0), end);
            job->call->attributes.variant->matmul(&part);
        }
        start -= padded(whole->width);
    }
}

// The same span of `gate` and `up`, which becomes some blocks of the input of `down`.
static void gate_span(void *data, size_t task) {
    const Job *job = data;
    const Variant *variant = job->call->attributes.variant;
    const Matmul *down = job->matmuls + DOWN;
    int64_t row = task / job->spans * job->group;
    int64_t rows = min64(job->group, job->rows - row);
    int64_t first = task % job->spans * job->span * TILE / BLOCK;
    int64_t blocks = min64(job->span * TILE / BLOCK, down->blocks - first);
    _Alignas(64) float y[GATED_SPAN * TILE * ROWS]; // [blocks, rows, BLOCK], so it is quantized as if it were one row.
    for (int m = GATE; m <= UP; m++) {
        for (int64_t b = 0; b < blocks; b++) {
            Matmul part = part_of(job, job->matmuls + m, row, (first + b) * BLOCK, (first + b + 1) * BLOCK);
            part.y = y + b * rows * BLOCK;
            part.multiplier = m == UP ? part.y : NULL;
            part.stride = BLOCK;
            variant->matmul(&part);
        }
    }
    variant->quantize(y, 1, NULL, limits_at(job->call, 1 + MATRICES), blocks * rows * BLOCK, down->bits,
                      down->inputs + row * down->blocks + first * rows, 1);
}

// Large tasks read memory a little faster, but a small matrix needs small ones to keep many threads busy.
static void run_spans(Job *job, void (*task)(void *, size_t), int64_t tiles, int64_t longest) {
    _Static_assert(MAX_WIDE * TILE % BLOCK == 0, "a span is whole blocks");
    int64_t bytes = tile_bytes(job->matmuls->bits, job->matmuls->blocks);
    int64_t work = bytes * (1 + min64(job->rows, job->group) / ROWS_PER_READ);
    int64_t share = min64(max64(tiles * bytes / ENOUGH_TASKS, FEWEST_BYTES), MOST_BYTES);
    job->span = min64(ceil_div(share, MAX_WIDE * work) * MAX_WIDE, longest);
    job->spans = ceil_div(tiles, job->span);
    parallel_for(task, ceil_div(job->rows, job->group) * job->spans, job);
}

// Adds the next matrix, of `size` inputs, to the job.
static const char *add_matmul(Job *job, int64_t size) {
    const Attributes *a = &job->call->attributes;
    int64_t m = job->count++;
    const Tensor *weights = job->call->inputs + WEIGHTS + 2 * m;
    const Tensor *bias = job->call->inputs + BIAS + 2 * m;
    int64_t blocks = ceil_div(size, BLOCK);
    REQUIRE(size > 0 && a->widths[m] > 0 && (a->bits == 4 || a->bits == 7 || a->bits == 8));
    REQUIRE(height(weights) == ceil_div(a->widths[m], TILE) && width(weights) == tile_bytes(a->bits, blocks));
    REQUIRE(absent_or_size(bias, a->widths[m]));
    job->matmuls[m] = (Matmul){
        .tiles = weights->data,
        .blocks = blocks,
        .bits = a->bits,
        .symmetric = a->symmetric,
        .activation = m ? IDENTITY : a->activation,
        .cap = a->cap,
        .limits = limits_at(job->call, 1 + m),
        .bias = bias->data,
        .width = a->widths[m],
        .stride = a->widths[m],
    };
    return NULL;
}

// Quantizes x into the scratch memory, which has room for `extra` more blocks in each row.
static const char *read_input(Call *call, Job *job, int64_t extra) {
    int64_t size = width(call->inputs + X);
    Tensor scratch = {.rank = 1, .shape = {job->rows * (job->matmuls->blocks + extra) * sizeof(QuantizedBlock)}};
    REQUIRE(absent_or_size(call->inputs + GAIN, size) && allocate_output(call, 0, &scratch));
    for (int64_t m = 0; m < job->count; m++) {
        job->matmuls[m].inputs = scratch.data;
    }
    parallel_for(quantize_rows, ceil_div(job->rows, rows_per_task(job->rows, size)), job);
    return NULL;
}

// Runs the job's matmuls into the operator's outputs.
static const char *write_outputs(Call *call, Job *job) {
    const Tensor *in = call->inputs;
    Matmul *first = job->matmuls;
    REQUIRE(absent_or_size(in + MULTIPLIER, job->rows * first->width));
    REQUIRE(absent_or_size(in + RESIDUAL, job->rows * first->width) && absent_or_size(in + POST_GAIN, first->width));
    first->multiplier = in[MULTIPLIER].data;
    first->residual = present(in + POST_GAIN) ? NULL : in[RESIDUAL].data;
    int64_t tiles = 0;
    for (int64_t m = 0; m < job->count; m++) {
        Tensor y = in[X];
        y.shape[y.rank - 1] = job->matmuls[m].width;
        REQUIRE(allocate_output(call, 1 + m, &y));
        job->matmuls[m].y = y.data;
        tiles += ceil_div(job->matmuls[m].width, TILE);
    }
    run_spans(job, multiply_span, tiles, tiles);
    if (present(in + POST_GAIN)) {
        run_norm(&(Norm){&call->attributes, first->y, in[POST_GAIN].data, in[RESIDUAL].data, first->y, job->rows,
                         first->width});
    }
    return NULL;
}

static const char *run_linear(Call *call) {
    Job job = job_of(call);
    do {
        PROPAGATE(add_matmul(&job, width(call->inputs + X)));
    } while (job.count < MATRICES && call->attributes.widths[job.count]);
    REQUIRE(absent_or_size(call->inputs + LIMITS, 2 * (1 + job.count)));
    PROPAGATE(read_input(call, &job, 0));
    return write_outputs(call, &job);
}

static const char *run_mlp(Call *call) {
    const int64_t *widths = call->attributes.widths;
    Job job = job_of(call);
    REQUIRE(widths[GATE] == widths[UP] && widths[UP] % BLOCK == 0);
    REQUIRE(absent_or_size(call->inputs + LIMITS, 2 * (2 + MATRICES)));
    PROPAGATE(add_matmul(&job, width(call->inputs + X)));
    PROPAGATE(add_matmul(&job, width(call->inputs + X)));
    PROPAGATE(add_matmul(&job, widths[UP]));
    PROPAGATE(read_input(call, &job, job.matmuls[DOWN].blocks));
    job.matmuls[DOWN].inputs += job.rows * job.matmuls[GATE].blocks;
    run_spans(&job, gate_span, ceil_div(widths[GATE], TILE), GATED_SPAN);
    job.matmuls[0] = job.matmuls[DOWN];
    job.count = 1;
    return write_outputs(call, &job);
}

const Operator linear = {"Linear", "FFFFBFBFBFFF", "BFFF", run_linear};
const Operator mlp = {"Mlp", "FFFFBFBFBFFF", "BF", run_mlp};
