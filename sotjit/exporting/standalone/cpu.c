/* Picks the best build that this CPU can run. `exporting/targets.py` has the same names. */

#include "model.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *name;
    unsigned features;
} Target;

#if defined(__x86_64__)
#include <cpuid.h>

/* The first three are levels of the x86-64 ABI, each of which stands for several features. */
enum { V2 = 1, V3 = 2, V4 = 4, AVX_VNNI = 8, AVX512_VNNI = 16 };

static const Target TARGETS[] = {
    {"sse4", V2},
    {"avx2", V2 | V3},
    {"avx2-vnni", V2 | V3 | AVX_VNNI},
    {"avx512", V2 | V3 | V4},
    {"avx512-vnni", V2 | V3 | V4 | AVX512_VNNI},
};

typedef struct {
    unsigned a, b, c, d;
} Leaf;

static Leaf cpuid(unsigned leaf, unsigned subleaf)
{
    Leaf found = {0};
    __get_cpuid_count(leaf, subleaf, &found.a, &found.b, &found.c, &found.d);
    return found;
}

static int has(unsigned found, unsigned wanted)
{
    return (found & wanted) == wanted;
}

static unsigned cpu_features(void)
{
    Leaf basic = cpuid(1, 0), more = cpuid(7, 0), extended = cpuid(0x80000001, 0);
    unsigned saved = 0; /* The registers that the operating system saves. */
    if (basic.c & bit_OSXSAVE)
        __asm__("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    unsigned v2 = bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B;
    unsigned v4 = bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL;
    int has_v3 = has(basic.c, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) && has(saved, 0x06) &&
                 has(more.b, bit_AVX2 | bit_BMI | bit_BMI2) && has(extended.c, bit_LZCNT);
    return V2 * has(basic.c, v2) | V3 * has_v3 | V4 * (has(more.b, v4) && has(saved, 0xe6)) |
           AVX_VNNI * (more.a >= 1 && has(cpuid(7, 1).a, bit_AVXVNNI)) |
           AVX512_VNNI * has(more.c, bit_AVX512VNNI);
}
#elif defined(__aarch64__)
#include <sys/auxv.h>

enum { NEON = 1 << 1, DOTPROD = 1 << 20 }; /* Their bits in `AT_HWCAP`. */

static const Target TARGETS[] = {
    {"neon", NEON},
    {"neon-dotprod", NEON | DOTPROD},
};

static unsigned cpu_features(void)
{
    return (unsigned)getauxval(AT_HWCAP);
}
#else
#error "this architecture has no targets"
#endif

static const Target *named(const char *name)
{
    for (size_t k = 0; k < sizeof TARGETS / sizeof *TARGETS; k++)
        if (strcmp(TARGETS[k].name, name) == 0)
            return &TARGETS[k];
    return NULL;
}

sotjit_status choose_build(const Build **build, sotjit_error *error)
{
    unsigned features = cpu_features();
    const char *limit = getenv("SOTJIT_MAX_TARGET");
    int is_limited = limit != NULL && *limit != 0;
    if (is_limited && named(limit) == NULL) {
        fail(error, SOTJIT_BAD_ARGUMENT, "SOTJIT_MAX_TARGET cannot be '%.60s'; the valid values are",
             limit);
        for (size_t k = 0; k < sizeof TARGETS / sizeof *TARGETS; k++)
            append(error, "%s %s", k ? "," : "", TARGETS[k].name);
        return SOTJIT_BAD_ARGUMENT;
    }
    features &= is_limited ? named(limit)->features : ~0u;
    fail(error, SOTJIT_UNSUPPORTED_CPU, "this CPU%s is too old for the model, which has code for",
         is_limited ? ", as SOTJIT_MAX_TARGET limits it," : "");
    for (int64_t k = 0; k < description.builds->count; k++) {
        *build = description.builds->items[k];
        if ((named((*build)->target)->features & ~features) == 0)
            return SOTJIT_OK;
        append(error, "%s %s", k ? "," : "", (*build)->target);
    }
    return SOTJIT_UNSUPPORTED_CPU;
}
