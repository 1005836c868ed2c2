#ifdef __x86_64__
#define FEATURES "avx2,fma,f16c"
#include "vectors.h"
#include <immintrin.h>

typedef __m256i Register;
enum { LANES = 8, FEW = 3, WIDE = 1, SIGNED = 1, HELD = 6 };

INLINE Register finish(Register sums, int bits) {
    return bits == 8 ? sums : _mm256_madd_epi16(sums, _mm256_set1_epi16(1));
}

INLINE Register add_products(Register sums, Register codes, Register inputs, int bits, int rows) {
    if (bits != 8) {
        // 16 products of a 4-bit code and an input fit 16 bits, as do those of a 7-bit code and a bounded input. So a
        // block is widened only when it is finished.
        sums = _mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, inputs));
    } else {
        // Two products of an unsigned 8-bit code would not, so it is centered and its sign moves to the input.
        Register pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(inputs, codes));
        sums = _mm256_add_epi32(sums, finish(pairs, 4));
    }
    // Or the compiler regroups the additions, and runs out of registers.
    if (rows > 1) __asm__ volatile("" : "+x"(sums));
    return sums;
}

#include "vector_attention.h"
#include "vector_linear.h"

const Variant avx2 = {"avx2", round_row, multiply, narrow, attend};
#endif
