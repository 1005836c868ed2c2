// Registers the operators with ONNX Runtime. Its wheel has no header, so the little that we use of its C API is
// declared here by position, as of API version 24. Its tables only ever grow.
#include "operators.h"
#include <stdlib.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

enum { API_VERSION = 24, FAIL = 1, REQUIRED = 0, OPTIONAL = 1 };
enum { ONNX_FLOAT = 1, ONNX_UINT8 = 2, ONNX_INT32 = 6, ONNX_FLOAT16 = 10 };
typedef struct OrtStatus *Status;
typedef void (*Function)(void);

static const Function *api; // The same in every session.
#define ORT(index, ...) ((Status (*)(__VA_ARGS__))api[index])
#define CreateStatus ORT(0, int, const char *)
#define CreateCustomOpDomain ORT(26, const char *, void **)
#define CustomOpDomain_Add ORT(27, void *, const void *)
#define AddCustomOpDomain ORT(28, void *, void *)
#define GetTensorMutableData ORT(51, void *, void **)
#define KernelInfoGetAttribute_float ORT(85, void *, const char *, float *)
#define KernelInfoGetAttribute_int64 ORT(86, void *, const char *, int64_t *)
#define KernelInfoGetAttribute_string ORT(87, void *, const char *, char *, size_t *)
#define KernelContext_GetInputCount ORT(88, void *, size_t *)
#define KernelContext_GetInput ORT(90, void *, size_t, void **)
#define KernelContext_GetOutput ORT(91, void *, size_t, const int64_t *, size_t, void **)
#define ReleaseStatus ((void (*)(Status))api[93])
#define KernelInfoGetAttributeArray_int64 ORT(163, void *, const char *, int64_t *, size_t *)
#define KernelContext_ParallelFor ORT(274, void *, void (*)(void *, size_t), size_t, size_t, void *)
#define GetTensorElementTypeAndShapeDataReference ORT(414, void *, int *, const int64_t **, size_t *)

// OrtCustomOp, followed by our own field. Entries that stay null are never called.
typedef struct CustomOp CustomOp;
struct CustomOp {
    uint32_t version;
    Function CreateKernel;
    const char *(*GetName)(const CustomOp *);
    const char *(*GetExecutionProviderType)(const CustomOp *);
    int (*GetInputType)(const CustomOp *, size_t);
    size_t (*GetInputTypeCount)(const CustomOp *);
    int (*GetOutputType)(const CustomOp *, size_t);
    size_t (*GetOutputTypeCount)(const CustomOp *);
    Function KernelCompute;
    void (*KernelDestroy)(void *);
    int (*GetInputCharacteristic)(const CustomOp *, size_t);
    int (*GetOutputCharacteristic)(const CustomOp *, size_t);
    int (*GetInputMemoryType)(const CustomOp *, size_t);
    Function variadic[4];
    Status (*CreateKernelV2)(const CustomOp *, const void *, void *, void **);
    Status (*KernelComputeV2)(void *, void *);
    Function later[7];
    const Operator *operation;
};
_Static_assert(offsetof(CustomOp, CreateKernelV2) == 136 && offsetof(CustomOp, operation) == 208, "OrtCustomOp");

typedef struct {
    const Operator *operation;
    Attributes attributes;
} Kernel;

typedef struct {
    void *context;
    Status status; // ONNX Runtime's own error, such as running out of memory, says more than ours.
} Runtime;

bool allocate_output(Call *call, size_t index, Tensor *tensor) {
    Runtime *r = call->runtime;
    void *value = NULL;
    r->status = KernelContext_GetOutput(r->context, index, tensor->shape, tensor->rank, &value);
    if (r->status || !value) {
        return false;
    }
    r->status = GetTensorMutableData(value, &tensor->data);
    return !r->status;
}

// For profiling: while this is set, it runs every parallel section in place of the thread pool.
EXPORT void (*section_runner)(void (*task)(void *, size_t), size_t count, void *job);

bool parallel_for(Call *call, void (*task)(void *, size_t), size_t count, void *job) {
    Runtime *r = call->runtime;
    if (count == 0) {
        return true;
    }
    if (count == 1) {
        task(job, 0);
        return true;
    }
    if (section_runner) {
        section_runner(task, count, job);
        return true;
    }
    r->status = KernelContext_ParallelFor(r->context, task, count, 0, job);
    return !r->status;
}

static Status read_tensor(void *value, Tensor *tensor) {
    const int64_t *shape;
    size_t rank;
    Status status = GetTensorElementTypeAndShapeDataReference(value, &(int){0}, &shape, &rank);
    if (status) {
        return status;
    }
    if (rank > MAX_RANK) {
        return CreateStatus(FAIL, "too many dimensions");
    }
    for (tensor->rank = 0; tensor->rank < (int64_t)rank; tensor->rank++) {
        tensor->shape[tensor->rank] = *shape++;
    }
    return GetTensorMutableData(value, &tensor->data);
}

