// The layouts that the kernels read, and what each instruction set implements.
// docs/development/kernels.md has the reasons.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum {
    TILE = 16,    // Outputs that are computed together, one to a lane.
    BLOCK = 32,   // Inputs that share a quantization scale.
    ROWS = 64,    // The most rows that one matmul call takes.
    MAX_WIDE = 2, // The most tiles that any variant computes together.
};

typedef uint16_t Half;

// A packed matrix is a row of tiles. A tile is TILE float32 factors, and then for each block of inputs:
//   codes   lines of 64 bytes, 4 for each output. At 8 bits, line g holds inputs 4g to 4g + 3. At 4 bits, its low
//           nibbles hold inputs 8g to 8g + 3, and its high nibbles the next four.
//   scales  TILE float16
//   zeros   TILE bytes, or at 4 bits outputs 0 to 7 in the low nibbles and 8 to 15 in the high ones
// A weight is (code - zero) * scale * factor. 7 bits are stored as 8.
static inline int stored_bits(int bits) { return bits == 4 ? 4 : 8; }
static inline int64_t code_bytes(int bits) { return TILE * BLOCK * stored_bits(bits) / 8; }
static inline int64_t block_bytes(int bits) { return code_bytes(bits) + TILE * 2 + TILE * stored_bits(bits) / 8; }
static inline int64_t tile_bytes(int bits, int64_t blocks) { return TILE * 4 + blocks * block_bytes(bits); }

// One block of one input row, quantized to -127..127.
typedef struct {
    int8_t codes[BLOCK];
    float scale;
    float sum;      // sum(codes). A matmul subtracts zero_point * sum from the block's dot product.
    int32_t offset; // -common_zero(bits) * sum
} QuantizedBlock;

// If every output has the same zero point, a dot product can start from the block's `offset`, which spares each row the
// subtraction. The result has the same bits. Symmetric 8-bit weights all have this zero point, and for many rows, 4-bit
// codes are shifted to it as they are unpacked.
static inline int common_zero(int bits) { return bits == 4 ? 15 : 128; }

// With 7-bit weights, AVX2 accumulates each half of a block in int16. One half is inputs 4g and 4g + 1, and the other
// is the remaining 16. To rule out overflow the inputs are `bounded`: a half's positive codes, and its negative ones,
// may add up to at most 32767 / 127 = 258, or 249 with a margin for rounding. The larger of those two sums is
// (sum(|x|) + |sum(x)|) / 2, so the block is quantized with peak = max(max(|x|), (sum(|x|) + |sum(x)|) * BOUND).
#define BOUND (127.f / 2 / 249)

typedef struct {
    float low, high;
} ClampRange;

typedef enum { IDENTITY, GELU, SILU, SOFTCAP } Activation;

// y = activation(clamp(inputs * tiles + bias)) * multiplier + residual, for neighboring tiles and some rows.
typedef struct {
    const uint8_t *tiles;
    QuantizedBlock *inputs; // [blocks, rows]
    int64_t blocks, rows;
    int bits;
    bool symmetric;
    Activation activation;
    float cap;
    const ClampRange *limits;                  // May be null.
    const float *bias, *multiplier, *residual; // Each may be null. The last two are laid out as y, and may be y.
    float *y;
    int64_t width;  // The number of outputs, without padding.
    int64_t stride; // Floats from one row of y to the next.
} Matmul;

enum {
    PAGE = 16,     // Positions in a block of the KV cache.
    SEGMENT = 256, // Attention is summed in segments that start at multiples of this position.
    QUERIES = 48,  // The most query rows that one attention call takes.
    MAX_HEAD_SIZE = 512,
    QUERY_STRIDE = MAX_HEAD_SIZE + TILE, // Not a power of two, so that rows fall into different cache sets.
};

// One KV head's share of a cache block. With the head's size padded to a multiple of TILE, keys are [size, PAGE] and
// values [size / TILE, PAGE, TILE]: in both, each iteration of the inner loop reads one contiguous vector.
typedef struct {
    const Half *keys, *values;
} Page;
static inline int64_t key_at(int64_t position, int64_t d) { return d * PAGE + position % PAGE; }
static inline int64_t value_at(int64_t position, int64_t d) {
    return (d / TILE * PAGE + position % PAGE) * TILE + d % TILE;
}

// The state of an online softmax: peak = max(score), total = sum(exp(score - peak)).
typedef struct {
    float peak, total;
} Softmax;

