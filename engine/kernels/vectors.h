// Arithmetic on TILE floats, which the compiler maps onto one, two or four registers. No loop relies on
// auto-vectorization. The file that includes this may define FEATURES, the instruction sets to compile for.
#include "kernels.h"

#ifdef FEATURES
#define KERNEL static __attribute__((target(FEATURES)))
#else
#define KERNEL static
#endif
#define INLINE KERNEL inline __attribute__((always_inline))
#ifndef UNROLLED
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define NOT_UNROLLED _Pragma("GCC unroll 1")
#define VECTOR(type, count) __typeof__(type __attribute__((vector_size((count) * sizeof(type)))))

typedef VECTOR(float, TILE) Floats;
typedef VECTOR(uint32_t, TILE) Bits;
typedef VECTOR(int32_t, TILE) Ints;
typedef VECTOR(uint16_t, TILE) Shorts;
typedef VECTOR(_Float16, TILE) Halves;

#define LOG2_E 1.44269504f
#define LANE_NUMBERS ((Ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})

INLINE Floats splat(float x) { return x - (Floats){0}; }
// A macro, because each instruction set defines its Register and LANES after it includes this file.
#define SPLAT_INT(x) ((Register)((VECTOR(int32_t, LANES)){0} + (x)))

// Loads up to `count` floats, and fills the other lanes with zeros.
// Some callers loop while `size - at > 0`, because `at < size` compiles to longer code there.
INLINE Floats load(const float *x, int64_t count) {
    Floats whole;
    if (__builtin_expect(count >= TILE, true)) {
        memcpy(&whole, x, sizeof whole);
        return whole;
    }
    float part[TILE]; // This becomes a masked load. A call of memcpy would make the caller spill its registers.
    for (int32_t i = 0; i < TILE; i++) {
        part[i] = i < (int32_t)count ? x[i] : 0;
    }
    memcpy(&whole, part, sizeof whole);
    return whole;
}

INLINE void store(float *y, Floats x, int64_t count) {
    if (__builtin_expect(count >= TILE, true)) {
        memcpy(y, &x, sizeof x);
    } else {
        for (int64_t i = 0; i < count; i++) {
            y[i] = x[i];
        }
    }
}

INLINE Floats from_half(const void *x) {
    Halves halves;
    memcpy(&halves, x, sizeof halves);
    return __builtin_convertvector(halves, Floats);
}

INLINE Floats blend(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }
// Both give `a` if it is NaN.
INLINE Floats maximum(Floats a, Floats b) { return blend(b > a, b, a); }
INLINE Floats minimum(Floats a, Floats b) { return blend(b < a, b, a); }
INLINE Ints maximum_ints(Ints a, Ints b) { return (Ints)blend(b > a, (Floats)b, (Floats)a); }
INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & INT32_MAX); }

// Lane i gets lane i ^ n.
#define SWAP(v, n) __builtin_shufflevector(v, v, FOUR(0, n), FOUR(4, n), FOUR(8, n), FOUR(12, n))
#define FOUR(at, n) (at) ^ n, (at + 1) ^ n, (at + 2) ^ n, (at + 3) ^ n

// The order of the additions is fixed, so the bits are the same for any register width.
INLINE float reduce_sum(Floats v) {
    v += SWAP(v, 8);
    v += SWAP(v, 4);
    v += SWAP(v, 2);
    return (v + SWAP(v, 1))[0];
}

INLINE float reduce_max(Floats v) {
    v = maximum(v, SWAP(v, 8));
    v = maximum(v, SWAP(v, 4));
    v = maximum(v, SWAP(v, 2));
    return maximum(v, SWAP(v, 1))[0];
}

// exp(x), with a relative error within 2e-7. It is exactly 1 at 0, and exactly 0 from -88 down.
INLINE Floats exponential(Floats x) {
    x = minimum(maximum(x, splat(-88.f)), splat(88.f));
    Floats shifted = x * LOG2_E + ROUNDER;
    Floats n = shifted - ROUNDER;
    Floats r = n * -0.693359375f + x;
    r = n * 2.12194440e-4f + r; // ln 2 in two parts, the first of which multiplies exactly.
    Floats p = r * (1.f / 720) + 1.f / 120;
    p = (((p * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r + 1.f;
    return (p * r + 1.f) * (Floats)(((Bits)shifted + 127) << 23);
}

// tanh(x), with a relative error within 4e-7: a minimax fit up to 9, from where float32 rounds it to 1.
INLINE Floats hyperbolic_tangent(Floats x) {
    x = minimum(maximum(x, splat(-9)), splat(9));
    Floats s = x * x;
    Floats p = (((s * 1.34198315e-8f + 2.06612694e-5f) * s + 3.49899638e-3f) * s + 0.133839801f) * s + 1.f;
    Floats q = (((s * 7.80473329e-7f + 3.29103903e-4f) * s + 2.58902088e-2f) * s + 0.467173010f) * s + 1.f;
    return x * p / q;
}
