// Gives ONNX Runtime one operator, Chain, which runs a list of ours. A node costs microseconds, and a step has
// hundreds.
//
//   steps [bytes]    a constant array of Step, from engine/layers/chain.py
//   then any inputs, and any outputs
//
// ONNX Runtime's wheel has no header, so the little that we use of its C API is declared here by position, as of API
// version 24. Its tables only ever grow.
#include "operators.h"
#include "pool.h"
#include <stdlib.h>

enum { API_VERSION = 24, FAIL = 1, VARIADIC = 2, DEFAULT_MEMORY = 0 };
enum { ONNX_UNDEFINED = 0, ONNX_FLOAT = 1, ONNX_UINT8 = 2, ONNX_INT32 = 6, ONNX_INT64 = 7, ONNX_FLOAT16 = 10 };
typedef struct OrtStatus *Status;
typedef void (*Function)(void);

static const Function *api; // The same in every session.
#define ORT(index, ...) ((Status (*)(__VA_ARGS__))api[index])
#define CreateStatus ORT(0, int, const char *)
#define CreateCustomOpDomain ORT(26, const char *, void **)
#define CustomOpDomain_Add ORT(27, void *, const void *)
#define AddCustomOpDomain ORT(28, void *, void *)
#define GetTensorMutableData ORT(51, void *, void **)
#define AllocatorAlloc ORT(75, void *, size_t, void **)
#define AllocatorFree ORT(76, void *, void *)
#define KernelInfoGetAttribute_string ORT(87, void *, const char *, char *, size_t *)
#define KernelContext_GetInput ORT(90, void *, size_t, void **)
#define KernelContext_GetOutput ORT(91, void *, size_t, const int64_t *, size_t, void **)
#define ReleaseAllocator ((void (*)(void *))api[132])
#define KernelInfo_GetInputCount ORT(230, void *, size_t *)
#define KernelInfo_GetOutputCount ORT(231, void *, size_t *)
#define KernelInfoGetConstantInput_tensor ORT(249, void *, size_t, int *, void **)
#define KernelInfoGetAllocator ORT(278, void *, int, void **)
#define GetTensorElementTypeAndShapeDataReference ORT(414, void *, int *, const int64_t **, size_t *)

#define TRY(call)                                                                                                      \
    do {                                                                                                               \
        Status failure = (call);                                                                                       \
        if (failure) {                                                                                                 \
            return failure;                                                                                            \
        }                                                                                                              \
    } while (0)

// OrtCustomOp. Entries that stay null are never called.
typedef struct {
    uint32_t version;
    Function CreateKernel;
    const char *(*GetName)(const void *);
    const char *(*GetExecutionProviderType)(const void *);
    int (*GetInputType)(const void *, size_t);
    size_t (*GetInputTypeCount)(const void *);
    int (*GetOutputType)(const void *, size_t);
    size_t (*GetOutputTypeCount)(const void *);
    Function KernelCompute;
    void (*KernelDestroy)(void *);
    int (*GetInputCharacteristic)(const void *, size_t);
    int (*GetOutputCharacteristic)(const void *, size_t);
    int (*GetInputMemoryType)(const void *, size_t);
    int (*GetVariadicInputMinArity)(const void *);
    int (*GetVariadicInputHomogeneity)(const void *);
    int (*GetVariadicOutputMinArity)(const void *);
    int (*GetVariadicOutputHomogeneity)(const void *);
    Status (*CreateKernelV2)(const void *, const void *, void *, void **);
    Status (*KernelComputeV2)(void *, void *);
    Function later[7];
} CustomOp;
_Static_assert(offsetof(CustomOp, CreateKernelV2) == 136 && sizeof(CustomOp) == 208, "OrtCustomOp");

// A chain's tensors are numbered: its inputs, then its outputs, then those that stay inside it. -1 is none.
typedef struct {
    char operation[24];
    Attributes attributes;
    int32_t inputs[MAX_INPUTS], outputs[MAX_OUTPUTS];
    int32_t dead[MAX_INPUTS + MAX_OUTPUTS]; // The inner tensors that no later step reads.
} Step;
_Static_assert(sizeof(Step) == 248, "chain.py writes it");