static Status compute(void *state, void *context) {
    const Kernel *kernel = state;
    Runtime r = {context, NULL};
    Call call = {.attributes = kernel->attributes, .runtime = &r};
    size_t count = 0;
    r.status = KernelContext_GetInputCount(context, &count);
    for (size_t i = 0; i < MAX_INPUTS && !r.status; i++) {
        void *value = NULL;
        call.inputs[i].rank = -1;
        if (i < count) {
            r.status = KernelContext_GetInput(context, i, &value);
        }
        if (value) {
            r.status = read_tensor(value, call.inputs + i);
        }
    }
    if (r.status) {
        return r.status;
    }
    const char *error = kernel->operation->run(&call);
    if (error && !r.status) {
        return CreateStatus(FAIL, error);
    }
    return r.status;
}

// Reading an attribute that the node leaves out is an error, which this discards.
static void optional(Status status) {
    if (status) {
        ReleaseStatus(status);
    }
}

static Status create(const CustomOp *op, const void *same_api, void *info, void **state) {
    char name[32] = "";
    Attributes a = {0};
    optional(KernelInfoGetAttribute_string(info, "variant", name, &(size_t){sizeof name}));
    for (size_t i = 0;; i++) {
        a.variant = usable_variant(i);
        if (!a.variant || strcmp(a.variant->name, name) == 0) {
            break;
        }
    }
    if (!a.variant) {
        return CreateStatus(FAIL, "this CPU cannot run the variant that the graph names");
    }
    optional(KernelInfoGetAttributeArray_int64(info, "widths", a.widths, &(size_t){MATRICES}));
    optional(KernelInfoGetAttribute_int64(info, "bits", &a.bits));
    optional(KernelInfoGetAttribute_int64(info, "activation", &a.activation));
    optional(KernelInfoGetAttribute_int64(info, "gated", &a.gated));
    optional(KernelInfoGetAttribute_int64(info, "size", &a.size));
    optional(KernelInfoGetAttribute_int64(info, "window", &a.window));
    optional(KernelInfoGetAttribute_float(info, "epsilon", &a.epsilon));
    optional(KernelInfoGetAttribute_float(info, "scale", &a.scale));
    optional(KernelInfoGetAttribute_float(info, "cap", &a.cap));
    *state = malloc(sizeof(Kernel));
    if (!*state) {
        return CreateStatus(FAIL, "out of memory");
    }
    *(Kernel *)*state = (Kernel){op->operation, a};
    return NULL;
}

static int onnx_type(char letter) {
    switch (letter) {
    case 'F':
        return ONNX_FLOAT;
    case 'B':
        return ONNX_UINT8;
    case 'I':
        return ONNX_INT32;
    default:
        return ONNX_FLOAT16;
    }
}

// OrtCustomOp's getters.
static const char *name_of(const CustomOp *op) { return op->operation->name; }
static const char *on_cpu(const CustomOp *op) { return NULL; }
static int input_type(const CustomOp *op, size_t i) { return onnx_type(op->operation->inputs[i]); }
static int output_type(const CustomOp *op, size_t i) { return onnx_type(op->operation->outputs[i]); }
static size_t input_count(const CustomOp *op) { return strlen(op->operation->inputs); }
static size_t output_count(const CustomOp *op) { return strlen(op->operation->outputs); }
static int only_first_required(const CustomOp *op, size_t i) { return i ? OPTIONAL : REQUIRED; }
static int default_memory(const CustomOp *op, size_t i) { return 0; }

// Version 16 is the first with the V2 entries, and the last that needs none after them.
#define CUSTOM_OP(which)                                                                                               \
    {.version = 16,                                                                                                    \
     .GetName = name_of,                                                                                               \
     .GetExecutionProviderType = on_cpu,                                                                               \
     .GetInputType = input_type,                                                                                       \
     .GetInputTypeCount = input_count,                                                                                 \
     .GetOutputType = output_type,                                                                                     \
     .GetOutputTypeCount = output_count,                                                                               \
     .KernelDestroy = free,                                                                                            \
     .GetInputCharacteristic = only_first_required,                                                                    \
     .GetOutputCharacteristic = only_first_required,                                                                   \
     .GetInputMemoryType = default_memory,                                                                             \
     .CreateKernelV2 = create,                                                                                         \
     .KernelComputeV2 = compute,                                                                                       \
     .operation = &which}
static const CustomOp operators[] = {
    CUSTOM_OP(linear), CUSTOM_OP(norm), CUSTOM_OP(attention), CUSTOM_OP(encoder_attention), CUSTOM_OP(shortlist),
};

// A domain must outlive its session, and nothing tells us when that ends. So each call leaks a few bytes.
EXPORT Status RegisterCustomOps(void *options, const Function *(*const *get_api)(uint32_t)) {
    api = (*get_api)(API_VERSION);
    void *domain;
    Status status = CreateCustomOpDomain("gemma_server", &domain);
    for (size_t i = 0; !status && i < sizeof operators / sizeof *operators; i++) {
        status = CustomOpDomain_Add(domain, operators + i);
    }
    return status ? status : AddCustomOpDomain(options, domain);
}

// For Python: the variants that this CPU can run, best first. Null past the last.
EXPORT const char *variant_name(size_t index) { return usable_variant(index) ? usable_variant(index)->name : NULL; }
