// More callers than the pool has sections, each of which checks that every task of its own ran once, and in time.
#include "pool.h"
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

enum { CALLERS = 10, ROUNDS = 300, MOST_TASKS = 150 };

static _Thread_local int is_caller;
static atomic_int wrong, helped;

static void count_run(void *runs, size_t index) {
    ((int *)runs)[index]++;
    if (!is_caller) {
        helped++;
    } else if (index == 1) {
        usleep(50); // So that workers get a turn on a machine with one core.
    }
}

static void *call(void *unused) {
    is_caller = 1;
    for (size_t round = 0; round < ROUNDS; round++) {
        int runs[MOST_TASKS] = {0};
        size_t count = round % MOST_TASKS;
        if (round % 3 == 0) {
            rest_pool(); // The caller then starts alone.
        }
        run_tasks(count_run, count, runs);
        for (size_t index = 0; index < MOST_TASKS; index++) {
            wrong += runs[index] != (index < count);
        }
    }
    return NULL;
}

int main(void) {
    pthread_t callers[CALLERS];
    grow_pool(4);
    usleep(20000); // The workers fall asleep, so they help only if they are woken.
    for (size_t i = 0; i < CALLERS; i++) {
        pthread_create(callers + i, NULL, call, NULL);
    }
    for (size_t i = 0; i < CALLERS; i++) {
        pthread_join(callers[i], NULL);
    }
    printf("%d %d\n", wrong, helped);
}
