/* Binds an executable's words to the sizes of a call. `executable/formulas.py` writes the formulas. */

#include "program.h"

enum { CONSTANT, ARGUMENT, ADD, MUL, FLOORDIV, MOD, LEAST, MOST, LESS, EQUAL, SELECT };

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

int evaluate(const Formula *formulas, size_t count, const int64_t *sizes, int64_t *values)
{
    int failed = 0;
    for (size_t k = 0; k < count && !failed; k++) {
        Formula formula = formulas[k];
        if (formula.operation <= ARGUMENT) {
            values[k] = formula.operation == CONSTANT ? formula.first : sizes[formula.first];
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
        }
    }
    return failed ? -1 : 0;
}

void relocate(int64_t *words, const Relocations *relocations, const int64_t *values)
{
    for (size_t k = 0; k < relocations->number_count; k++)
        words[relocations->numbers[2 * k]] = values[relocations->numbers[2 * k + 1]];
    for (size_t k = 0; k < relocations->address_count; k++) {
        int64_t *word = &words[relocations->addresses[k]];
        *word = *word ? (int64_t)(intptr_t)(words + *word) : 0;
    }
    const List *fills = ((const Header *)words)->fills;
    for (int64_t k = 0; k < fills->count; k++)
        fill_table(fills->items[k]);
}
