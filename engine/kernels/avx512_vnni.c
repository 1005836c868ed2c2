#ifdef __x86_64__
#ifndef EMULATED
#define FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
#include <immintrin.h>
#endif
#include "vectors.h"

typedef __m512i Register;
enum { LANES = 16, FEW_ROWS = 8, WIDE = 2, SIGNED = 0, SHIFTS = 1, ACCUMULATOR_ROWS = 12 };

#define add_products(sums, codes, inputs, bits, rows) _mm512_dpbusd_epi32(sums, codes, inputs)
#define finish(sums, bits) (sums)
// No sum saturates. LLVM would split the plain form into two instructions, which is slower.
#define add_pair_products _mm512_dpwssds_epi32

#include "vector_attention.h"
#include "vector_encoder_attention.h"
#include "vector_linear.h"
#include "vector_rows.h"

const Variant avx512_vnni = {"avx512-vnni", quantize_row, matmul, to_half, attend, attend_rounded, &row_kernels};
#endif
