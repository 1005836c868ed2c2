// Runs one operator without ONNX Runtime, so that emulators and sanitizers can.
//
//   driver                    prints the variants that this CPU can run
//   driver OPERATOR VARIANT   reads the attributes and MAX_INPUTS tensors; writes the outputs, and then the inputs
//
// A tensor is its rank, its dimensions and its bytes. Every allocation has its exact size.
#include "operators.h"
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

static const Operator *operation;
static Tensor outputs[MAX_OUTPUTS];

static void take(void *to, size_t size) {
    if (fread(to, 1, size, stdin) != size) {
        exit(2);
    }
}

bool allocate_output(Call *call, size_t index, Tensor *tensor) {
    size_t size = byte_size(tensor, operation->outputs[index]);
    memset(tensor->data = malloc(size + !size), 0xff, size); // NaN, wherever nothing is written.
    outputs[index] = *tensor;
    return true;
}

size_t thread_count(void) { return 16; } // So the work is divided more finely than on most machines that run the tests.

#ifdef __SANITIZE_THREAD__
enum { THREADS = 7 };

typedef struct {
    void (*task)(void *, size_t), *job;
    size_t first, count;
} Share;

static void *run_share(void *given) {
    const Share *share = given;
    for (size_t index = share->first; index < share->count; index += THREADS) {
        share->task(share->job, index);
    }
    return NULL;
}

// Neighbors never run on one thread, and nothing orders the threads, so any memory that two tasks share is reported.
void parallel_for(void (*task)(void *, size_t), size_t count, void *job) {
    pthread_t threads[THREADS];
    Share shares[THREADS];
    for (size_t i = 0; i < THREADS; i++) {
        shares[i] = (Share){task, job, i, count};
        pthread_create(threads + i, NULL, run_share, shares + i);
    }
    for (size_t i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
    }
}
#else
// Backwards, which no thread pool would do.
void parallel_for(void (*task)(void *, size_t), size_t count, void *job) {
    while (count--) {
        task(job, count);
    }
}
#endif

static void give(const Tensor *tensors, const char *types) {
    for (; *types; tensors++, types++) {
        if (tensors->data) {
            fwrite(tensors->data, 1, *types == 'B' ? 0 : byte_size(tensors, *types), stdout);
        }
        free(tensors->data);
    }
}

int main(int count, char **words) {
    Call call = {0};
    Attributes *a = &call.attributes;
    if (count < 3) {
        for (size_t i = 0; usable_variant(i); i++) {
            puts(usable_variant(i)->name);
        }
        return 0;
    }
    take(a, sizeof *a);
    a->variant = find_variant(words[2]);
#ifdef EMULATED
    if (!strcmp(words[2], avx_vnni.name)) {
        a->variant = &avx_vnni;
    }
    if (!strcmp(words[2], avx512_vnni.name)) {
        a->variant = &avx512_vnni;
    }
#endif
    operation = find_operator(words[1]);
    for (size_t i = 0; i < MAX_INPUTS; i++) {
        Tensor *t = call.inputs + i;
        take(&t->rank, sizeof t->rank);
        if (!present(t)) {
            continue;
        }
        take(t->shape, t->rank * sizeof *t->shape);
        size_t size = byte_size(t, operation->inputs[i]);
        take(t->data = malloc(size + !size), size);
    }
    const char *error = operation->run(&call);
    give(outputs, operation->outputs);
    give(call.inputs, operation->inputs);
    if (error) {
        fputs(error, stderr);
    }
    return error != NULL;
}
