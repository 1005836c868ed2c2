// A caller posts a section of tasks and works on it. Workers join it when they can, and it waits only for those that
// did. So a worker that is asleep, or busy with another model, holds up nobody.
#include "pool.h"
#include "kernels.h"
#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

enum {
    SECTIONS = 8, // That can be open at once. A further caller works alone.
    SHARES = 64,
    CACHE_LINE = 128,
    WORKER_STACK = 1 << 20,
};
// Longer than the gaps within a step. After that a thread sleeps, and leaves its core to the server and its clients.
static const double SPIN_SECONDS = 200e-6;
// A sleeping worker would come too late for a short section, so it is left alone until one has lasted this long.
static const double WAKE_SECONDS = 30e-6;

// Neighboring tasks read neighboring memory, so each thread starts with a range of its own.
typedef struct {
    _Alignas(CACHE_LINE) atomic_size_t next;
    size_t end;
} Share;

typedef struct {
    _Alignas(CACHE_LINE) atomic_bool taken, open;
    atomic_size_t helpers; // The workers that may be reading this section.
    _Alignas(CACHE_LINE) void (*task)(void *, size_t);
    void *job;
    size_t share_count;
    Share shares[SHARES];
} Section;

// Where threads wait for a number to change.
typedef struct {
    _Alignas(CACHE_LINE) atomic_size_t sleepers;
    atomic_bool resting; // If so, they sleep without spinning first.
    pthread_cond_t changed;
} Waiting;

static Section sections[SECTIONS];
// It rises with each section that opens. Modulo SECTIONS, it is that section's index.
static _Alignas(CACHE_LINE) atomic_size_t latest;
static _Alignas(CACHE_LINE) atomic_size_t workers;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Waiting for_section = {.changed = PTHREAD_COND_INITIALIZER};
static Waiting for_helpers = {.changed = PTHREAD_COND_INITIALIZER};

double monotonic_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    __asm__ volatile("isb");
#endif
}

static void wait_for_change(Waiting *waiting, atomic_size_t *number, size_t old) {
    double since = monotonic_seconds();
    while (*number == old && !waiting->resting && monotonic_seconds() - since < SPIN_SECONDS) {
        relax();
    }
    if (*number == old) {
        pthread_mutex_lock(&lock);
        waiting->sleepers++;
        while (*number == old) {
            pthread_cond_wait(&waiting->changed, &lock);
        }
        waiting->sleepers--;
        pthread_mutex_unlock(&lock);
    }
}

static void wake(Waiting *waiting) {
    if (waiting->sleepers) {
        pthread_mutex_lock(&lock); // Whoever counted itself as a sleeper is then waiting.
        pthread_mutex_unlock(&lock);
        pthread_cond_broadcast(&waiting->changed);
    }
}

// Runs the first tasks for WAKE_SECONDS. Returns how many it ran.
static size_t start_alone(void (*task)(void *, size_t), size_t count, void *job) {
    size_t done = 0;
    for (double since = monotonic_seconds(); done < count && monotonic_seconds() - since < WAKE_SECONDS; done++) {
        task(job, done);
    }
    return done;
}

// Runs the thread's own share, and then what is left of the others. A worker leaves for a newer section than `seen`.
static void work(Section *section, size_t thread, size_t seen) {
    for (size_t i = 0; i < section->share_count; i++) {
        Share *share = section->shares + (thread + i) % section->share_count;
        while (share->next < share->end && (thread == 0 || latest == seen)) {
            size_t index = share->next++;
            if (index < share->end) {
                section->task(section->job, index);
            }
        }
    }
}

// The newest section comes first, so a decoder's short ones get help while an encoder's long one is open.
static void *serve(void *thread) {
    while (true) {
        size_t seen = latest;
        for (size_t i = 0; i < SECTIONS; i++) {
            Section *section = sections + (seen + i) % SECTIONS;
            if (section->open) {
                section->helpers++;
                if (section->open) { // Its caller may have left before it saw this helper.
                    work(section, (size_t)thread, seen);
                }
                section->helpers--;
                wake(&for_helpers);
            }
        }
        wait_for_change(&for_section, &latest, seen);
    }
    return NULL;
}

void grow_pool(size_t threads) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, WORKER_STACK);
    pthread_mutex_lock(&lock);
    while (workers + 1 < threads && !pthread_create(&thread, &attributes, serve, (void *)(workers + 1))) {
        workers++;
    }
    pthread_mutex_unlock(&lock);
    pthread_attr_destroy(&attributes);
}

size_t pool_threads(void) { return workers + 1; }

void rest_pool(void) { for_section.resting = true; }

static Section *take_section(void) {
    for (Section *section = sections; section < sections + SECTIONS; section++) {
        if (!atomic_exchange(&section->taken, true)) {
            return section;
        }
    }
    return NULL;
}

static void post(Section *section) {
    section->open = true;
    if (for_section.resting) {
        for_section.resting = false;
    }
    size_t old = latest;
    while (!atomic_compare_exchange_weak(&latest, &old, (old / SECTIONS + 1) * SECTIONS + (section - sections))) {
    }
    wake(&for_section);
}

void run_tasks(void (*task)(void *, size_t), size_t count, void *job) {
    size_t first = count > 1 && for_section.resting ? start_alone(task, count, job) : 0;
    size_t left = count - first;
    Section *section = left > 1 && workers ? take_section() : NULL;
    if (!section) {
        for (size_t index = first; index < count; index++) {
            task(job, index);
        }
        return;
    }
    size_t shares = min64(min64(workers + 1, SHARES), left);
    section->task = task;
    section->job = job;
    section->share_count = shares;
    for (size_t i = 0; i < shares; i++) {
        atomic_store_explicit(&section->shares[i].next, first + left * i / shares, memory_order_relaxed);
        section->shares[i].end = first + left * (i + 1) / shares;
    }
    post(section);
    work(section, 0, 0);
    section->open = false;
    for (size_t helpers; (helpers = section->helpers);) {
        wait_for_change(&for_helpers, &section->helpers, helpers);
    }
    section->taken = false;
}
