// A mock of NVIDIA's driver, CUDA's runtime, cuBLAS and cuDNN, on which ONNX Runtime's real CUDA provider runs.
//
// Launches are counted and checked, never run, so results mean nothing. Device addresses cannot be read from the host.
// MOCK_SM is the compute capability, such as 86, and MOCK_GB the card's memory. MOCK_TRACE prints each kernel's name.
#define _GNU_SOURCE
#include <driver_types.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

// Python reads these.
struct {
    long launches, copied_bytes, live_bytes, peak_bytes, faults, graph_launches, launches_in_graph;
} mock;

#define FAULT(...) (mock.faults++, fprintf(stderr, "mock GPU: " __VA_ARGS__), fputc('\n', stderr))

static _Thread_local int last_error;
static long *captured; // The graph that is being captured, which is only a count of its launches.
#define NOT_CAPTURING(what) (captured ? FAULT(what " during a capture") : 0)
static void count_launch(void) { ++*(captured ? captured : &mock.launches); }
static int sm(void) { return atoi(getenv("MOCK_SM")); }
static size_t capacity(void) { return atof(getenv("MOCK_GB")) * (1 << 30); }
static int shared_memory(void) { return sm() == 75 ? 65536 : sm() == 80 ? 166912 : sm() == 90 ? 232448 : 101376; }

// Memory. The device holds no data: a copy is checked and counted, and whatever the host reads back is zero.

enum { MOST_ALLOCATIONS = 1 << 16, PAGE = 4096 };
static const size_t SPACE = (size_t)1 << 40;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char *device;
static struct {
    size_t start, size;
} allocations[MOST_ALLOCATIONS];
static size_t allocated, next;

__attribute__((constructor)) static void map_memory(void) {
    device = mmap(NULL, SPACE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static bool on_device(const void *p) { return (const char *)p >= device && (const char *)p < device + SPACE; }

static void check_bounds(const void *p, size_t size) {
    if (!on_device(p) || !size) {
        return;
    }
    size_t start = (const char *)p - device, i = allocated;
    while (i && allocations[i - 1].start > start) {
        i--;
    }
    if (!i || start + size > allocations[i - 1].start + allocations[i - 1].size) {
        FAULT("%zu bytes out of bounds", size);
    }
}

int cudaMalloc(void **p, size_t size) {
    NOT_CAPTURING("an allocation");
    pthread_mutex_lock(&lock);
    bool fits = mock.live_bytes + size <= capacity() && allocated < MOST_ALLOCATIONS;
    if (fits) {
        allocations[allocated].start = next, allocations[allocated++].size = size;
        *p = device + next, next += (size / PAGE + 2) * PAGE;
        if ((mock.live_bytes += size) > mock.peak_bytes) {
            mock.peak_bytes = mock.live_bytes;
        }
    }
    pthread_mutex_unlock(&lock);
    return fits ? cudaSuccess : (last_error = cudaErrorMemoryAllocation);
}

int cudaFree(void *p) {
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < allocated; i++) {
        if (device + allocations[i].start == p) {
            mock.live_bytes -= allocations[i].size, allocations[i].size = 0;
        }
    }
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

int cudaMemcpy(void *to, const void *from, size_t size) {
    check_bounds(to, size), check_bounds(from, size);
    if (!on_device(to) || !on_device(from)) {
        NOT_CAPTURING("a copy to or from the host");
    }
    captured ? count_launch() : (void)(mock.copied_bytes += size);
    if (size && !on_device(to)) {
        on_device(from) ? memset(to, 0, size) : memmove(to, from, size);
    }
    return cudaSuccess;
}

int cudaMemset(void *p, int value, size_t size) { return check_bounds(p, size), count_launch(), cudaSuccess; }

int cudaMemGetInfo(size_t *unused, size_t *total) { return *total = capacity(), *unused = *total - mock.live_bytes, 0; }
int cudaMallocHost(void **p, size_t size) { return posix_memalign(p, PAGE, size); }
int cudaFreeHost(void *p) { return free(p), cudaSuccess; }

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, void *p) {
    attributes->type = on_device(p) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered, attributes->device = 0;
    return cudaSuccess;
}

// Launches.

typedef struct {
    dim3 grid, block;
    size_t shared;
    void *stream;
} Configuration;
static _Thread_local Configuration pushed;

static struct {
    const void *function;
    const char *name;
} kernels[1 << 16];
static size_t registered;

void __cudaRegisterFunction(void *module, const void *function, char *device_function, const char *name) {
    kernels[registered].function = function, kernels[registered++].name = name;
}

int __cudaGetKernel(const void **kernel, const void *function) { return *kernel = function, cudaSuccess; }

int cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared) {
    unsigned threads = block.x * block.y * block.z;
    count_launch();
    size_t i = getenv("MOCK_TRACE") ? registered : 0;
    while (i && kernels[i - 1].function != kernel) {
        i--;
    }
    if (i) {
        fprintf(stderr, "launch %s\n", kernels[i - 1].name);
    }
    if (grid.x && grid.y && grid.z && grid.y < 65536 && grid.z < 65536 && threads && threads <= 1024 &&
        shared <= (size_t)shared_memory()) {
        return cudaSuccess;
    }
    FAULT("impossible launch: %u x %u x %u blocks of %u threads, sharing %zu bytes", grid.x, grid.y, grid.z, threads,
          shared);
    return last_error = cudaErrorInvalidConfiguration;
}

