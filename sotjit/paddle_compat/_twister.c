/* Draws dropout's mask from a 64-bit Mersenne Twister, as Paddle does, but many at once. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stddef.h>
#include <stdint.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

enum { WORDS = 312, MIDDLE = 156 };

typedef struct {
    uint64_t words[WORDS], used;
} Twister;

static inline uint64_t mixed(uint64_t word, uint64_t next, uint64_t far)
{
    uint64_t joined = (word & ~0x7FFFFFFFull) | (next & 0x7FFFFFFF);
    return far ^ (joined >> 1) ^ (-(joined & 1) & 0xB5026F5AA96619E9);
}

static inline uint64_t tempered(uint64_t x)
{
    x ^= (x >> 29) & 0x5555555555555555;
    x ^= (x << 17) & 0x71D67FFFEDA60000;
    x ^= (x << 37) & 0xFFF7EEE000000000;
    return x ^ (x >> 43);
}

/* The least number that is kept. Paddle rounds each to a float below 1, and drops it below `rate`. */
static uint64_t least_kept(float rate)
{
    uint64_t dropped = 0;
    for (uint64_t bit = 1ull << 63; bit; bit >>= 1)
        dropped |= (float)(dropped | bit) * 0x1p-64f < rate ? bit : 0;
    return dropped + (rate > 0);
}

__attribute__((always_inline))
static inline void fill(Twister *twister, uint8_t *restrict mask, int64_t count, uint64_t least)
{
    uint64_t *restrict words = twister->words, used = Py_MIN(twister->used, WORDS);
    while (count > 0) {
        if (used == WORDS) {
            for (int64_t k = 0; k < MIDDLE; k++)
                words[k] = mixed(words[k], words[k + 1], words[k + MIDDLE]);
            for (int64_t k = MIDDLE; k < WORDS - 1; k++)
                words[k] = mixed(words[k], words[k + 1], words[k - MIDDLE]);
            words[WORDS - 1] = mixed(words[WORDS - 1], words[0], words[MIDDLE - 1]);
            used = 0;
        }
        int64_t run = Py_MIN(count, (int64_t)(WORDS - used));
        for (int64_t k = 0; k < run; k++)
            mask[k] = tempered(words[used + k]) >= least;
        mask += run, count -= run, used += run;
    }
    twister->used = used;
}

#ifdef __x86_64__
__attribute__((target("avx2")))
static void fill_with_avx2(Twister *twister, uint8_t *mask, int64_t count, uint64_t least)
{
    fill(twister, mask, count, least);
}

/* `target_clones` and `__builtin_cpu_supports` need a library that the wheels' compiler lacks. */
static int has_avx2(void)
{
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE))
        return 0;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    int saves_registers = (a & 6) == 6;
    return saves_registers && __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_AVX2);
}
#endif

/* A `std::shared_ptr`. Its third word makes C return it as C++ does, through memory. */
typedef struct {
    void *object;
    struct {
        void *methods;
        _Atomic int uses;
    } *counts;
    void *unused;
} Shared;

typedef struct {
    ptrdiff_t default_generator, engine_of; /* The addresses of two of Paddle's functions. */
} Generator;

static void *find_twister(const Generator *functions)
{
    const Shared *generator = ((const Shared *(*)(void))functions->default_generator)();
    Shared engine = ((Shared(*)(void *))functions->engine_of)(generator->object);
    engine.counts->uses--; /* The generator keeps it for as long as we hold the GIL. */
    return engine.object;
}

/* Each byte tells whether an element is kept. `rate` is below 1. */
static void draw_mask(const Generator *functions, uint8_t *mask, int64_t count, float rate)
{
#ifdef __x86_64__
    static int avx2 = -1; /* Asking is slow in a virtual machine. */
    if (avx2 < 0)
        avx2 = has_avx2();
    if (avx2) {
        fill_with_avx2(find_twister(functions), mask, count, least_kept(rate));
        return;
    }
#endif
    fill(find_twister(functions), mask, count, least_kept(rate));
}

static PyObject *state_address(PyObject *module, PyObject *args)
{
    Generator functions;
    if (!PyArg_ParseTuple(args, "nn", &functions.default_generator, &functions.engine_of))
        return NULL;
    return PyLong_FromVoidPtr(find_twister(&functions));
}

static PyObject *fill_mask(PyObject *module, PyObject *args)
{
    Generator functions;
    Py_ssize_t mask, count;
    float rate;
    if (!PyArg_ParseTuple(args, "nnnnf", &functions.default_generator, &functions.engine_of, &mask,
                          &count, &rate))
        return NULL;
    draw_mask(&functions, (uint8_t *)mask, count, rate);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"state_address", state_address, METH_VARARGS, NULL},
    {"fill_mask", fill_mask, METH_VARARGS, NULL},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_twister", NULL, -1, methods};

PyMODINIT_FUNC PyInit__twister(void) { return PyModule_Create(&definition); }
