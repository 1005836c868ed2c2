// Attention: norms and rotates a step's heads, writes its keys and values into a paged cache, and attends over that.
//
//   q [queries, heads * size], k and v [tokens, KV heads * size]?
//   cache [blocks, KV heads, 2, PAGE * padded size]   written in place, so it is no output
//   slots [tokens]                                    block * PAGE + offset, where each token goes
//   spans [sequences, 4], table [sequences, blocks]   see Span; the table is indexed by position / PAGE
//   cos and sin [tokens, size / 2]?                   the rotation of q and k
//   a gain [size]? for each of q, k and v             with which its heads are RMS-normed first
//
// A layer that shares another's cache gives no k and v. An encoder gives only q, k and v: one sequence, in which every
// token sees every other.
//
// A query's result is its segments' results, merged from first to last. Segments lie at fixed positions, so the sums
// are the same whether one task or many compute them, and whichever other queries they compute.
#include "operators.h"
#include "vectors.h"
#include <math.h>

enum { Q, K, V, CACHE, SLOTS, SPANS, TABLE, COS, SIN, GAINS };

// A sequence's queries, which follow those of the sequence before it. Each sees the keys up to its own position, or
// up to `visible` if that is further. `token` is the first one's place among the step's tokens.
typedef struct {
    int32_t count, position, visible, token;
} Span;

// A range of a span's rows over a range of segments. A row is one query head of one token, within one KV head's group.
typedef struct {
    int64_t sequence, token, head, row, rows, segment, segments;
    int64_t partial; // Its first row in the job's partial results, or -1 if it merges straight into the output.
    int64_t merges;  // The number of tasks that these rows were split into, in the first of them. Otherwise 0.
} Task;

typedef struct {
    const Call *call;
    const Span *spans;
    Half *cache;
    Task *tasks;
    Softmax *softmax;
    float *sums, *y;
    int64_t sequences;
    int64_t size;  // The head size.
    int64_t heads; // The number of KV heads.
    int64_t group; // Query heads per KV head.
    int64_t page;  // The elements of one head's keys in one cache block.
} Job;

static int64_t first_key(const Job *job, const Span *span, int64_t row) {
    int64_t window = job->call->attributes.window;
    return window ? max64(0, span->position + row / job->group + 1 - window) : 0;
}

static int64_t end_key(const Job *job, const Span *span, int64_t row) {
    return max64(span->visible, span->position + row / job->group + 1);
}

static int64_t block_at(const Job *job, int64_t sequence, int64_t index) {
    const Tensor *table = job->call->inputs + TABLE;
    return present(table) ? ((const int32_t *)table->data)[sequence * width(table) + index] : index;
}

// The offset of a task's row r in q and in the output.
static int64_t row_offset(const Job *job, const Task *task, int64_t r) {
    int64_t row = task->row + r;
    int64_t token = task->token + row / job->group;
    return ((token * job->heads + task->head) * job->group + row % job->group) * job->size;
}