typedef struct {
    Tensor tensor;
    int type;     // ONNX_UNDEFINED while it has no value.
    size_t bytes; // For one that stays inside the chain.
} Slot;

typedef struct {
    const Step *steps;
    size_t count, inputs, outputs, tensors;
    const Variant *variant;
    const Operator **operations; // One for each step.
    Slot *constants;             // One for each tensor. Only the constant inputs have values.
    void *allocator;
} Chain;

// Every layer needs the same sizes, and ONNX Runtime's arena takes longer than a small step does. So a run keeps
// the blocks that it has last finished with, oldest first.
enum { SPARES = 32, LARGEST_SPARE = 4 << 20 };
typedef struct {
    void *data;
    size_t bytes;
} Block;

// One run of a chain.
typedef struct {
    const Chain *chain;
    Slot *slots;
    size_t at; // The current step.
    Block spares[SPARES];
    size_t spare_count;
    void *context;
    Status status; // ONNX Runtime's own error, such as running out of memory, says more than ours.
} Runtime;

static int onnx_type(char letter) {
    switch (letter) {
    case 'F':
        return ONNX_FLOAT;
    case 'B':
        return ONNX_UINT8;
    case 'I':
        return ONNX_INT32;
    case 'L':
        return ONNX_INT64;
    case 'H':
        return ONNX_FLOAT16;
    default:
        return ONNX_UNDEFINED;
    }
}

static void remove_spare(Runtime *r, size_t index) {
    r->spare_count--;
    memmove(r->spares + index, r->spares + index + 1, (r->spare_count - index) * sizeof(Block));
}

static Status take_block(Runtime *r, size_t bytes, void **data) {
    for (size_t i = r->spare_count; i--;) {
        if (r->spares[i].bytes == bytes) {
            *data = r->spares[i].data;
            remove_spare(r, i);
            return NULL;
        }
    }
    return AllocatorAlloc(r->chain->allocator, bytes + 1, data);
}

static Status allocate(Runtime *r, size_t index, Tensor *tensor) {
    const Chain *chain = r->chain;
    size_t number = chain->steps[r->at].outputs[index];
    char letter = chain->operations[r->at]->outputs[index];
    if (number >= chain->tensors) {
        return CreateStatus(FAIL, "a step lacks an output");
    }
    if (number < chain->inputs + chain->outputs) {
        void *value;
        TRY(KernelContext_GetOutput(r->context, number - chain->inputs, tensor->shape, tensor->rank, &value));
        TRY(GetTensorMutableData(value, &tensor->data));
    } else {
        TRY(take_block(r, byte_size(tensor, letter), &tensor->data));
    }
    r->slots[number] = (Slot){*tensor, onnx_type(letter), byte_size(tensor, letter)};
    return NULL;
}

bool allocate_output(Call *call, size_t index, Tensor *tensor) {
    Runtime *r = call->runtime;
    r->status = allocate(r, index, tensor);
    return !r->status;
}

// For profiling. While `next` is before `end`, each parallel section runs on one thread, and is written there: its
// number of tasks, and then each one's seconds. Unless `threads` is 0, the work is divided as for so many threads.
EXPORT struct {
    double *next, *end;
    size_t threads;
} section_log;

size_t thread_count(void) { return section_log.threads ? section_log.threads : pool_threads(); }

static void log_section(void (*task)(void *, size_t), size_t count, void *job) {
    *section_log.next++ = count;
    double before = monotonic_seconds();
    for (size_t i = 0; i < count; i++) {
        task(job, i);
        double after = monotonic_seconds();
        *section_log.next++ = after - before;
        before = after;
    }
}

void parallel_for(void (*task)(void *, size_t), size_t count, void *job) {
    if (count > 1 && section_log.next && section_log.end - section_log.next > (ptrdiff_t)count) {
        log_section(task, count, job);
    } else {
        run_tasks(task, count, job);
    }
}