int cudaLaunchKernelExC(const cudaLaunchConfig_t *c, const void *kernel) {
    return cudaLaunchKernel(kernel, c->gridDim, c->blockDim, NULL, c->dynamicSmemBytes);
}

int cudaFuncSetAttribute(const void *kernel, enum cudaFuncAttribute attribute, int value) {
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize || value <= shared_memory()) {
        return cudaSuccess;
    }
    FAULT("a kernel asks for %d bytes of shared memory", value);
    return last_error = cudaErrorInvalidValue;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *a) {
    memset(a, 0, offsetof(struct cudaFuncAttributes, clusterDimMustBeSet)); // Later fields vary with the version.
    a->maxThreadsPerBlock = 1024, a->ptxVersion = a->binaryVersion = sm();
    return cudaSuccess;
}

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
    return pushed = (Configuration){grid, block, shared, stream}, cudaSuccess;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
    return *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream, cudaSuccess;
}

int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) {
    return NOT_CAPTURING("a call to the host"), function(data), cudaSuccess;
}
int cudaStreamSynchronize(void) { return NOT_CAPTURING("a wait for the device"), cudaSuccess; }
int cudaStreamBeginCapture(void) { return captured = calloc(1, sizeof(long)), cudaSuccess; }
int cudaStreamEndCapture(void *stream, long **graph) { return *graph = captured, captured = NULL, cudaSuccess; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = captured != NULL, cudaSuccess; }
int cudaGraphInstantiate(long **executable, long *graph) { return *executable = graph, cudaSuccess; }
int cudaGraphLaunch(long *graph) { return mock.graph_launches++, mock.launches_in_graph = *graph, cudaSuccess; }
int cudaEventElapsedTime(float *milliseconds) { return *milliseconds = 1, cudaSuccess; }
int cudaPeekAtLastError(void) { return last_error; }
int cudaGetLastError(void) {
    int error = last_error;
    return last_error = cudaSuccess, error;
}
const char *cudaGetErrorString(int error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "mock error";
}

// The card.

int cudaGetDeviceProperties(struct cudaDeviceProp *p) {
    *p = (struct cudaDeviceProp){
        .name = "Mock",
        .major = sm() / 10,
        .minor = sm() % 10,
        .totalGlobalMem = capacity(),
        .warpSize = 32,
        .multiProcessorCount = 64,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 1536,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {2147483647, 65535, 65535},
        .sharedMemPerBlock = 49152,
        .sharedMemPerBlockOptin = shared_memory(),
        .sharedMemPerMultiprocessor = shared_memory() + 1024 * (sm() > 75),
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
        .l2CacheSize = 4 << 20,
        .unifiedAddressing = 1,
    };
    return cudaSuccess;
}

int cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute) {
    struct cudaDeviceProp p;
    cudaGetDeviceProperties(&p);
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
        *value = p.major;
        break;
    case cudaDevAttrComputeCapabilityMinor:
        *value = p.minor;
        break;
    case cudaDevAttrMultiProcessorCount:
        *value = p.multiProcessorCount;
        break;
    case cudaDevAttrWarpSize:
        *value = p.warpSize;
        break;
    case cudaDevAttrMaxThreadsPerBlock:
        *value = p.maxThreadsPerBlock;
        break;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
        *value = p.maxThreadsPerMultiProcessor;
        break;
    case cudaDevAttrMaxSharedMemoryPerBlock:
        *value = p.sharedMemPerBlock;
        break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
        *value = p.sharedMemPerBlockOptin;
        break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
        *value = p.sharedMemPerMultiprocessor;
        break;
    case cudaDevAttrMaxGridDimX ... cudaDevAttrMaxGridDimZ:
        *value = p.maxGridSize[attribute - cudaDevAttrMaxGridDimX];
        break;
    default:
        *value = 1;
    }
    return cudaSuccess;
}

int cuDeviceGetName(char *name, int size) { return snprintf(name, size, "Mock sm %d", sm()), 0; }
int cuDeviceTotalMem_v2(size_t *total) { return *total = capacity(), 0; }
size_t cudnnGetVersion(void) { return 92900; }

// Many functions share one of these bodies. build.py says which.

int mock_nothing(void) { return 0; }
int mock_launch(void) { return count_launch(), 0; }
int mock_zero(int *value) { return *value = 0; }
int mock_one(int *value) { return *value = 1, 0; }
int mock_version(int *value) { return *value = 13000, 0; }
int mock_handle(void **handle) { return *handle = calloc(1, 64), 0; }
void *mock_new(void) { return calloc(1, 64); }
void mock_missing(const char *name) { FAULT("%s is not implemented", name), abort(); }
