// A Vulkan driver that hands every call on to the one in SPY_DRIVER. It counts the work, and can fail on demand.
//
// The counters lie in the file SPY_FILE, so that a test can read them, and set `fault`, while a server runs.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { NO_FAULT, LOSE_THE_DEVICE, REFUSE_MEMORY, CRASH };
enum { VK_ERROR_OUT_OF_DEVICE_MEMORY = -2, VK_ERROR_DEVICE_LOST = -4 };

static volatile struct {
    int64_t fault, least_refused_bytes, dispatches, waits, copied_bytes, largest_buffer;
} *spy;

typedef struct {
    uint64_t source, destination, size;
} BufferCopy;

typedef struct {
    int type;
    void *next;
    uint32_t flags;
    uint64_t size;
} BufferCreateInfo;

typedef struct {
    int type;
    void *next;
    uint64_t size;
} MemoryAllocateInfo;

static void *driver;
static void *(*real_vkGetDeviceProcAddr)(void *, const char *);
static void (*real_vkCmdDispatch)(void *, uint32_t, uint32_t, uint32_t);
static void (*real_vkCmdCopyBuffer)(void *, void *, void *, uint32_t, const BufferCopy *);
static int (*real_vkCreateBuffer)(void *, const BufferCreateInfo *, void *, void *);
static int (*real_vkAllocateMemory)(void *, const MemoryAllocateInfo *, void *, void *);
static int (*real_vkWaitForFences)(void *, uint32_t, void *, uint32_t, uint64_t);
static int (*real_vkQueueSubmit)(void *, uint32_t, void *, void *);

__attribute__((constructor)) static void start(void) {
    driver = dlopen(getenv("SPY_DRIVER"), RTLD_NOW);
    spy = mmap(NULL, sizeof *spy, PROT_READ | PROT_WRITE, MAP_SHARED, open(getenv("SPY_FILE"), O_RDWR), 0);
    if (spy->fault == CRASH) {
        abort();
    }
}

static void spy_vkCmdDispatch(void *commands, uint32_t x, uint32_t y, uint32_t z) {
    spy->dispatches++;
    real_vkCmdDispatch(commands, x, y, z);
}

static void spy_vkCmdCopyBuffer(void *commands, void *from, void *to, uint32_t count, const BufferCopy *copies) {
    for (uint32_t i = 0; i < count; i++) {
        spy->copied_bytes += copies[i].size;
    }
    real_vkCmdCopyBuffer(commands, from, to, count, copies);
}

static int spy_vkCreateBuffer(void *device, const BufferCreateInfo *info, void *allocator, void *buffer) {
    if ((int64_t)info->size > spy->largest_buffer) {
        spy->largest_buffer = info->size;
    }
    return real_vkCreateBuffer(device, info, allocator, buffer);
}

static int spy_vkAllocateMemory(void *device, const MemoryAllocateInfo *info, void *allocator, void *memory) {
    if (spy->fault == REFUSE_MEMORY && (int64_t)info->size >= spy->least_refused_bytes) {
        return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    }
    return real_vkAllocateMemory(device, info, allocator, memory);
}

static int spy_vkWaitForFences(void *device, uint32_t count, void *fences, uint32_t all, uint64_t timeout) {
    spy->waits += timeout > 0;
    return real_vkWaitForFences(device, count, fences, all, timeout);
}

static int spy_vkQueueSubmit(void *queue, uint32_t count, void *submits, void *fence) {
    return spy->fault == LOSE_THE_DEVICE ? VK_ERROR_DEVICE_LOST : real_vkQueueSubmit(queue, count, submits, fence);
}

static void *spy_vkGetDeviceProcAddr(void *device, const char *name);

static void *intercepted(const char *name, void *real) {
#define INTERCEPT(function)                                                                                            \
    if (real && !strcmp(name, #function)) {                                                                            \
        real_##function = real;                                                                                        \
        return spy_##function;                                                                                         \
    }
    INTERCEPT(vkGetDeviceProcAddr)
    INTERCEPT(vkCmdDispatch)
    INTERCEPT(vkCmdCopyBuffer)
    INTERCEPT(vkCreateBuffer)
    INTERCEPT(vkAllocateMemory)
    INTERCEPT(vkWaitForFences)
    INTERCEPT(vkQueueSubmit)
    return real;
}

static void *spy_vkGetDeviceProcAddr(void *device, const char *name) {
    return intercepted(name, real_vkGetDeviceProcAddr(device, name));
}

void *vk_icdGetInstanceProcAddr(void *instance, const char *name) {
    void *(*real)(void *, const char *) = dlsym(driver, __func__);
    return intercepted(name, real(instance, name));
}

void *vk_icdGetPhysicalDeviceProcAddr(void *instance, const char *name) {
    void *(*real)(void *, const char *) = dlsym(driver, __func__);
    return real(instance, name);
}

int vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    int (*real)(uint32_t *) = dlsym(driver, __func__);
    return real(version);
}
