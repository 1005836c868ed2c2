#include "heads.h"

const char *check_heads(const Call *call) {
    const Tensor *in = call->inputs;
    int64_t size = call->attributes.size;
    REQUIRE(size > 0 && size <= MAX_HEAD_SIZE);
    REQUIRE(present(in + K) == present(in + V) && absent_or_size(in + V, height(in + K) * width(in + K)));
    REQUIRE(present(in + COS) == present(in + SIN) && absent_or_size(in + SIN, height(in + COS) * (size / 2)));
    REQUIRE(!present(in + COS) || (2 * width(in + COS) == size && height(in + COS) >= height(in + K)));
    for (int which = Q; which <= V; which++) {
        REQUIRE(absent_or_size(in + GAINS + which, size));
    }
    return NULL;
}

void prepare_head(const Call *call, int which, int64_t from, int64_t token, float *restrict y) {
    const Attributes *a = &call->attributes;
    const RowKernels *rows = a->variant->rows;
    const Tensor *in = call->inputs;
    const float *x = (const float *)in[which].data + from;
    const float *gain = in[GAINS + which].data;
    float factor = which == Q ? a->scale : 1;
    if (gain) {
        factor *= rows->inverse_rms(x, a->size, a->epsilon);
    }
    rows->scale(x, factor, gain, NULL, 1, a->size, y);
    if (which != V && present(in + COS)) {
        int64_t half = a->size / 2;
        rows->rotate(y, (const float *)in[COS].data + token * half, (const float *)in[SIN].data + token * half, half);
    }
}
