// Quantized matmuls. The file that includes this defines:
//   Register, LANES   an integer register, and its number of 32-bit lanes
//   FEW_ROWS          the most rows whose dot products for one tile fit the registers, up to 8
//   WIDE              how many tiles share each input that is loaded, when there are more rows
//   SIGNED            whether `add_products` takes 8-bit codes as int8, that is, code - 128
//   SHIFTS            whether `add_products` has room for 4-bit codes that are shifted to their common zero point
//   add_products      adds to each lane the products of its four codes with four inputs
//   finish            turns those sums into 32-bit integers
enum { PARTS = WIDE * TILE / LANES, GROUP = 4 }; // GROUP: rows at a time, when there are more than FEW_ROWS.
typedef VECTOR(float, LANES) Part;
typedef VECTOR(int32_t, LANES) IntPart;
typedef VECTOR(uint8_t, 4 * LANES) Codes;
typedef union {
    Floats tiles[WIDE];
    Part parts[PARTS];
} Outputs;

typedef struct {
    Register codes[BLOCK / 4][PARTS];
    Outputs scales, zeros;
} Unpacked;

INLINE int32_t reduce_max_ints(Ints v) {
    v = maximum_ints(v, SWAP(v, 8));
    v = maximum_ints(v, SWAP(v, 4));
    v = maximum_ints(v, SWAP(v, 2));
    return maximum_ints(v, SWAP(v, 1))[0];
}

INLINE Floats clamp(Floats x, const ClampRange *limits) {
    return limits ? minimum(maximum(x, splat(limits->low)), splat(limits->high)) : x;
}

// Each lane gets the sum over its half of a block. See BOUND for the halves.
INLINE Floats sum_by_halves(Floats v) {
    v += SWAP(v, 8);
    v += SWAP(v, 4);
    return v + SWAP(v, 1);
}

KERNEL void quantize_row(const float *x, float factor, const float *gain, const ClampRange *limits, int64_t size,
                         int bits, QuantizedBlock *inputs, int64_t stride) {
    for (int64_t at = 0; at < size; at += BLOCK, inputs += stride) {
        Floats v[2];
        Floats sum = {0};
        Ints top = {0}; // max(|v|), compared as integers so that a NaN wins and propagates to the scale.
        UNROLLED
        for (int i = 0; i < 2; i++) {
            int64_t start = min64(at + i * TILE, size);
            __builtin_prefetch((const void *)((uintptr_t)(x + start) + 8192)); // Many rows do not fit the caches.
            v[i] = load(x + start, size - start);
            if (gain) {
                v[i] = v[i] * factor * load(gain + start, size - start);
            }
            if (limits) {
                v[i] = blend(LANE_NUMBERS < (int32_t)(size - start), clamp(v[i], limits), splat(0));
            }
            top = maximum_ints(top, (Ints)magnitude(v[i]));
        }
        if (bits == 7) {
            Floats magnitudes = sum_by_halves(magnitude(v[0]) + magnitude(v[1]));
            top = maximum_ints(top, (Ints)((magnitudes + magnitude(sum_by_halves(v[0] + v[1]))) * BOUND));
        }
        float peak = ((Floats)(Ints){reduce_max_ints(top)})[0];
        float inverse = peak > MIN_PEAK ? 127 / peak : 0;
        UNROLLED
        for (int i = 0; i < 2; i++) {
            Floats shifted = v[i] * inverse + ROUNDER;
            VECTOR(uint8_t, TILE) codes = __builtin_convertvector((Bits)shifted, VECTOR(uint8_t, TILE));
            memcpy(inputs->codes + i * TILE, &codes, TILE);
            sum += shifted - ROUNDER;
        }
        inputs->scale = peak / 127;
        inputs->sum = reduce_sum(sum);
        inputs->offset = __builtin_isnan(inputs->sum) ? 0 : -common_zero(bits) * (int32_t)inputs->sum;
    }
}

INLINE Floats zero_points(const uint8_t *zeros, int bits) {
    VECTOR(uint64_t, 2) bytes;
    if (bits != 4) {
        memcpy(&bytes, zeros, TILE);
    } else {
        uint64_t both;
        memcpy(&both, zeros, sizeof both);
        bytes = (VECTOR(uint64_t, 2)){both, both >> 4} & 0x0f0f0f0f0f0f0f0f;
    }
    Ints whole = __builtin_convertvector((VECTOR(uint8_t, TILE))bytes, Ints);
    return __builtin_convertvector(whole - (bits == 8 && SIGNED ? 128 : 0), Floats);
}

// The hardware's own prefetcher stops at page boundaries. The address may lie past the matrix, which is harmless.
INLINE void prefetch(const uint8_t *block, int64_t ahead, int bits) {
    UNROLLED
    for (int at = 0; at < block_bytes(bits); at += 64) {
        __builtin_prefetch((const void *)((uintptr_t)block + ahead + at));
    }
}

