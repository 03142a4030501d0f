/* Binds an executable's words to the sizes of a call. `executable/formulas.py` writes the formulas. */

#include "program.h"

#include <math.h>
#include <string.h>

enum { CONSTANT, ARGUMENT, THREADS, ADD, MUL, FLOORDIV, MOD, LEAST, MOST, LESS, EQUAL, SELECT };
/* On words that hold the bits of doubles. */
enum { TO_FLOAT = SELECT + 1, TO_INT, FADD, FMUL, FDIV, FPOW, FSQRT, FLESS, FEQUAL };

typedef union {
    int64_t word;
    double real;
} Bits;

/* As Python divides, but a divisor of 0 gives 0. */
static int divide(int64_t a, int64_t b, int wants_remainder, int64_t *result)
{
    if (b == -1 && a == INT64_MIN)
        return -1;
    int64_t quotient = b ? a / b : 0, remainder = b ? a % b : 0;
    int rounded_up = remainder != 0 && (remainder < 0) != (b < 0);
    *result = wants_remainder ? remainder + (rounded_up ? b : 0) : quotient - rounded_up;
    return 0;
}

static int on_floats(int64_t operation, Bits a, Bits b, int64_t *result)
{
    double x = a.real, y = b.real;
    switch (operation) {
    case TO_INT: return fabs(x) < 0x1p63 ? (*result = x, 0) : -1;
    case FLESS: return *result = x < y, 0;
    case FEQUAL: return *result = x == y, 0;
    case TO_FLOAT: x = a.word; break;
    case FADD: x += y; break;
    case FMUL: x *= y; break;
    case FDIV: x = y ? x / y : 0; break;
    case FPOW: x = x > 0 ? pow(x, y) : 0; break;
    case FSQRT: x = x < 0 ? 0 : sqrt(x); break;
    }
    return *result = (Bits){.real = x}.word, 0;
}

int evaluate(const Program *program, const int64_t *sizes, int64_t threads, int64_t *values)
{
    int failed = 0;
    for (int64_t k = 0; k < program->formula_count && !failed; k++) {
        Formula formula = program->formulas[k];
        if (formula.operation <= THREADS) {
            values[k] = formula.operation == CONSTANT   ? formula.first
                        : formula.operation == ARGUMENT ? sizes[formula.first]
                                                        : threads;
            continue;
        }
        int64_t a = values[formula.first], b = values[formula.second], *result = &values[k];
        switch (formula.operation) {
        case ADD: failed = __builtin_add_overflow(a, b, result); break;
        case MUL: failed = __builtin_mul_overflow(a, b, result); break;
        case FLOORDIV: failed = divide(a, b, 0, result); break;
        case MOD: failed = divide(a, b, 1, result); break;
        case LEAST: *result = MIN(a, b); break;
        case MOST: *result = MAX(a, b); break;
        case LESS: *result = a < b; break;
        case EQUAL: *result = a == b; break;
        case SELECT: *result = a ? b : values[formula.third]; break;
        default: failed = on_floats(formula.operation, (Bits){a}, (Bits){b}, result);
        }
    }
    return failed ? -1 : 0;
}

int64_t bound_bytes(const Program *program, const int64_t *values)
{
    int64_t length = values[((const Header *)program->words)->length];
    return length > INT64_MAX / 16 ? -1 : length * (int64_t)sizeof(int64_t);
}

void relocate(const Program *program, const int64_t *values, int64_t *words)
{
    memcpy(words, program->words, program->word_count * sizeof(int64_t));
    for (int64_t k = 0; k < program->number_count; k++)
        words[program->numbers[2 * k]] = values[program->numbers[2 * k + 1]];
    for (int64_t k = 0; k < program->address_count; k++) {
        int64_t *word = &words[program->addresses[k]];
        *word = *word ? (int64_t)(intptr_t)(words + *word) : 0;
    }
    const List *fills = ((const Header *)words)->fills;
    for (int64_t k = 0; k < fills->count; k++)
        fill_table(fills->items[k]);
}
