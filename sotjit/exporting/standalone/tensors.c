/* Checks the caller's tensors, and converts between them and registers. */

#include "model.h"

#include <inttypes.h>
#include <string.h>

_Static_assert((int)SOTJIT_MAX_RANK == (int)MOST_AXES, "a register must hold any tensor");

/* By dtype. The types of registers have the same order, from BOOL on. */
static const struct {
    const char *name;
    int64_t itemsize, alignment;
} DTYPES[] = {
    {"an unknown dtype"}, {"bool", 1, 1},    {"int32", 4, 4},     {"int64", 8, 8},
    {"float32", 4, 4},    {"float64", 8, 8}, {"float16", 2, 2},   {"bfloat16", 2, 2},
    {"int8", 1, 1},       {"uint8", 1, 1},   {"int16", 2, 2},     {"complex64", 8, 4},
    {"complex128", 16, 8},
};

void append_type(sotjit_error *error, int64_t dtype, int64_t rank, const int64_t *shape)
{
    append(error, "%s", DTYPES[dtype > 0 && dtype <= SOTJIT_COMPLEX128 ? dtype : 0].name);
    if (rank < 0 || rank > SOTJIT_MAX_RANK) {
        append(error, " of rank %" PRId64, rank);
        return;
    }
    append(error, "[");
    for (int64_t axis = 0; axis < rank; axis++) {
        append(error, "%s", axis ? ", " : "");
        if (shape[axis] == SOTJIT_OPEN)
            append(error, "?");
        else
            append(error, "%" PRId64, shape[axis]);
    }
    append(error, "]");
}

static sotjit_status mismatch(const sotjit_spec *spec, const sotjit_tensor *input,
                              sotjit_status status, sotjit_error *error)
{
    fail(error, status, "the input '%.200s' must be ", spec->name);
    append_type(error, spec->dtype, spec->rank, spec->shape);
    append(error, ", not ");
    append_type(error, input->dtype, input->rank, input->shape);
    return status;
}

sotjit_status check_input(const sotjit_spec *spec, const sotjit_tensor *input, sotjit_error *error)
{
    if (!spec->is_used)
        return SOTJIT_OK;
    if (input->dtype != spec->dtype)
        return mismatch(spec, input, SOTJIT_BAD_DTYPE, error);
    if (input->rank != spec->rank)
        return mismatch(spec, input, SOTJIT_BAD_SHAPE, error);
    int64_t bytes = DTYPES[spec->dtype].itemsize;
    for (int64_t axis = 0; axis < spec->rank; axis++) {
        int64_t size = input->shape[axis];
        if (spec->shape[axis] != SOTJIT_OPEN && size != spec->shape[axis])
            return mismatch(spec, input, SOTJIT_BAD_SHAPE, error);
        if (size < 1 || __builtin_mul_overflow(bytes, size, &bytes))
            return fail(error, SOTJIT_BAD_SHAPE,
                        "axis %" PRId64 " of the input '%.200s' cannot have the size %" PRId64, axis,
                        spec->name, size);
    }
    if (input->bytes < (uint64_t)bytes)
        return fail(error, SOTJIT_BAD_ARGUMENT,
                    "the input '%.200s' has %zu bytes, but its shape needs %" PRId64, spec->name,
                    input->bytes, bytes);
    if (input->data == NULL || (uintptr_t)input->data % DTYPES[spec->dtype].alignment != 0)
        return fail(error, SOTJIT_BAD_ARGUMENT, "the data of the input '%.200s' is %s", spec->name,
                    input->data ? "not aligned for its dtype" : "NULL");
    return SOTJIT_OK;
}

Register borrowed(char *data, int64_t dtype, int64_t rank, const int64_t *shape)
{
    Register value = {.data = data, .origin = -1, .type = dtype - SOTJIT_BOOL + BOOL,
                      .itemsize = DTYPES[dtype].itemsize, .rank = rank, .axis = DENSE};
    memcpy(value.shape, shape, rank * sizeof *shape);
    return value;
}

sotjit_tensor as_output(const Register *value)
{
    sotjit_tensor output = {.dtype = value->type - BOOL + SOTJIT_BOOL, .rank = value->rank,
                            .data = value->data, .bytes = value->itemsize, .owner = value->block};
    for (int64_t axis = 0; axis < value->rank; axis++)
        output.bytes *= output.shape[axis] = value->shape[axis];
    return output;
}
