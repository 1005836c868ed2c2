// The layouts that the kernels read, and what each instruction set implements. docs/kernels.md has the reasons.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum {
    TILE = 16,  // Outputs that are computed side by side.
    BLOCK = 32, // Inputs that share a scale.
    ROWS = 32,  // The most rows that pass over a tile's weights at a time.
    WIDEST = 2, // The most tiles that any variant takes at a time.
};

typedef uint16_t Half;

// A packed matrix is a row of tiles. A tile is TILE float32 factors, and then for each block of inputs:
//   codes   lines of 64 bytes, 4 for each output. At 8 bits, line g holds inputs 4g to 4g + 3. At 4 bits, its low
//           nibbles hold inputs 8g to 8g + 3, and its high nibbles the next four.
//   scales  TILE float16
//   zeros   TILE bytes, or at 4 bits outputs 0 to 7 in the low nibbles and 8 to 15 in the high ones
// A weight is (code - zero) * scale * factor. 7 bits are stored as 8.
static inline int stored(int bits) { return bits == 4 ? 4 : 8; }
static inline int64_t code_bytes(int bits) { return TILE * BLOCK * stored(bits) / 8; }
static inline int64_t block_bytes(int bits) { return code_bytes(bits) + TILE * 2 + TILE * stored(bits) / 8; }
static inline int64_t tile_bytes(int bits, int64_t blocks) { return TILE * 4 + blocks * block_bytes(bits); }

// One block of one row, rounded to -127..127.
typedef struct {
    int8_t codes[BLOCK];
    float scale, sum; // `sum` is that of the codes: times a zero point, it corrects the block's dot product.
} Inputs;

// For 7-bit weights a block is `bounded`: rounded more coarsely if need be, so that any sum of its products within one
// half fits 16 bits. A half is inputs 4g and 4g + 1, or the other 16. Its positive codes, and its negative ones, must
// add up to at most 32767 / 127 = 258, of which rounding may add 8. The larger of those two sums is half of
// sum(|x|) + |sum(x)|, and that times this is the least that the block's peak may be taken to be.
#define BOUND (127.f / 2 / 249)

typedef struct {
    float low, high;
} Limits;

typedef enum { IDENTITY, GELU, SILU, SOFTCAP } Activation;

// y = activation(clamp(inputs * tiles + bias)) * multiplier + residual, for neighboring tiles and some rows.
typedef struct {
    const uint8_t *tiles;
    const Inputs *inputs; // [blocks, rows]
    int64_t blocks, rows;
    int bits;
    Activation activation;
    float cap;
    const Limits *limits;                      // May be null.
    const float *bias, *multiplier, *residual; // Each may be null. The last two are laid out as y, and may be y.
    float *y;
    int64_t width, stride; // The outputs that are real, and the distance between y's rows.
} Product;

enum {
    PAGE = 16,     // Positions in a block of the KV cache.
    SEGMENT = 256, // Attention is summed in segments that start at multiples of this position.
    QUERIES = 48,  // The most query heads that pass over a segment at a time.
    LARGEST_HEAD = 512,
    QUERY_STRIDE = LARGEST_HEAD + TILE, // Not a power of two, so that rows fall into different cache sets.
};

// One KV head's share of a cache block. With the head's size padded to a multiple of TILE, keys are [size, PAGE] and
// values [size / TILE, PAGE, TILE]: in both, what one step of the sum reads lies side by side.
typedef struct {
    const Half *keys, *values;
} Page;
static inline int64_t key_at(int64_t position, int64_t d) { return d * PAGE + position % PAGE; }
static inline int64_t value_at(int64_t position, int64_t d) {
    return (d / TILE * PAGE + position % PAGE) * TILE + d % TILE;
}

// Softmax's parts over some keys: the largest score, and the sum of exp(score - peak).
typedef struct {
    float peak, total;
} Softmax;

// Some queries over one segment. Positions count from the segment's start.
typedef struct {
    const float *queries; // [rows, QUERY_STRIDE], already scaled
    int64_t rows, size;
    int32_t first[QUERIES], end[QUERIES]; // The keys that each row sees. A row that sees none gets a total of 0.
    int32_t low, high;                    // The keys that any row sees. Nothing else need have been written.
    Page pages[SEGMENT / PAGE];
    Softmax *softmax; // [rows]
    float *sums;      // [rows, padded size]: the values, weighted by exp(score - peak)
} Segment;

// No function's result for a row depends on the other rows, which is what makes a reply the same in any batch.
typedef struct {
    const char *name;
    // Rounds clamp(x * factor * gain). `gain` and `limits` may be null. Block b goes to inputs[b * stride].
    void (*round)(const float *x, float factor, const float *gain, const Limits *limits, int64_t size, bool bounded,
                  Inputs *inputs, int64_t stride);
    void (*multiply)(const Product *);
    // To a padded size. Values past float16's range become its largest.
    void (*narrow)(const float *x, int64_t size, Half *halves);
    void (*attend)(const Segment *);
} Variant;

extern const Variant portable, avx2, avx_vnni, avx512_vnni, neon_dotprod;

// Those that this CPU can run, best first, and then null.
const Variant *usable_variant(size_t index);

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t pieces(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }
static inline int64_t padded(int64_t size) { return pieces(size, TILE) * TILE; }

// Adding it to a small float leaves the nearest integer in the low bits.
#define ROUNDER 12582912.f
// 127 over anything smaller might overflow. Such a block counts as zeros.
#define LEAST_PEAK 1e-36f
#define LARGEST_HALF 65504.f
