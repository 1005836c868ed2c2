#ifdef __x86_64__
#ifndef EMULATED
#define FEATURES "avx2,fma,f16c,avxvnni"
#include <immintrin.h>
#endif
#include "vectors.h"

typedef __m256i Register;
enum { LANES = 8, FEW_ROWS = 6, WIDE = 1, SIGNED = 0, SHIFTS = 1, ACCUMULATOR_ROWS = 6 };

#define add_products(sums, codes, inputs, bits, rows) _mm256_dpbusd_avx_epi32(sums, codes, inputs)
#define finish(sums, bits) (sums)
#define add_pair_products _mm256_dpwssds_avx_epi32 // As in avx512_vnni.c.

#include "vector_attention.h"
#include "vector_encoder_attention.h"
#include "vector_linear.h"
#include "vector_rows.h"

const Variant avx_vnni = {"avx-vnni", quantize_row, matmul, to_half, attend, attend_rounded, &row_kernels};
#endif