static Status read_tensor(void *value, Slot *slot) {
    const int64_t *shape;
    size_t rank;
    TRY(GetTensorElementTypeAndShapeDataReference(value, &slot->type, &shape, &rank));
    if (rank > MAX_RANK) {
        return CreateStatus(FAIL, "too many dimensions");
    }
    slot->tensor.rank = rank;
    for (size_t i = 0; i < rank; i++) {
        slot->tensor.shape[i] = shape[i];
    }
    return GetTensorMutableData(value, &slot->tensor.data);
}

static void release(Runtime *r, size_t number) {
    Slot *slot = r->slots + number;
    if (slot->type && slot->bytes <= LARGEST_SPARE) {
        if (r->spare_count == SPARES) {
            AllocatorFree(r->chain->allocator, r->spares[0].data);
            remove_spare(r, 0);
        }
        r->spares[r->spare_count++] = (Block){slot->tensor.data, slot->bytes};
    } else if (slot->type) {
        AllocatorFree(r->chain->allocator, slot->tensor.data);
    }
    slot->type = ONNX_UNDEFINED;
}

static Status run_step(Runtime *r) {
    const Step *step = r->chain->steps + r->at;
    const Operator *operation = r->chain->operations[r->at];
    Call call = {.attributes = step->attributes, .runtime = r};
    call.attributes.variant = r->chain->variant;
    for (size_t i = 0; i < MAX_INPUTS; i++) {
        if (step->inputs[i] < 0) {
            call.inputs[i].rank = -1;
            continue;
        }
        const Slot *slot = r->slots + step->inputs[i];
        if (!slot->type || slot->type != onnx_type(operation->inputs[i])) {
            return CreateStatus(FAIL, "an input has the wrong type");
        }
        call.inputs[i] = slot->tensor;
    }
    const char *error = operation->run(&call);
    if (error) {
        return r->status ? r->status : CreateStatus(FAIL, error);
    }
    for (const int32_t *dead = step->dead; dead < step->dead + MAX_INPUTS + MAX_OUTPUTS && *dead >= 0; dead++) {
        release(r, *dead);
    }
    return NULL;
}

static Status run_steps(Runtime *r) {
    for (size_t i = 0; i < r->chain->inputs; i++) {
        if (!r->slots[i].type) {
            void *value;
            TRY(KernelContext_GetInput(r->context, i, &value));
            TRY(read_tensor(value, r->slots + i));
        }
    }
    for (; r->at < r->chain->count; r->at++) {
        TRY(run_step(r));
    }
    return NULL;
}

static Status compute(void *state, void *context) {
    const Chain *chain = state;
    Runtime r = {.chain = chain, .slots = malloc(chain->tensors * sizeof(Slot)), .context = context};
    if (!r.slots) {
        return CreateStatus(FAIL, "out of memory");
    }
    memcpy(r.slots, chain->constants, chain->tensors * sizeof(Slot));
    Status status = run_steps(&r);
    rest_pool(); // Stock operators, which have other threads, or Python will want the cores.
    for (size_t number = chain->inputs + chain->outputs; status && number < chain->tensors; number++) {
        release(&r, number);
    }
    for (size_t i = 0; i < r.spare_count; i++) {
        AllocatorFree(chain->allocator, r.spares[i].data);
    }
    free(r.slots);
    return status;
}

// Leaves the slot empty unless that input is a constant.
static Status read_constant(void *info, size_t index, Slot *slot) {
    int constant;
    void *value;
    TRY(KernelInfoGetConstantInput_tensor(info, index, &constant, &value));
    return constant ? read_tensor(value, slot) : NULL;
}