// Applies the RMS norm, the scale and RoPE to one head of q, k or v. `token` is the row of cos and sin.
static void prepare(const Job *job, int which, int64_t from, int64_t token, float scale, float *restrict y) {
    const Tensor *in = job->call->inputs;
    const float *x = (const float *)in[which].data + from;
    const float *gain = in[GAINS + which].data;
    int64_t size = job->size;
    int64_t half = size / 2;
    if (gain) {
        scale *= inverse_rms(x, size, job->call->attributes.epsilon);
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

static void write_tokens(void *data, size_t task) {
    const Job *job = data;
    const Tensor *in = job->call->inputs;
    for (int64_t token = task * PAGE; token < min64((task + 1) * PAGE, height(in + K)); token++) {
        int64_t slot = present(in + SLOTS) ? ((const int32_t *)in[SLOTS].data)[token] : token;
        for (int64_t head = 0; head < job->heads; head++) {
            Half *keys = job->cache + (slot / PAGE * job->heads + head) * 2 * job->page;
            Half halves[MAX_HEAD_SIZE];
            int64_t from = (token * job->heads + head) * job->size;
            float x[MAX_HEAD_SIZE];
            prepare(job, K, from, token, 1, x);
            job->call->attributes.variant->to_half(x, job->size, halves);
            for (int64_t d = 0; d < job->size; d++) {
                keys[key_at(slot, d)] = halves[d];
            }
            prepare(job, V, from, token, 1, x);
            job->call->attributes.variant->to_half(x, job->size, halves);
            for (int64_t d = 0; d < job->size; d += TILE) {
                memcpy(keys + job->page + value_at(slot, d), halves + d, TILE * sizeof(Half));
            }
        }
    }
}

// Adds one segment's results to those of the segments before it. After the last, it divides by the totals.
static void merge(const Job *job, const Task *task, Softmax *running, const Softmax *softmax, const float *sums,
                  bool last) {
    for (int64_t r = 0, size = job->size; r < task->rows; r++, sums += padded(size)) {
        float *restrict y = job->y + row_offset(job, task, r);
        Softmax old = running[r];
        Softmax new = softmax[r];
        if (old.total == 0) {
            running[r] = new;
            memcpy(y, sums, size * sizeof(float));
        } else if (new.total != 0) {
            float rescale = expf(-fabsf(old.peak - new.peak));
            float a = old.peak < new.peak ? rescale : 1;
            float b = old.peak < new.peak ? 1 : rescale;
            running[r] = (Softmax){fmaxf(old.peak, new.peak), old.total * a + new.total * b};
            for (int64_t d = 0; d < size; d += TILE) {
                store(y + d, load(y + d, size - d) * a + load(sums + d, TILE) * b, size - d);
            }
        }
        for (int64_t d = 0; last && d < size; d += TILE) {
            store(y + d, load(y + d, size - d) * (1 / running[r].total), size - d);
        }
    }
}

static void attend_rows(void *data, size_t index) {
    const Job *job = data;
    const Task *task = job->tasks + index;
    const Span *span = job->spans + task->sequence;
    _Alignas(64) float queries[QUERIES * QUERY_STRIDE], sums[QUERIES * MAX_HEAD_SIZE];
    Softmax running[QUERIES] = {0};
    Softmax softmax[QUERIES];
    Segment s = {.queries = queries, .rows = task->rows, .size = job->size, .softmax = softmax, .sums = sums};
    if (task->partial >= 0) {
        s.softmax = job->softmax + task->partial;
        s.sums = job->sums + task->partial * padded(s.size);
    }
    int64_t first[QUERIES], end[QUERIES];
    // With many small heads, the rows are too far apart for the hardware prefetcher.
    for (int64_t r = 0; r < s.rows; r++) {
        for (int64_t d = 0, at = row_offset(job, task, r); d < min64(s.size, 4 * TILE); d += TILE) {
            __builtin_prefetch((const float *)job->call->inputs[Q].data + at + d);
            __builtin_prefetch(job->y + at + d, 1);
        }
    }
    for (int64_t r = 0; r < s.rows; r++) {
        int64_t token = span->token + (task->row + r) / job->group;
        prepare(job, Q, row_offset(job, task, r), token, job->call->attributes.scale, queries + r * QUERY_STRIDE);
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
            int64_t block = block_at(job, task->sequence, start / PAGE + p);
            s.pages[p].keys = job->cache + (block * job->heads + task->head) * 2 * job->page;
            s.pages[p].values = s.pages[p].keys + job->page;
        }
        job->call->attributes.variant->attend(&s);
        if (task->partial < 0) {
            merge(job, task, running, softmax, sums, !left);
        }
    }
}

static void merge_partials(void *data, size_t index) {
    const Job *job = data;
    const Task *task = job->tasks + index;
    Softmax running[QUERIES] = {0};
    for (int64_t left = task->merges, at = task->partial; left--; at += task->rows) {
        merge(job, task, running, job->softmax + at, job->sums + at * padded(job->size), !left);
    }
}

// Counts the tasks and the rows of partial results, and fills job->tasks unless it is null.
static int64_t plan(const Job *job, int64_t *partials) {
    int64_t count = 0;
    *partials = 0;
    for (int64_t sequence = 0, token = 0; sequence < job->sequences; sequence++) {
        const Span *span = job->spans + sequence;
        int64_t all = span->count * job->group;
        int64_t groups = ceil_div(all, QUERIES);
        for (int64_t n = 0; n < job->heads * groups; n++) {
            int64_t row = all * (n % groups) / groups;
            int64_t rows = all * (n % groups + 1) / groups - row;
            int64_t first = first_key(job, span, row) / SEGMENT;
            int64_t segments = ceil_div(end_key(job, span, row + rows - 1), SEGMENT) - first;
            Task task = {sequence, token, n / groups, row, rows, first, segments, -1, 0};
            bool split = groups <= 2 && segments > 1; // A few rows would not keep the threads busy otherwise.
            for (int64_t part = 0; part < (split ? segments : 1); part++, count++) {
                if (split) {
                    task.segment = first + part;
                    task.segments = 1;
                    task.merges = part ? 0 : segments;
                    task.partial = *partials;
                    *partials += rows;
                }
                if (job->tasks) {
                    job->tasks[count] = task;
                }
            }
        }
        token += span->count;
    }
    return count;
}

// Checks that every slot and every block that will be read is within the cache.
static const char *check_paging(const Job *job) {
    const Tensor *in = job->call->inputs;
    int64_t blocks = in[CACHE].shape[0];
    int64_t queries = 0;
    REQUIRE(in[CACHE].rank == 4 && in[CACHE].shape[2] == 2 && width(in + CACHE) == job->page);
    REQUIRE(width(in + SPANS) == 4 && height(in + TABLE) == job->sequences);
    REQUIRE(!present(in + K) || (in[SLOTS].rank == 1 && width(in + SLOTS) == height(in + K)));
    const int32_t *slots = in[SLOTS].data;
    for (int64_t token = 0; token < height(in + K); token++) {
        REQUIRE(slots[token] >= 0 && slots[token] < blocks * PAGE);
    }
    for (int64_t sequence = 0; sequence < job->sequences; sequence++) {
        const Span *span = job->spans + sequence;
        REQUIRE(span->count >= 0 && span->position >= 0);
        REQUIRE(!present(in + COS) || (span->token >= 0 && (int64_t)span->token + span->count <= height(in + COS)));
        int64_t end = span->count ? ceil_div(end_key(job, span, span->count * job->group - 1), PAGE) : 0;
        REQUIRE(end <= width(in + TABLE));
        for (int64_t index = first_key(job, span, 0) / PAGE; index < end; index++) {
            REQUIRE(block_at(job, sequence, index) >= 0 && block_at(job, sequence, index) < blocks);
        }
        queries += span->count;
    }
    REQUIRE(queries == height(in + Q));
    return NULL;
}

static const char *run(Call *call) {
    const Tensor *in = call->inputs;
    int64_t size = call->attributes.size;
    int64_t tokens = height(in + K);
    int64_t partials;
    bool paged = present(in + CACHE);
    REQUIRE(size > 0 && size <= MAX_HEAD_SIZE && call->attributes.window >= 0);
    REQUIRE(present(in + K) == present(in + V) && absent_or_size(in + V, tokens * width(in + K)));
    REQUIRE(present(in + COS) == present(in + SIN) && absent_or_size(in + SIN, height(in + COS) * (size / 2)));
    REQUIRE(!present(in + COS) || (2 * width(in + COS) == size && height(in + COS) >= tokens));
    for (int which = Q; which <= V; which++) {
        REQUIRE(absent_or_size(in + GAINS + which, size));
    }
    Span whole = {height(in + Q), 0, tokens, 0};
    Job job = {.call = call, .spans = &whole, .sequences = 1, .size = size, .page = PAGE * padded(size)};
    job.heads = paged ? in[CACHE].shape[1] : width(in + K) / size;
    REQUIRE(job.heads > 0 && width(in + Q) > 0 && width(in + Q) % (job.heads * size) == 0);
    REQUIRE(absent_or_size(in + K, tokens * job.heads * size));
    job.group = width(in + Q) / (job.heads * size);
    if (paged) {
        job.spans = in[SPANS].data;
        job.sequences = height(in + SPANS);
        const char *error = check_paging(&job);
        if (error) {
            return error;
        }
    } else {
        REQUIRE(whole.count == tokens && !present(in + SLOTS) && !present(in + TABLE));
    }

    int64_t tasks = plan(&job, &partials);
    int64_t sums = partials * padded(size);
    int64_t halves = paged ? 0 : ceil_div(tokens, PAGE) * job.heads * 2 * job.page;
    int64_t bytes = halves * sizeof(Half) + sums * sizeof(float) + partials * sizeof(Softmax) + tasks * sizeof(Task);
    Tensor scratch = {.rank = 1, .shape = {bytes + 1}};
    Tensor y = in[Q];
    REQUIRE(allocate_output(call, 0, &scratch) && allocate_output(call, 1, &y));
    job.y = y.data;
    job.cache = paged ? in[CACHE].data : scratch.data;
    job.sums = (float *)((Half *)scratch.data + halves);
    job.softmax = (Softmax *)(job.sums + sums);
    job.tasks = (Task *)(job.softmax + partials);
    plan(&job, &partials);
    REQUIRE(parallel_for(call, write_tokens, ceil_div(tokens, PAGE), &job));
    REQUIRE(parallel_for(call, attend_rows, tasks, &job));
    REQUIRE(parallel_for(call, merge_partials, partials ? tasks : 0, &job));
    return NULL;
}

const Operator attention = {"Attention", "FFFHIIIFFFFF", "BF", run};
