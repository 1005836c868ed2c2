// Attention: norms and rotates a step's heads, writes its keys and values into a paged cache, and attends over that.
//
//   the inputs of heads.h, and then
//   cache [blocks, KV heads, 2, PAGE * padded size]   written in place, so it is no output
//   slots [tokens]                                    block * PAGE + offset, where each token goes
//   spans [sequences, 4], table [sequences, blocks]   see Span; the table is indexed by position / PAGE
//
// A layer that shares another's cache gives no k and v.
//
// A query's result is its segments' results, merged from first to last. Segments lie at fixed positions, so the sums
// are the same whether one task or many compute them, and whichever other queries they compute.
#include "heads.h"

enum { CACHE = HEAD_INPUTS, SLOTS, SPANS, TABLE };
enum {
    TASKS_PER_THREAD = 4, // A sequence with fewer gets a task for each segment instead, which costs a tenth more.
    LEAST_QUERIES = 12,   // So many rows fill the widest registers.
    WAVE = 256,           // Tasks that run before their partial results are merged. It bounds those to 25 MB.
    MERGERS = QUERIES,    // The most tasks that share a wave's merging.
    MERGE_FLOATS = 8192   // Partial results that are worth such a task.
};

// A sequence's queries, which follow those of the sequence before it. Each sees the keys up to its own position, or
// up to `visible` if that is further. `token` is the first one's place among the step's tokens.
typedef struct {
    int32_t count, position, visible, token;
} Span;

// A range of a span's rows over a range of segments. A row is one query head of one token, within one KV head's group.
typedef struct {
    int64_t sequence, token, head, row, rows, segment, segments;
    int64_t partial; // Its first row in the wave's partial results, or -1 if it merges straight into the output.
    bool last;       // Whether it ends with these rows' last segment.
} Task;

typedef struct {
    const Call *call;
    const Span *spans;
    Half *cache;
    Task *tasks; // Those of the current wave.
    int64_t count, mergers;
    Softmax *running; // One for each head of the output.
    Softmax *softmax; // With `sums`, the wave's partial results.
    float *sums, *y;
    int64_t sequences;
    int64_t enough; // The tasks that keep all threads busy.
    int64_t size;   // The head size.
    int64_t heads;  // The number of KV heads.
    int64_t group;  // Query heads per KV head.
    int64_t page;   // The elements of one head's keys in one cache block.
} Job;

static int64_t first_key(const Job *job, const Span *span, int64_t row) {
    int64_t window = job->call->attributes.window;
    return window ? max64(0, span->position + row / job->group + 1 - window) : 0;
}

static int64_t end_key(const Job *job, const Span *span, int64_t row) {
    return max64(span->visible, span->position + row / job->group + 1);
}

static const int32_t *blocks_of(const Job *job, int64_t sequence) {
    const Tensor *table = job->call->inputs + TABLE;
    return (const int32_t *)table->data + sequence * width(table);
}

// Which of the heads of q, and of the output, a task's row r is.
static int64_t head_of(const Job *job, const Task *task, int64_t r) {
    int64_t row = task->row + r;
    int64_t token = task->token + row / job->group;
    return (token * job->heads + task->head) * job->group + row % job->group;
}

static void write_tokens(void *data, size_t task) {
    const Job *job = data;
    const Tensor *in = job->call->inputs;
    for (int64_t token = task * PAGE; token < min64((task + 1) * PAGE, height(in + K)); token++) {
        int64_t slot = ((const int32_t *)in[SLOTS].data)[token];
        for (int64_t head = 0; head < job->heads; head++) {
            Half *keys = job->cache + (slot / PAGE * job->heads + head) * 2 * job->page;
            Half halves[MAX_HEAD_SIZE];
            int64_t from = (token * job->heads + head) * job->size;
            float x[MAX_HEAD_SIZE];
            prepare_head(job->call, K, from, token, x);
            job->call->attributes.variant->to_half(x, job->size, halves);
            for (int64_t d = 0; d < job->size; d++) {
                keys[key_at(slot, d)] = halves[d];
            }
            prepare_head(job->call, V, from, token, x);
            job->call->attributes.variant->to_half(x, job->size, halves);
            for (int64_t d = 0; d < job->size; d += TILE) {
                memcpy(keys + job->page + value_at(slot, d), halves + d, TILE * sizeof(Half));
            }
        }
    }
}

static void merge_row(const Job *job, const Task *task, int64_t r, Softmax softmax, const float *sums, bool last) {
    int64_t head = head_of(job, task, r);
    const RowKernels *rows = job->call->attributes.variant->rows;
    rows->merge_segment(job->y + head * job->size, job->size, job->running + head, softmax, sums, last);
}

