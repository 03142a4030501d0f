/* Makes arrays of tensors, and tensors of them, as `saved/tensor_arrays.py` does in Python. */

#include "registers.h"

#include <string.h>

static Register *items_of(const Register *array)
{
    return (Register *)array->data;
}

Status new_array(RegisterFile *file, int64_t room, Register *result)
{
    *result = (Register){.type = ARRAY, .itemsize = sizeof(Register), .rank = 1, .capacity = room};
    return allocate(file, result);
}

void append_item(Register *array, const Register *item)
{
    items_of(array)[array->shape[0]++] = shared(item);
}

Status select_items(RegisterFile *file, const Register *array, int64_t start, int64_t stop,
                    int64_t skipped, Register *result)
{
    if (new_array(file, MAX(stop - start, 0), result) != DONE)
        return NO_MEMORY;
    for (int64_t k = start; k < stop; k++)
        if (k != skipped)
            append_item(result, &items_of(array)[k]);
    return DONE;
}

int can_join(const Register *array, int64_t *axis, int stacks)
{
    if (array->type != ARRAY || array->shape[0] == 0 || items_of(array)->type < BOOL)
        return 0;
    const Register *first = items_of(array);
    int64_t rank = first->rank + stacks;
    *axis += *axis < 0 ? rank : 0;
    if (*axis < 0 || *axis >= rank || rank > MOST_AXES)
        return 0;
    for (const Register *item = first; item < first + array->shape[0]; item++) {
        if (item->type != first->type || item->rank != first->rank)
            return 0;
        for (int64_t k = 0; k < item->rank; k++)
            if (item->shape[k] != first->shape[k] && (stacks || k != *axis))
                return 0;
    }
    return 1;
}

static int64_t product(const int64_t *sizes, int64_t count)
{
    return count > 0 ? sizes[0] * product(sizes + 1, count - 1) : 1;
}

Status join_items(RegisterFile *file, const Register *array, int64_t axis, int stacks,
                  Register *result)
{
    const Register *first = items_of(array), *end = first + array->shape[0];
    *result = (Register){.type = first->type, .itemsize = first->itemsize,
                         .rank = first->rank + stacks, .axis = DENSE};
    for (int64_t k = 0; k < result->rank; k++)
        result->shape[k] = k == axis ? 0 : first->shape[k - (stacks && k > axis)];
    for (const Register *item = first; item < end; item++)
        result->shape[axis] += stacks ? 1 : item->shape[axis];
    if (allocate(file, result) != DONE)
        return NO_MEMORY;
    int64_t rows = product(result->shape, axis);
    int64_t pitch = result->itemsize * product(result->shape + axis, result->rank - axis);
    char *target = result->data;
    for (const Register *item = first; item < end; item++) {
        Register dense = shared(item);
        if (!is_ready(&dense, DENSE, 0, 0) && make_ready(file, &dense, DENSE, 0) != DONE)
            return release(file, &dense), release(file, result), NO_MEMORY;
        int64_t bytes = dense.itemsize * product(dense.shape + axis, dense.rank - axis);
        for (int64_t row = 0; row < rows && bytes > 0; row++)
            memcpy(target + row * pitch, dense.data + row * bytes, bytes);
        target += bytes;
        release(file, &dense);
    }
    return DONE;
}

Status measure_items(RegisterFile *file, const Register *array, int64_t axis, int stacks,
                     Register *result)
{
    *result = (Register){.type = INT32, .itemsize = 4, .rank = 1, .axis = DENSE,
                         .shape = {array->shape[0]}};
    if (allocate(file, result) != DONE)
        return NO_MEMORY;
    for (int64_t k = 0; k < array->shape[0]; k++)
        ((int32_t *)result->data)[k] = stacks ? 1 : items_of(array)[k].shape[axis];
    return DONE;
}