static Status build(Chain *chain, void *info) {
    char variant[32];
    TRY(KernelInfoGetAttribute_string(info, "variant", variant, &(size_t){sizeof variant}));
    chain->variant = find_variant(variant);
    if (!chain->variant) {
        return CreateStatus(FAIL, "this CPU cannot run the variant that the graph names");
    }
    Slot steps = {0};
    TRY(KernelInfo_GetInputCount(info, &chain->inputs));
    TRY(KernelInfo_GetOutputCount(info, &chain->outputs));
    TRY(KernelInfoGetAllocator(info, DEFAULT_MEMORY, &chain->allocator));
    TRY(read_constant(info, 0, &steps));
    chain->steps = steps.tensor.data;
    chain->count = width(&steps.tensor) / sizeof(Step);
    chain->tensors = chain->inputs + chain->outputs;
    for (size_t i = 0; i < chain->count * MAX_OUTPUTS; i++) {
        chain->tensors = max64(chain->tensors, chain->steps[i / MAX_OUTPUTS].outputs[i % MAX_OUTPUTS] + 1);
    }
    chain->operations = calloc(chain->count, sizeof *chain->operations);
    chain->constants = calloc(chain->tensors, sizeof(Slot));
    if (!chain->operations || !chain->constants) {
        return CreateStatus(FAIL, "out of memory");
    }
    for (size_t i = 0; i < chain->inputs; i++) {
        TRY(read_constant(info, i, chain->constants + i));
    }
    for (size_t i = 0; i < chain->count; i++) {
        chain->operations[i] = find_operator(chain->steps[i].operation);
        if (!chain->operations[i]) {
            return CreateStatus(FAIL, "the graph names an unknown operator");
        }
    }
    return NULL;
}

static void destroy(void *state) {
    Chain *chain = state;
    ReleaseAllocator(chain->allocator);
    free(chain->operations);
    free(chain->constants);
    free(chain);
}

static Status create(const void *op, const void *same_api, void *info, void **state) {
    Chain *chain = calloc(1, sizeof *chain);
    if (!chain) {
        return CreateStatus(FAIL, "out of memory");
    }
    Status status = build(chain, info);
    if (status) {
        destroy(chain);
    } else {
        *state = chain;
    }
    return status;
}

// OrtCustomOp's getters.
static const char *name(const void *op) { return "Chain"; }
static const char *on_cpu(const void *op) { return NULL; }
static size_t one_list(const void *op) { return 1; }
static int variadic(const void *op, size_t i) { return VARIADIC; }
static int any_type(const void *op, size_t i) { return ONNX_UNDEFINED; }
static int at_least_one(const void *op) { return 1; }
static int of_mixed_types(const void *op) { return false; }
static int default_memory(const void *op, size_t i) { return DEFAULT_MEMORY; }

static const CustomOp chain_operator = {
    .version = 16, // The first with the V2 entries, and the last that needs none after them.
    .GetName = name,
    .GetExecutionProviderType = on_cpu,
    .GetInputType = any_type,
    .GetInputTypeCount = one_list,
    .GetOutputType = any_type,
    .GetOutputTypeCount = one_list,
    .KernelDestroy = destroy,
    .GetInputCharacteristic = variadic,
    .GetOutputCharacteristic = variadic,
    .GetInputMemoryType = default_memory,
    .GetVariadicInputMinArity = at_least_one,
    .GetVariadicInputHomogeneity = of_mixed_types,
    .GetVariadicOutputMinArity = at_least_one,
    .GetVariadicOutputHomogeneity = of_mixed_types,
    .CreateKernelV2 = create,
    .KernelComputeV2 = compute,
};

// A domain must outlive its session, and nothing tells us when that ends. So each call leaks a few bytes.
EXPORT Status RegisterCustomOps(void *options, const Function *(*const *get_api)(uint32_t)) {
    api = (*get_api)(API_VERSION);
    void *domain;
    TRY(CreateCustomOpDomain("gemma_server", &domain));
    TRY(CustomOpDomain_Add(domain, &chain_operator));
    return AddCustomOpDomain(options, domain);
}

// For Python: the variants that this CPU can run, best first. Null past the last.
EXPORT const char *variant_name(size_t index) { return usable_variant(index) ? usable_variant(index)->name : NULL; }
