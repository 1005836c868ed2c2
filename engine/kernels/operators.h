// The operators, and the little that they need of the runtime that calls them.
#pragma once
#include "kernels.h"

enum { MAX_RANK = 8, MAX_INPUTS = 12, MATRICES = 3, MAX_OUTPUTS = 1 + MATRICES };

// An input that was left out has a rank of -1.
typedef struct {
    void *data;
    int64_t rank, shape[MAX_RANK];
} Tensor;

// The attributes of all operators. One that a node leaves out is 0.
typedef struct {
    const Variant *variant;
    int64_t bits, widths[MATRICES], activation, symmetric, size, offset, window;
    float epsilon, scale, cap;
} Attributes;

typedef struct {
    Attributes attributes;
    Tensor inputs[MAX_INPUTS];
    void *runtime;
} Call;

// An operator that needs scratch memory has it as its first output, which the runtime's arena then reuses.
typedef struct {
    const char *name;
    char inputs[MAX_INPUTS + 1], outputs[MAX_OUTPUTS + 1]; // A letter for each type: Float, Half, Int32, Long or Byte.
    const char *(*run)(Call *);                            // Returns an error message, or null.
} Operator;

extern const Operator lookup, linear, mlp, norm, selection, attention, encoder_attention, shortlist;

// Both give null if there is none that this CPU can run.
const Operator *find_operator(const char *name);
const Variant *find_variant(const char *name);

// The runtime implements these. The first returns false on failure.
bool allocate_output(Call *call, size_t index, Tensor *tensor);
void parallel_for(void (*task)(void *job, size_t index), size_t count, void *job);
size_t thread_count(void); // It may decide how work is divided, but never a result.

#define REQUIRE(condition)                                                                                             \
    do {                                                                                                               \
        if (!(condition)) {                                                                                            \
            return "this does not hold: " #condition;                                                                  \
        }                                                                                                              \
    } while (0)

#define PROPAGATE(call)                                                                                                \
    do {                                                                                                               \
        const char *error = (call);                                                                                    \
        if (error) {                                                                                                   \
            return error;                                                                                              \
        }                                                                                                              \
    } while (0)

static inline bool present(const Tensor *t) { return t->rank >= 0; }
static inline int64_t width(const Tensor *t) { return t->rank > 0 ? t->shape[t->rank - 1] : 0; }

// The product of all dimensions but the last.
static inline int64_t height(const Tensor *t) {
    int64_t rows = present(t);
    for (int64_t i = 0; i + 1 < t->rank; i++) {
        rows *= t->shape[i];
    }
    return rows;
}

static inline size_t byte_size(const Tensor *t, char type) {
    int64_t count = height(t) * width(t);
    switch (type) {
    case 'B':
        return count;
    case 'H':
        return 2 * count;
    case 'L':
        return 8 * count;
    default:
        return 4 * count;
    }
}

static inline bool absent_or_size(const Tensor *t, int64_t count) {
    return !present(t) || height(t) * width(t) == count;
}

// For one pass over some rows. A small job is quicker than waking another thread, so it stays one task.
static inline int64_t rows_per_task(int64_t rows, int64_t size) {
    enum { SMALL_JOB = 8192, TASK_FLOATS = 1024 };
    return ceil_div(rows * size <= SMALL_JOB ? SMALL_JOB : TASK_FLOATS, size);
}

// y = (rms_norm(x) * gain + residual) * scale, head by head. `residual` may be null, and y may be x.
typedef struct {
    const Attributes *attributes;
    const float *x, *gain, *residual;
    float *y;
    int64_t heads, size;
} Norm;
void run_norm(Norm *job);