static void attend_rows(void *data, size_t index) {
    const Job *job = data;
    const Task *task = job->tasks + index;
    const Span *span = job->spans + task->sequence;
    _Alignas(64) float queries[QUERIES * QUERY_STRIDE], sums[QUERIES * MAX_HEAD_SIZE];
    _Static_assert(sizeof queries + sizeof sums <= OPERATOR_STACK, "too much stack");
    Softmax softmax[QUERIES];
    Segment s = {.queries = queries, .rows = task->rows, .size = job->size, .softmax = softmax, .sums = sums};
    if (task->partial >= 0) {
        s.softmax = job->softmax + task->partial;
        s.sums = job->sums + task->partial * padded(s.size);
    }
    int64_t first[QUERIES], end[QUERIES];
    // With many small heads, the rows are too far apart for the hardware prefetcher.
    for (int64_t r = 0; r < s.rows; r++) {
        for (int64_t d = 0, at = head_of(job, task, r) * s.size; d < min64(s.size, 4 * TILE); d += TILE) {
            __builtin_prefetch((const float *)job->call->inputs[Q].data + at + d);
            __builtin_prefetch(job->y + at + d, 1);
        }
    }
    for (int64_t r = 0; r < s.rows; r++) {
        int64_t token = span->token + (task->row + r) / job->group;
        prepare_head(job->call, Q, head_of(job, task, r) * s.size, token, queries + r * QUERY_STRIDE);
        first[r] = first_key(job, span, task->row + r);
        end[r] = end_key(job, span, task->row + r);
    }
    for (int64_t left = task->segments, start = task->segment * SEGMENT; left--; start += SEGMENT) {
        for (int64_t r = 0; r < s.rows; r++) {
            s.first[r] = max64(first[r] - start, 0);
            s.end[r] = min64(end[r] - start, SEGMENT);
        }
        s.low = s.first[0];
        s.high = s.end[s.rows - 1];
        for (int64_t p = s.low / PAGE; p < ceil_div(s.high, PAGE); p++) {
            int64_t block = blocks_of(job, task->sequence)[start / PAGE + p];
            s.pages[p].keys = job->cache + (block * job->heads + task->head) * 2 * job->page;
            s.pages[p].values = s.pages[p].keys + job->page;
        }
        job->call->attributes.variant->attend(&s);
        for (int64_t r = 0; task->partial < 0 && r < s.rows; r++) {
            merge_row(job, task, r, softmax[r], sums + r * padded(s.size), !left);
        }
    }
}

// One task merges all of a row's segments in the wave, so they keep their order.
static void merge_partials(void *data, size_t index) {
    const Job *job = data;
    for (const Task *task = job->tasks; task < job->tasks + job->count; task++) {
        int64_t end = task->rows * (index + 1) / job->mergers;
        for (int64_t r = task->rows * index / job->mergers; task->partial >= 0 && r < end; r++) {
            int64_t at = task->partial + r;
            merge_row(job, task, r, job->softmax[at], job->sums + at * padded(job->size), task->last);
        }
    }
}

// The rows of a task. It takes fewer where even a task for each segment would leave the sequence few.
static int64_t query_share(const Job *job, const Span *span) {
    int64_t all = span->count * job->group;
    int64_t segments = ceil_div(end_key(job, span, all - 1), SEGMENT) - first_key(job, span, 0) / SEGMENT;
    int64_t share = ceil_div(all * job->heads * segments, job->enough * LEAST_QUERIES) * LEAST_QUERIES;
    return min64(max64(share, LEAST_QUERIES), QUERIES);
}

// Counts the tasks, and the most rows of partial results in a wave. It fills `tasks` unless that is null.
static int64_t plan(const Job *job, Task *tasks, int64_t *most_partials) {
    int64_t count = 0;
    int64_t partials = 0;
    *most_partials = 0;
    for (int64_t sequence = 0, token = 0; sequence < job->sequences; sequence++) {
        const Span *span = job->spans + sequence;
        int64_t all = span->count * job->group;
        int64_t share = query_share(job, span);
        int64_t groups = ceil_div(all, share);
        for (int64_t n = 0; n < job->heads * groups; n++) {
            int64_t row = n % groups * share;
            int64_t rows = min64(share, all - row);
            int64_t first = first_key(job, span, row) / SEGMENT;
            int64_t segments = ceil_div(end_key(job, span, row + rows - 1), SEGMENT) - first;
            int64_t parts = job->heads * groups < job->enough ? segments : 1;
            for (int64_t part = 0; part < parts; part++, count++) {
                Task task = {sequence,         token, n / groups,       row, rows, first + part,
                             segments / parts, -1,    part + 1 == parts};
                if (count % WAVE == 0) {
                    partials = 0;
                }
                if (parts > 1) {
                    task.partial = partials;
                    partials += rows;
                    *most_partials = max64(*most_partials, partials);
                }
                if (tasks) {
                    tasks[count] = task;
                }
            }
        }
        token += span->count;
    }
    return count;
}

