// Shortlist: the `size` largest logits of each row, so that the sampler need not read the whole vocabulary.
//
//   logits [..., vocabulary]  ->  logits and ids [..., size], in order of id
//
// A NaN is listed as infinity. A row with too few logits above -infinity has that in its list, with an id of 0.
#include "operators.h"
#include <math.h>
#include <stdlib.h>

enum { MAX_LENGTH = 256 };

typedef struct {
    float logit;
    int32_t id;
} Entry;

typedef struct {
    const Call *call;
    float *logits;
    int32_t *ids;
} Job;

// Puts an entry in place of the smallest, in a heap whose first is the smallest.
static void replace_smallest(Entry *heap, int64_t size, Entry entry) {
    int64_t at = 0;
    for (int64_t child = 1; child < size; at = child, child = 2 * at + 1) {
        child += child + 1 < size && heap[child + 1].logit < heap[child].logit;
        if (entry.logit <= heap[child].logit) {
            break;
        }
        heap[at] = heap[child];
    }
    heap[at] = entry;
}

static int by_id(const void *a, const void *b) { return ((const Entry *)a)->id - ((const Entry *)b)->id; }

static void list_row(void *data, size_t row) {
    const Job *job = data;
    int64_t size = job->call->attributes.size;
    int64_t vocabulary = width(job->call->inputs);
    const float *x = (const float *)job->call->inputs->data + row * vocabulary;
    Entry heap[MAX_LENGTH];
    for (int64_t at = 0; at < size; at++) {
        heap[at] = (Entry){-INFINITY, 0};
    }
    for (int64_t start = 0; start < vocabulary; start += RUN) {
        start = job->call->attributes.variant->rows->skip_below(x, start, vocabulary, heap->logit);
        for (int32_t id = start; id < min64(start + RUN, vocabulary); id++) {
            if (!(x[id] <= heap->logit)) {
                replace_smallest(heap, size, (Entry){isnan(x[id]) ? INFINITY : x[id], id});
            }
        }
    }
    qsort(heap, size, sizeof *heap, by_id);
    for (int64_t at = 0; at < size; at++) {
        job->ids[row * size + at] = heap[at].id;
        job->logits[row * size + at] = heap[at].logit;
    }
}

static const char *run(Call *call) {
    int64_t size = call->attributes.size;
    REQUIRE(size > 0 && size <= MAX_LENGTH && size <= width(call->inputs));
    Tensor logits = call->inputs[0];
    logits.shape[logits.rank - 1] = size;
    Tensor ids = logits;
    REQUIRE(allocate_output(call, 0, &logits) && allocate_output(call, 1, &ids));
    parallel_for(list_row, height(call->inputs), &(Job){call, logits.data, ids.data});
    return NULL;
}

const Operator shortlist = {"Shortlist", "F", "FI", run};