INLINE void unpack(const uint8_t *block, int bits, int tile, Unpacked *to) {
    to->scales.tiles[tile] = from_half(block + code_bytes(bits));
    to->zeros.tiles[tile] = zero_points(block + code_bytes(bits) + sizeof(Halves), bits);
    UNROLLED
    for (int line = 0; line < stored_bits(bits); line++) {
        UNROLLED
        for (int i = 0; i < TILE / LANES; i++) {
            Codes packed;
            memcpy(&packed, block + 64 * line + i * sizeof packed, sizeof packed);
            int part = tile * TILE / LANES + i;
            if (bits != 4) {
                to->codes[line][part] = (Register)(bits == 8 && SIGNED ? packed ^ 128 : packed);
            } else {
                to->codes[2 * line][part] = (Register)(packed & 15);
                to->codes[2 * line + 1][part] = (Register)(packed >> 4);
            }
        }
    }
}

INLINE void shift_to_common_zero(Unpacked *w) {
    UNROLLED
    for (int p = 0; p < PARTS; p++) {
        IntPart shifts = (common_zero(4) - __builtin_convertvector(w->zeros.parts[p], IntPart)) * 0x01010101;
        UNROLLED
        for (int g = 0; g < BLOCK / 4; g++) {
            w->codes[g][p] = (Register)((Codes)w->codes[g][p] + (Codes)shifts);
        }
    }
}

// Adds one block to the sums of a few rows. Each lane is one output, so no horizontal sum is needed.
// `common` means that the codes have the common zero point.
INLINE void add_block(int rows, int bits, bool many, bool common, const Unpacked *w, const QuantizedBlock *inputs,
                      Outputs *sums) {
    int parts = many ? PARTS : TILE / LANES;
    bool offset = common && !(bits == 8 && SIGNED); // Signed codes are already centered.
    Register dots[FEW_ROWS > GROUP ? FEW_ROWS : GROUP][PARTS];
    UNROLLED
    for (int r = 0; r < rows; r++) {
        UNROLLED
        for (int p = 0; p < parts; p++) {
            dots[r][p] = SPLAT_INT(offset ? inputs[r].offset : 0);
        }
    }
    UNROLLED
    for (int g = 0; g < BLOCK / 4; g++) {
        Register codes[PARTS];
        UNROLLED
        for (int p = 0; p < parts; p++) {
            codes[p] = w->codes[g][p];
        }
        UNROLLED
        for (int r = 0; r < rows; r++) {
            int32_t four;
            memcpy(&four, inputs[r].codes + 4 * g, sizeof four);
            Register x = SPLAT_INT(four);
            UNROLLED
            for (int p = 0; p < parts; p++) {
                dots[r][p] = add_products(dots[r][p], codes[p], x, bits, rows);
            }
        }
    }
    UNROLLED
    for (int r = 0; r < rows; r++) {
        UNROLLED
        for (int p = 0; p < parts; p++) {
            Part dot = __builtin_convertvector((IntPart)finish(dots[r][p], bits), Part);
            if (!common) {
                dot -= w->zeros.parts[p] * inputs[r].sum; // Integers below 2 ** 24, so it is exact.
            }
            sums[r].parts[p] += dot * (w->scales.parts[p] * inputs[r].scale);
        }
    }
}

// With few rows the matmul is memory-bound, so it reads one tile sequentially. Weights and sums stay in registers.
INLINE void accumulate_few(const Matmul *p, const uint8_t *tile, int bits, int rows, Outputs *sums) {
    for (int64_t b = 0, blocks = p->blocks; b < blocks; b++) {
        Unpacked w;
        prefetch(tile + tile_bytes(bits, b), 6144, bits);
        unpack(tile + tile_bytes(bits, b), bits, 0, &w);
        add_block(rows, bits, false, false, &w, p->inputs + b * rows, sums);
    }
}

INLINE void accumulate_many(const Matmul *p, const uint8_t **tiles, int bits, bool common, int64_t rows,
                            Outputs *sums) {
    const QuantizedBlock *inputs = p->inputs;
    for (int64_t b = 0, blocks = p->blocks; b < blocks; b++, inputs += rows) {
        Unpacked w;
        // Prefetch 8 blocks ahead. Near a tile's end, that is in the tile WIDE further on, which is read next.
        int64_t ahead = 8 * block_bytes(bits) + (b + 8 >= blocks) * (WIDE - 1) * tile_bytes(bits, blocks);
        UNROLLED
        for (int t = 0; t < WIDE; t++) {
            prefetch(tiles[t] + tile_bytes(bits, b), ahead, bits);
            unpack(tiles[t] + tile_bytes(bits, b), bits, t, &w);
        }
        if (common && bits == 4) {
            shift_to_common_zero(&w);
        }
        int64_t r = 0;
        for (; r + GROUP <= rows; r += GROUP) {
            if (LANES < TILE) {
                __asm__("" ::"r"(&w) : "memory"); // Keeps the compiler from trying to hold all of w in registers.
            }
            add_block(GROUP, bits, true, common, &w, inputs + r, sums + r);
        }
        if (rows % 4 == 3) {
            add_block(3, bits, true, common, &w, inputs + r, sums + r);
        } else if (rows % 4 == 2) {
            add_block(2, bits, true, common, &w, inputs + r, sums + r);
        } else if (rows % 4 == 1) {
            add_block(1, bits, true, common, &w, inputs + r, sums + r);
        }
    }
}