// Some queries over one segment. Positions count from the segment's start.
typedef struct {
    const float *queries; // [rows, QUERY_STRIDE], already scaled
    int64_t rows, size;
    int32_t first[QUERIES], end[QUERIES]; // The keys that each row sees. A row that sees none gets a total of 0.
    int32_t low, high;                    // The keys that any row sees. The rest may be uninitialized.
    Page pages[SEGMENT / PAGE];
    Softmax *softmax; // [rows]
    float *sums;      // [rows, padded size]: the values, weighted by exp(score - peak)
} Segment;

// Threads have 512 kB of stack on macOS. An operator's arrays, and those of the kernel that it calls, take about half.
enum { OPERATOR_STACK = 200 * 1024, KERNEL_STACK = 56 * 1024 };

// An encoder's attention rounds its operands to int16, within bounds that keep every sum within int32.
enum {
    HEAD_LENGTH = 32000, // Each query and key is scaled to this Euclidean length, so its square bounds their product.
    WEIGHT_PEAK = 8191,  // Each query's largest weight in a segment.
    VALUE_PEAK = 1023,   // Each channel's largest value in a segment.
};
_Static_assert(1LL * SEGMENT * WEIGHT_PEAK * VALUE_PEAK <= INT32_MAX, "a segment's sum may overflow");

// A matrix of `depth` rows lies as [columns / TILE, depth / 2, TILE, 2]: a 32-bit lane holds two rows of one column.
static inline int64_t pair_at(int64_t depth, int64_t row, int64_t column) {
    return (column / TILE * depth + row / 2 * 2) * TILE + column % TILE * 2 + row % 2;
}

// One head of `count` tokens. All arrays are padded with zeros, to SEGMENT tokens and wide_padded(size) channels.
typedef struct {
    int64_t size, count;
    int16_t *keys;       // A column for each token.
    int16_t *values;     // A column for each channel.
    float *key_scales;   // One for each token.
    float *value_scales; // One for each channel.
} RoundedSegment;

// Some queries, and their results over the segments so far. Rows past `rows` hold zeros.
typedef struct {
    int64_t rows;
    const int16_t *codes; // [QUERIES, wide_padded(size)]
    float scales[QUERIES];
    float peaks[QUERIES], totals[QUERIES]; // As in Softmax.
    float *sums;                           // [QUERIES, wide_padded(size)]
} RoundedQueries;

typedef struct {
    // 1 / sqrt(mean(x * x) + epsilon)
    float (*inverse_rms)(const float *x, int64_t size, float epsilon);
    // y = (x * factor * gain + residual) * scale. `gain` and `residual` may be null, and y may be x.
    void (*scale)(const float *x, float factor, const float *gain, const float *residual, float scale, int64_t size,
                  float *y);
    // RoPE, in place.
    void (*rotate)(float *y, const float *cosines, const float *sines, int64_t half);
    // Adds one segment's sums to those of the segments before it, in y. After the last, it divides by the total.
    void (*merge_segment)(float *y, int64_t size, Softmax *running, Softmax new, const float *sums, bool last);
    // max(x), in which a NaN counts as infinity.
    float (*peak)(const float *x, int64_t size);
} RowKernels;

// No function's result for a row depends on the other rows, which is what makes a reply the same in any batch.
typedef struct {
    const char *name;
    // Quantizes clamp(x * factor * gain), for weights of `bits`. `gain` and `limits` may be null.
    // Block b goes to inputs[b * stride].
    void (*quantize)(const float *x, float factor, const float *gain, const ClampRange *limits, int64_t size, int bits,
                     QuantizedBlock *inputs, int64_t stride);
    void (*matmul)(const Matmul *);
    // Converts to float16, saturating, and pads with zeros to a multiple of TILE.
    void (*to_half)(const float *x, int64_t size, Half *halves);
    void (*attend)(const Segment *);
    void (*attend_rounded)(const RoundedSegment *, RoundedQueries *);
    const RowKernels *rows;
} Variant;

extern const Variant portable, avx2, avx_vnni, avx512_vnni, neon_dotprod;

// The variants that this CPU can run, best first. Null past the last.
const Variant *usable_variant(size_t index);

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }
static inline int64_t padded(int64_t size) { return ceil_div(size, TILE) * TILE; }
static inline int64_t wide_padded(int64_t size) { return ceil_div(size, MAX_WIDE * TILE) * MAX_WIDE * TILE; }

// 1.5 * 2^23. Adding it to a small float leaves the nearest integer in the low bits.
#define ROUNDER 12582912.f
// Below this, 127 / peak might overflow, so the block is quantized to zeros.
#define MIN_PEAK 1e-36f
#define MAX_HALF 65504.f
