// EncoderAttention: attention over one picture, in which every token sees every other. It has the inputs of heads.h.
//
// It multiplies 16-bit integers, which x86 does twice as fast as floats. kernels.h says how each operand is rounded.
#include "heads.h"
#include "vectors.h"
#include <math.h>

typedef struct {
    const Call *call;
    uint8_t *scratch; // [heads, segments] of rounded keys and values.
    float *y;
    int64_t tokens, heads, size, segments;
} Job;

static int64_t segment_bytes(int64_t size) {
    return (SEGMENT + wide_padded(size)) * sizeof(float) + 2 * SEGMENT * wide_padded(size) * sizeof(int16_t);
}

static RoundedSegment segment_at(const Job *job, int64_t head, int64_t index) {
    RoundedSegment s = {.size = job->size, .count = min64(SEGMENT, job->tokens - index * SEGMENT)};
    s.key_scales = (float *)(job->scratch + (head * job->segments + index) * segment_bytes(s.size));
    s.value_scales = s.key_scales + SEGMENT;
    s.keys = (int16_t *)(s.value_scales + wide_padded(s.size));
    s.values = s.keys + SEGMENT * wide_padded(s.size);
    return s;
}

static void prepare(const Job *job, int which, int64_t token, int64_t head, float *x) {
    // One head's tokens are too far apart for the hardware prefetcher.
    int64_t ahead = (min64(token + 8, job->tokens - 1) * job->heads + head) * job->size;
    for (int64_t d = 0; d < job->size; d += TILE) {
        __builtin_prefetch((const float *)job->call->inputs[which].data + ahead + d);
    }
    prepare_head(job->call, which, (token * job->heads + head) * job->size, token, x);
}

static void store_rounded(int16_t *codes, Floats x) {
    Shorts rounded = __builtin_convertvector((Bits)(x + ROUNDER), Shorts);
    memcpy(codes, &rounded, sizeof rounded);
}

// Rounds a query or a key, padded with zeros to a multiple of TILE, and returns its scale.
static float round_head(const Job *job, const float *x, int16_t *codes) {
    int64_t size = job->size;
    float factor = job->call->attributes.variant->rows->inverse_rms(x, size, MIN_PEAK) * HEAD_LENGTH / sqrtf(size);
    for (int64_t d = 0; d < size; d += TILE) {
        store_rounded(codes + d, load(x + d, size - d) * factor);
    }
    return 1 / factor;
}

static void round_keys(const Job *job, const RoundedSegment *s, int64_t head, int64_t first) {
    float x[MAX_HEAD_SIZE];
    int16_t codes[MAX_HEAD_SIZE];
    for (int64_t at = 0; at < s->count; at++) {
        prepare(job, K, first + at, head, x);
        s->key_scales[at] = round_head(job, x, codes);
        int16_t *column = s->keys + pair_at(wide_padded(s->size), 0, at);
        for (int64_t d = 0, size = s->size; d < size; d += 2) {
            memcpy(column + d * TILE, codes + d, 2 * sizeof *codes);
        }
    }
}

static void round_values(const Job *job, const RoundedSegment *s, int64_t head, int64_t first) {
    float x[2][MAX_HEAD_SIZE], inverses[MAX_HEAD_SIZE];
    for (int64_t at = 0; at < s->count; at++) {
        prepare(job, V, first + at, head, x[0]);
        for (int64_t d = 0; d < s->size; d += TILE) {
            // As integers, so that a NaN wins.
            Ints peaks = (Ints)magnitude(load(x[0] + d, s->size - d));
            store(s->value_scales + d, (Floats)maximum_ints(peaks, (Ints)load(s->value_scales + d, TILE)), TILE);
        }
    }
    for (int64_t d = 0; d < padded(s->size); d++) {
        s->value_scales[d] = s->value_scales[d] / VALUE_PEAK + MIN_PEAK;
        inverses[d] = 1 / s->value_scales[d];
    }
    for (int64_t at = 0; at < s->count; at += 2) {
        prepare(job, V, first + at, head, x[0]);
        prepare(job, V, first + min64(at + 1, s->count - 1), head, x[1]); // One past the last gets a weight of 0.
        for (int64_t d = 0; d < s->size; d += TILE) {
            Bits low = (Bits)(load(x[0] + d, s->size - d) * load(inverses + d, TILE) + ROUNDER);
            Bits high = (Bits)(load(x[1] + d, s->size - d) * load(inverses + d, TILE) + ROUNDER);
            Bits pairs = (low & 0xffff) | high << 16;
            memcpy(s->values + pair_at(SEGMENT, at, d), &pairs, sizeof pairs);
        }
    }
}

static void round_segment(void *data, size_t task) {
    const Job *job = data;
    int64_t head = task / job->segments;
    int64_t index = task % job->segments;
    RoundedSegment s = segment_at(job, head, index);
    memset(s.key_scales, 0, segment_bytes(s.size));
    round_keys(job, &s, head, index * SEGMENT);
    round_values(job, &s, head, index * SEGMENT);
}

static void attend_rows(void *data, size_t task) {
    const Job *job = data;
    const Variant *variant = job->call->attributes.variant;
    int64_t groups = ceil_div(job->tokens, QUERIES);
    int64_t head = task / groups;
    int64_t first = task % groups * QUERIES;
    int64_t size = job->size;
    _Alignas(64) int16_t codes[QUERIES * MAX_HEAD_SIZE];
    _Alignas(64) float sums[QUERIES * MAX_HEAD_SIZE];
    _Static_assert(sizeof codes + sizeof sums <= OPERATOR_STACK, "too much stack");
    RoundedQueries queries = {.codes = codes, .sums = sums, .rows = min64(QUERIES, job->tokens - first)};
    memset(codes, 0, QUERIES * wide_padded(size) * sizeof *codes);
    memset(sums, 0, QUERIES * wide_padded(size) * sizeof *sums);
    for (int64_t r = 0; r < queries.rows; r++) {
        queries.peaks[r] = -INFINITY;
        float x[MAX_HEAD_SIZE];
        prepare(job, Q, first + r, head, x);
        queries.scales[r] = round_head(job, x, codes + r * wide_padded(size));
    }
    for (int64_t index = 0; index < job->segments; index++) {
        RoundedSegment s = segment_at(job, head, index);
        variant->attend_rounded(&s, &queries);
    }
    for (int64_t r = 0; r < queries.rows; r++) {
        float *y = job->y + ((first + r) * job->heads + head) * size;
        variant->rows->scale(sums + r * wide_padded(size), 1 / queries.totals[r], NULL, NULL, 1, size, y);
    }
}

static const char *run(Call *call) {
    const Tensor *in = call->inputs;
    int64_t size = call->attributes.size;
    PROPAGATE(check_heads(call));
    REQUIRE(height(in + K) == height(in + Q) && width(in + K) == width(in + Q) && width(in + Q) % size == 0);
    Job job = {.call = call, .tokens = height(in + Q), .heads = width(in + Q) / size, .size = size};
    job.segments = ceil_div(job.tokens, SEGMENT);
    Tensor scratch = {.rank = 1, .shape = {job.heads * job.segments * segment_bytes(size) + 1}};
    Tensor y = in[Q];
    REQUIRE(allocate_output(call, 0, &scratch) && allocate_output(call, 1, &y));
    job.scratch = scratch.data;
    job.y = y.data;
    parallel_for(round_segment, job.heads * job.segments, &job);
    parallel_for(attend_rows, job.heads * ceil_div(job.tokens, QUERIES), &job);
    return NULL;
}

const Operator encoder_attention = {"EncoderAttention", "FFFFFFFF", "BF", run};