// A loop for each, so that the processor works on several rows at once.
INLINE void activate(Floats *x, int64_t count, Activation activation, float cap) {
    if (activation == GELU) { // The tanh form.
        for (int64_t i = 0; i < count; i++) {
            x[i] /= 1.f + exponential(x[i] * (x[i] * x[i] * -0.0713548163f - 1.59576912f));
        }
    } else if (activation == SILU) {
        for (int64_t i = 0; i < count; i++) {
            x[i] /= 1.f + exponential(-x[i]);
        }
    } else if (activation == SOFTCAP) {
        for (int64_t i = 0; i < count; i++) {
            x[i] = cap * hyperbolic_tangent(x[i] * (1 / cap));
        }
    }
}

INLINE void matmul_rows(const Matmul *p, int bits, int64_t rows, bool few, bool common) {
    int wide = few ? 1 : WIDE;
    for (int64_t start = 0; start < p->width; start += wide * TILE) {
        const uint8_t *tiles[WIDE]; // Clamped to the last tile.
        for (int t = 0; t < wide; t++) {
            tiles[t] = p->tiles + min64(start / TILE + t, (p->width - 1) / TILE) * tile_bytes(bits, p->blocks);
        }
        Outputs sums[ROWS];
        for (int64_t r = 0; r < rows; r++) {
            sums[r] = (Outputs){0};
            // The output's rows are too far apart for the hardware prefetcher.
            for (int64_t t = 0, at = r * p->stride + start; !few && t < WIDE; t++, at += TILE) {
                __builtin_prefetch(p->y + at, 0, 2);
                if (p->multiplier) {
                    __builtin_prefetch(p->multiplier + at, 0, 2);
                }
                if (p->residual) {
                    __builtin_prefetch(p->residual + at, 0, 2);
                }
            }
        }
        if (few) {
            accumulate_few(p, tiles[0], bits, rows, sums);
        } else {
            accumulate_many(p, tiles, bits, common, rows, sums);
        }
        for (int64_t t = 0, at = start; t < wide && p->width - at > 0; t++, at += TILE) {
            int64_t left = p->width - at;
            Floats factors = load((const float *)tiles[t], TILE);
            Floats bias = p->bias ? load(p->bias + at, left) : splat(0);
            Floats results[ROWS];
            for (int64_t r = 0; r < rows; r++) {
                results[r] = clamp(sums[r].tiles[t] * factors + bias, p->limits);
            }
            activate(results, rows, p->activation, p->cap);
            for (int64_t r = 0; r < rows; r++) {
                Floats y = results[r];
                if (p->multiplier) {
                    y *= load(p->multiplier + r * p->stride + at, left);
                }
                if (p->residual) {
                    y += load(p->residual + r * p->stride + at, left);
                }
                store(p->y + r * p->stride + at, y, left);
            }
        }
    }
}

// Compiles a separate loop for each row count up to FEW_ROWS.
#define EXACTLY(count)                                                                                                 \
    if (count <= FEW_ROWS && p->rows == count) {                                                                       \
        matmul_rows(p, bits, count, true, false);                                                                      \
        return;                                                                                                        \
    }
INLINE void matmul_bits(const Matmul *p, int bits) {
    EXACTLY(1);
    EXACTLY(2);
    EXACTLY(3);
    EXACTLY(4);
    EXACTLY(5);
    EXACTLY(6);
    EXACTLY(7);
    EXACTLY(8);
    if (bits == 4 ? SHIFTS : p->symmetric) {
        matmul_rows(p, bits, p->rows, false, true);
    } else {
        matmul_rows(p, bits, p->rows, false, false);
    }
}

KERNEL void matmul(const Matmul *given) {
    const Matmul copy = *given; // No store can change a copy, so its fields stay in registers.
    const Matmul *p = &copy;
    if (p->bits == 7) {
        matmul_rows(p, 7, p->rows, false, false); // Only encoders use 7 bits, and they have many rows.
    } else if (p->bits == 4) {
        matmul_bits(p, 4);
    } else {
        matmul_bits(p, 8);
    }
}