// Whether some numbers are all from 0 to below a limit. The loop has no early exit, so it is vectorized.
static bool all_below(const int32_t *numbers, int64_t first, int64_t end, int64_t limit) {
    int32_t most = min64(limit - 1, INT32_MAX);
    int32_t outside = 0;
    for (int64_t i = first; i < end; i++) {
        outside |= (numbers[i] < 0) | (numbers[i] > most);
    }
    return !outside;
}

// Checks that every slot and every block that will be read is within the cache.
static const char *check_paging(const Job *job) {
    const Tensor *in = job->call->inputs;
    int64_t blocks = in[CACHE].shape[0];
    int64_t queries = 0;
    REQUIRE(in[CACHE].shape[2] == 2 && width(in + CACHE) == job->page);
    REQUIRE(width(in + SPANS) == 4 && height(in + TABLE) == job->sequences);
    REQUIRE(!present(in + K) || (in[SLOTS].rank == 1 && width(in + SLOTS) == height(in + K)));
    REQUIRE(all_below(in[SLOTS].data, 0, height(in + K), blocks * PAGE));
    for (int64_t sequence = 0; sequence < job->sequences; sequence++) {
        const Span *span = job->spans + sequence;
        REQUIRE(span->count >= 0 && span->position >= 0);
        REQUIRE(!present(in + COS) || (span->token >= 0 && (int64_t)span->token + span->count <= height(in + COS)));
        int64_t end = span->count ? ceil_div(end_key(job, span, span->count * job->group - 1), PAGE) : 0;
        REQUIRE(end <= width(in + TABLE));
        REQUIRE(all_below(blocks_of(job, sequence), first_key(job, span, 0) / PAGE, end, blocks));
        queries += span->count;
    }
    REQUIRE(queries == height(in + Q));
    return NULL;
}

static const char *run(Call *call) {
    const Tensor *in = call->inputs;
    int64_t size = call->attributes.size;
    PROPAGATE(check_heads(call));
    REQUIRE(in[CACHE].rank == 4 && call->attributes.window >= 0);
    Job job = {
        .call = call,
        .spans = in[SPANS].data,
        .cache = in[CACHE].data,
        .sequences = height(in + SPANS),
        .enough = TASKS_PER_THREAD * thread_count(),
        .size = size,
        .heads = in[CACHE].shape[1],
        .page = PAGE * padded(size),
    };
    REQUIRE(job.heads > 0 && width(in + Q) > 0 && width(in + Q) % (job.heads * size) == 0);
    REQUIRE(absent_or_size(in + K, height(in + K) * job.heads * size));
    job.group = width(in + Q) / (job.heads * size);
    PROPAGATE(check_paging(&job));

    int64_t partials;
    int64_t tasks = plan(&job, NULL, &partials);
    int64_t sums = partials * padded(size);
    int64_t rows = height(in + Q) * job.heads * job.group;
    int64_t bytes = sums * sizeof(float) + (partials + rows) * sizeof(Softmax) + tasks * sizeof(Task);
    Tensor scratch = {.rank = 1, .shape = {bytes + 1}};
    Tensor y = in[Q];
    REQUIRE(allocate_output(call, 0, &scratch) && allocate_output(call, 1, &y));
    job.y = y.data;
    job.sums = scratch.data;
    job.softmax = (Softmax *)(job.sums + sums);
    job.running = job.softmax + partials;
    job.tasks = (Task *)(job.running + rows);
    job.mergers = min64(ceil_div(sums, MERGE_FLOATS), MERGERS);
    memset(job.running, 0, rows * sizeof(Softmax));
    plan(&job, job.tasks, &partials);

    parallel_for(write_tokens, ceil_div(height(in + K), PAGE), &job);
    for (int64_t left = tasks; left > 0; left -= job.count, job.tasks += job.count) {
        job.count = min64(left, WAVE);
        parallel_for(attend_rows, job.count, &job);
        parallel_for(merge_partials, job.mergers, &job);
    }
    return NULL;
}

const Operator attention = {"Attention", "FFFFFFFFHIII", "BF", run};
