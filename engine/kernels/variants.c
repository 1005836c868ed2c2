// Finds the operators, and the variants that this CPU and its operating system can run.
#include "operators.h"

#if defined(__x86_64__)
#include <cpuid.h>

static bool has(unsigned word, unsigned bits) { return (word & bits) == bits; }

static const Variant **add_usable(const Variant **list) {
    unsigned a, b, c, d, saved, subleaves;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) {
        return list;
    }
    // XCR0 says which registers the operating system saves: 0x06 is XMM and YMM, and 0xe0 is AVX-512's.
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!has(saved, 0x06) || !__get_cpuid_count(7, 0, &subleaves, &b, &c, &d) || !has(b, bit_AVX2)) {
        return list;
    }
    if (has(saved, 0xe0) && has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) &&
        has(c, bit_AVX512VNNI)) {
        *list++ = &avx512_vnni;
    }
    if (subleaves && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has(a, bit_AVXVNNI)) {
        *list++ = &avx_vnni;
    }
    *list++ = &avx2;
    return list;
}
#elif defined(__aarch64__)
#if defined(__linux__)
#include <sys/auxv.h>
#define HAS_DOTPROD (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
#elif defined(_WIN32)
#include <windows.h>
#define HAS_DOTPROD IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE)
#elif defined(__APPLE__)
#define HAS_DOTPROD true // Every Mac with an Arm processor has it.
#else
#define HAS_DOTPROD false
#endif

static const Variant **add_usable(const Variant **list) {
    if (HAS_DOTPROD) {
        *list++ = &neon_dotprod;
    }
    return list;
}
#else
static const Variant **add_usable(const Variant **list) { return list; }
#endif

const Variant *usable_variant(size_t index) {
    const Variant *list[4];
    const Variant **end = add_usable(list);
    *end++ = &portable;
    return index < (size_t)(end - list) ? list[index] : NULL;
}

const Variant *find_variant(const char *name) {
    for (size_t i = 0; usable_variant(i); i++) {
        if (strcmp(usable_variant(i)->name, name) == 0) {
            return usable_variant(i);
        }
    }
    return NULL;
}

const Operator *find_operator(const char *name) {
    static const Operator *const operators[] = {
        &lookup, &linear, &mlp, &norm, &selection, &attention, &encoder_attention, &shortlist};
    for (size_t i = 0; i < sizeof operators / sizeof *operators; i++) {
        if (strcmp(operators[i]->name, name) == 0) {
            return operators[i];
        }
    }
    return NULL;
}
