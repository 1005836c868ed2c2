// With this, SIMDe stands in for the VNNI instructions, and those variants run on any CPU that has AVX2.
#define EMULATED
#define FEATURES "avx2,fma,f16c"
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssds.h>

#define __m256i simde__m256i
#define __m512i simde__m512i
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm256_dpwssds_avx_epi32 simde_mm256_dpwssds_epi32
#define _mm512_dpwssds_epi32 simde_mm512_dpwssds_epi32
