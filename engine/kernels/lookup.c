// Lookup: rows of a quantized table, scaled. It does the work of GatherBlockQuantized, Mul and Reshape in one pass,
// and gives the same bits.
//
//   ids [batch, tokens], codes [rows, width * bits / 8], scales [rows, blocks], zeros [rows, blocks * bits / 8]?
//   y [batch, tokens, width] = (code - zero) * the block's scale * scale
//
// With a size, y is [batch, tokens, width / size, size]. Two 4-bit numbers share a byte, the first in its low half.
// Without zeros, the zero point is the middle code.
#include "operators.h"

enum { IDS, CODES, SCALES, ZEROS };

typedef struct {
    const Call *call;
    float *y;
    int64_t tokens, width;
} Job;

static int number_at(const uint8_t *bytes, int64_t index, int bits) {
    return bits == 8 ? bytes[index] : bytes[index / 2] >> index % 2 * 4 & 15;
}

static void dequantize(const uint8_t *restrict codes, int bits, int zero, float step, float scale, float *restrict y) {
    uint8_t unpacked[BLOCK];
    if (bits == 8) {
        memcpy(unpacked, codes, BLOCK);
    } else {
        for (int i = 0; i < BLOCK / 2; i++) {
            unpacked[2 * i] = codes[i] & 15;
            unpacked[2 * i + 1] = codes[i] >> 4;
        }
    }
    for (int i = 0; i < BLOCK; i++) {
        y[i] = (unpacked[i] - zero) * step * scale;
    }
}

static void look_up_rows(void *data, size_t task) {
    const Job *job = data;
    const Tensor *in = job->call->inputs;
    const Attributes *a = &job->call->attributes;
    int64_t share = rows_per_task(job->tokens, job->width);
    for (int64_t token = task * share; token < min64((task + 1) * share, job->tokens); token++) {
        int64_t id = ((const int64_t *)in[IDS].data)[token];
        const uint8_t *codes = (const uint8_t *)in[CODES].data + id * width(in + CODES);
        const float *scales = (const float *)in[SCALES].data + id * width(in + SCALES);
        const uint8_t *zeros = present(in + ZEROS) ? (const uint8_t *)in[ZEROS].data + id * width(in + ZEROS) : NULL;
        for (int64_t block = 0; block < width(in + SCALES); block++) {
            int zero = zeros ? number_at(zeros, block, a->bits) : 1 << (a->bits - 1);
            dequantize(codes + block * BLOCK * a->bits / 8, a->bits, zero, scales[block], a->scale,
                       job->y + token * job->width + block * BLOCK);
        }
    }
}

static const char *run(Call *call) {
    const Tensor *in = call->inputs;
    const Attributes *a = &call->attributes;
    int64_t rows = height(in + CODES);
    int64_t blocks = width(in + SCALES);
    Job job = {.call = call, .tokens = height(in + IDS) * width(in + IDS), .width = blocks * BLOCK};
    REQUIRE(in[IDS].rank == 2 && (a->bits == 4 || a->bits == 8));
    REQUIRE(blocks > 0 && height(in + SCALES) == rows && width(in + CODES) == job.width * a->bits / 8);
    REQUIRE(!present(in + ZEROS) || (height(in + ZEROS) == rows && width(in + ZEROS) == ceil_div(blocks * a->bits, 8)));
    const int64_t *ids = in[IDS].data;
    for (int64_t token = 0; token < job.tokens; token++) {
        REQUIRE(ids[token] >= 0 && ids[token] < rows);
    }
    Tensor y = {.rank = 3, .shape = {in[IDS].shape[0], in[IDS].shape[1], job.width}};
    if (a->size) {
        REQUIRE(a->size > 0 && job.width % a->size == 0);
        y = (Tensor){.rank = 4, .shape = {y.shape[0], y.shape[1], job.width / a->size, a->size}};
    }
    REQUIRE(allocate_output(call, 0, &y));
    job.y = y.data;
    parallel_for(look_up_rows, ceil_div(job.tokens, rows_per_task(job.tokens, job.width)), &job);
    return NULL;
}

const Operator lookup = {"Lookup", "LBFB", "F", run};
