#ifdef __x86_64__
#define FEATURES "avx2,fma,f16c"
#include "vectors.h"
#include <immintrin.h>

typedef __m256i Register;
enum { LANES = 8, FEW_ROWS = 3, WIDE = 1, SIGNED = 1, SHIFTS = 0, ACCUMULATOR_ROWS = 6 };

INLINE Register finish(Register sums, int bits) {
    return bits == 8 ? sums : _mm256_madd_epi16(sums, _mm256_set1_epi16(1));
}

INLINE Register add_products(Register sums, Register codes, Register inputs, int bits, int rows) {
    if (bits != 8) {
        // The sum of 16 products fits int16, for 4-bit codes and for 7-bit codes with bounded inputs. So the sums
        // are widened to int32 only at the end of a block.
        sums = _mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, inputs));
    } else {
        // With unsigned 8-bit codes, even two products overflow int16. So the codes are signed, and since maddubs
        // needs one unsigned operand, their signs move to the inputs.
        Register pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(inputs, codes));
        sums = _mm256_add_epi32(sums, finish(pairs, 4));
    }
    // This barrier keeps the compiler from reassociating the additions, which would spill registers.
    if (rows > 1) {
        __asm__ volatile("" : "+x"(sums));
    }
    return sums;
}

#define add_pair_products(sums, pairs, inputs) _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, inputs))

#include "vector_attention.h"
#include "vector_encoder_attention.h"
#include "vector_linear.h"
#include "vector_rows.h"

const Variant avx2 = {"avx2", quantize_row, matmul, to_half, attend, attend_rounded, &row_kernels};
#endif
