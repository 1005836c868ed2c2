// The operators, and the little that they need of the runtime that calls them.
#pragma once
#include "kernels.h"

enum { MOST_RANK = 8, MOST_INPUTS = 12, MATRICES = 3 };

// An input that was left out has a rank of -1.
typedef struct {
    void *data;
    int64_t rank, shape[MOST_RANK];
} Tensor;

// Those of all operators. One that a node leaves out is 0.
typedef struct {
    const Variant *variant;
    int64_t bits, widths[MATRICES], activation, gated, size, window;
    float epsilon, scale;
} Attributes;

typedef struct {
    Attributes attributes;
    Tensor inputs[MOST_INPUTS];
    void *runtime;
} Call;

// An operator that needs scratch memory has it as its first output, which the runtime's arena then reuses.
typedef struct {
    const char *name;
    const char *inputs, *outputs; // A letter for each type: Float, Half, Int32 or Byte.
    const char *(*run)(Call *);   // Null, or what went wrong.
} Operator;

extern const Operator linear, norm, attention;

// The runtime's side. Both give false if they failed.
bool make_output(Call *call, size_t index, Tensor *tensor);
bool in_parallel(Call *call, void (*task)(void *job, size_t index), size_t count, void *job);

#define REQUIRE(condition)                                                                                             \
    if (!(condition)) return "this does not hold: " #condition

static inline bool given(const Tensor *t) { return t->rank >= 0; }
static inline int64_t width(const Tensor *t) { return t->rank > 0 ? t->shape[t->rank - 1] : 0; }

// The product of all dimensions but the last.
static inline int64_t height(const Tensor *t) {
    int64_t rows = given(t);
    for (int64_t i = 0; i + 1 < t->rank; i++) rows *= t->shape[i];
    return rows;
}

static inline bool absent_or(const Tensor *t, int64_t count) { return !given(t) || height(t) * width(t) == count; }

// 1 / sqrt(mean(x * x) + epsilon)
float inverse_rms(const float *x, int64_t size, float epsilon);
