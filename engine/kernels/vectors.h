// Arithmetic on TILE floats, which the compiler maps onto one, two or four registers. It vectorizes no loop by itself.
// The file that includes this may define FEATURES, the instruction sets to compile for.
#include "kernels.h"

#ifdef FEATURES
#define KERNEL static __attribute__((target(FEATURES)))
#else
#define KERNEL static
#endif
#define INLINE KERNEL inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define VECTOR(type, count) __typeof__(type __attribute__((vector_size((count) * sizeof(type)))))

typedef VECTOR(float, TILE) Floats;
typedef VECTOR(uint32_t, TILE) Bits;
typedef VECTOR(int32_t, TILE) Ints;
typedef VECTOR(_Float16, TILE) Halves;

#define LANE_NUMBERS ((Ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})

INLINE Floats splat(float x) { return x - (Floats){0}; }

// The first `count` numbers, and then zeros.
INLINE Floats load(const float *x, int64_t count) {
    Floats whole, part = {0};
    if (count >= TILE) return memcpy(&whole, x, sizeof whole), whole;
    if (count > 0) memcpy(&part, x, count * sizeof(float));
    return part;
}

INLINE void store(float *y, Floats x, int64_t count) {
    if (count >= TILE) memcpy(y, &x, sizeof x);
    else
        for (int64_t i = 0; i < count; i++) y[i] = x[i];
}

INLINE Floats widen(const void *x) {
    Halves halves;
    memcpy(&halves, x, sizeof halves);
    return __builtin_convertvector(halves, Floats);
}

INLINE Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }
// Both give `a` if it is NaN.
INLINE Floats larger(Floats a, Floats b) { return choose(b > a, b, a); }
INLINE Floats smaller(Floats a, Floats b) { return choose(b < a, b, a); }
INLINE Floats plus(Floats a, Floats b) { return a + b; }

// Combines all lanes of the variable v, in one fixed order.
#define SWAP(v, n) __builtin_shufflevector(v, v, FOUR(0, n), FOUR(4, n), FOUR(8, n), FOUR(12, n))
#define FOUR(at, n) (at) ^ n, (at + 1) ^ n, (at + 2) ^ n, (at + 3) ^ n
#define FOLD(f, v) (v = f(v, SWAP(v, 8)), v = f(v, SWAP(v, 4)), v = f(v, SWAP(v, 2)), f(v, SWAP(v, 1))[0])

// Within 2e-7, exactly 1 at 0, and exactly 0 from -88 down.
INLINE Floats exponential(Floats x) {
    x = smaller(larger(x, splat(-88.f)), splat(88.f));
    Floats shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
    Floats r = n * -0.693359375f + x;
    r = n * 2.12194440e-4f + r; // ln 2 in two parts, the first of which multiplies exactly.
    Floats p = r * (1.f / 720) + 1.f / 120;
    p = (((p * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r + 1.f;
    return (p * r + 1.f) * (Floats)(((Bits)shifted + 127) << 23);
}
