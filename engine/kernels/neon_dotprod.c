#ifdef __aarch64__
#define FEATURES "dotprod"
#include "vectors.h"
#include <arm_neon.h>

typedef int32x4_t Register;
enum { LANES = 4, FEW_ROWS = 3, WIDE = 1, SIGNED = 1, SHIFTS = 1, ACCUMULATOR_ROWS = 6 };

#define add_products(sums, codes, inputs, bits, rows) vdotq_s32(sums, (int8x16_t)(codes), (int8x16_t)(inputs))
#define finish(sums, bits) (sums)

INLINE Register add_pair_products(Register sums, Register pairs, Register inputs) {
    int16x4_t x = vget_low_s16((int16x8_t)inputs);
    sums = vmlal_lane_s16(sums, vmovn_s32(pairs), x, 0);
    return vmlal_lane_s16(sums, vshrn_n_s32(pairs, 16), x, 1);
}

#include "vector_attention.h"
#include "vector_encoder_attention.h"
#include "vector_linear.h"
#include "vector_rows.h"

const Variant neon_dotprod = {"neon-dotprod", quantize_row, matmul, to_half, attend, attend_rounded, &row_kernels};
#endif
