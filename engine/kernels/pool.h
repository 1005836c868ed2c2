// The process's one pool of threads for our operators.
#pragma once
#include <stddef.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

// Lets so many threads work on a section, the caller included. The pool never shrinks.
EXPORT void grow_pool(size_t threads);

size_t pool_threads(void);

// Returns once every task has run. Several threads may call it at once.
void run_tasks(void (*task)(void *job, size_t index), size_t count, void *job);

// No more tasks are coming soon, so workers that have none sleep at once.
void rest_pool(void);

double monotonic_seconds(void);
