// Shortlist: the `size` largest logits of each row, so that the sampler need not read the whole vocabulary.
//
//   logits [..., vocabulary]  ->  logits and ids [..., size], largest first, and equal ones in order of id
//
// A NaN ranks as infinity.
#include "operators.h"
#include <math.h>

enum { MAX_LENGTH = 256, GROUPS = 1024, RUN = 2 * TILE };

// A logit and its index, as one number that is larger if it ranks higher. 0 ranks below all.
typedef uint64_t Rank;

static Rank rank_of(float logit, uint32_t index) {
    float plain = isnan(logit) ? INFINITY : logit + 0.f; // The sum turns -0 into 0.
    uint32_t bits;
    memcpy(&bits, &plain, sizeof bits);
    return (Rank)(plain < 0 ? ~bits : bits | 1u << 31) << 32 | ~index;
}

static uint32_t index_of(Rank rank) { return ~(uint32_t)rank; }

typedef struct {
    const Call *call;
    float *logits;
    int32_t *ids;
} Job;

// Puts a rank in place of the lowest, in a heap whose first is the lowest.
static void replace_lowest(Rank *heap, int64_t size, Rank rank) {
    int64_t at = 0;
    for (int64_t child = 1; child < size; at = child, child = 2 * at + 1) {
        child += child + 1 < size && heap[child + 1] < heap[child];
        if (rank <= heap[child]) {
            break;
        }
        heap[at] = heap[child];
    }
    heap[at] = rank;
}

static void offer(Rank *heap, int64_t size, Rank rank) {
    if (rank > heap[0]) {
        replace_lowest(heap, size, rank);
    }
}

// The largest logits all lie in the groups with the largest peaks, and none is below the least of those peaks.
static void list_row(void *data, size_t row) {
    const Job *job = data;
    const RowKernels *kernels = job->call->attributes.variant->rows;
    int64_t size = job->call->attributes.size;
    int64_t vocabulary = width(job->call->inputs);
    int64_t span = ceil_div(vocabulary, GROUPS * RUN) * RUN;
    const float *x = (const float *)job->call->inputs->data + row * vocabulary;
    float peaks[GROUPS];
    Rank groups[MAX_LENGTH] = {0}, best[MAX_LENGTH] = {0};
    for (int64_t group = 0; group * span < vocabulary; group++) {
        peaks[group] = kernels->peak(x + group * span, min64(span, vocabulary - group * span));
    }
    for (int64_t group = 0; group * span < vocabulary; group++) {
        offer(groups, size, rank_of(peaks[group], group));
    }
    float floor = groups[0] ? peaks[index_of(groups[0])] : -INFINITY;
    for (const Rank *group = groups; group < groups + size; group++) {
        int64_t end = *group ? min64((index_of(*group) + 1) * span, vocabulary) : 0;
        for (int64_t start = index_of(*group) * span; start < end; start += RUN) {
            if (kernels->peak(x + start, min64(RUN, end - start)) < floor) {
                continue;
            }
            for (int64_t id = start; id < min64(start + RUN, end); id++) {
                if (!(x[id] < floor)) {
                    offer(best, size, rank_of(x[id], id));
                }
            }
        }
    }
    for (int64_t last = size - 1; last >= 0; last--) {
        job->ids[row * size + last] = index_of(best[0]);
        job->logits[row * size + last] = x[index_of(best[0])];
        replace_lowest(best, last, best[last]);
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
