/* The memory of the machine's registers: shared by reference counts, and copied on write. */

#include "registers.h"

#include <string.h>

enum { LINE = 64, MOST_SPARE = 256 };

/* A spare block of up to twice the size, or else a new one. In that case the spare ones that are
   just too small are freed, as a growing tensor has left them behind. */
static Block *take_block(RegisterFile *file, int64_t bytes)
{
    for (int frees = 0; frees < 2; frees++)
        for (Block **link = &file->spare, *block; (block = *link) != NULL;) {
            int64_t least = frees ? bytes / 2 : bytes, most = frees ? bytes : 2 * bytes + LINE;
            if (block->bytes < least || block->bytes > most) {
                link = &block->next;
                continue;
            }
            *link = block->next, file->spare_count--;
            if (!frees)
                return block;
            free_aligned(block);
        }
    bytes = ((bytes + bytes / 16) / LINE + 1) * LINE;
    Block *block = allocate_at_multiple(LINE, LINE + bytes);
    if (block != NULL)
        block->bytes = bytes;
    return block;
}

static int64_t extent(const Register *value, int64_t axis)
{
    return axis == value->axis ? value->capacity : value->shape[axis];
}

Status allocate(RegisterFile *file, Register *value)
{
    int64_t bytes = value->itemsize;
    for (int64_t axis = 0; axis < value->rank; axis++)
        if (__builtin_mul_overflow(bytes, extent(value, axis), &bytes))
            return NO_MEMORY;
    if ((uint64_t)bytes > INT64_MAX / 4 || (value->block = take_block(file, bytes)) == NULL)
        return NO_MEMORY;
    value->block->users = 1;
    value->data = (char *)value->block + LINE, value->origin = -1;
    return DONE;
}

Register shared(const Register *value)
{
    if (value->block != NULL)
        value->block->users++;
    return *value;
}

void release(RegisterFile *file, Register *value)
{
    Block *block = value->block;
    if (block != NULL && --block->users == 0 && block->bytes != LENT) {
        for (int64_t k = 0; value->type == ARRAY && k < value->shape[0]; k++)
            release(file, (Register *)value->data + k);
        if (file->spare_count < MOST_SPARE)
            block->next = file->spare, file->spare = block, file->spare_count++;
        else
            free_aligned(block);
    }
    value->block = NULL, value->type = NOTHING;
}

void replace(RegisterFile *file, Register *target, Register value)
{
    release(file, target);
    *target = value;
}

int is_ready(Register *value, int64_t axis, int64_t length, int is_written)
{
    if (value->axis == DENSE || value->capacity == value->shape[value->axis])
        value->axis = axis, value->capacity = axis == DENSE ? 0 : value->shape[axis];
    int is_own = value->block != NULL && value->block->users == 1;
    return value->axis == axis && value->capacity >= length && (is_own || !is_written);
}

/* Copies the axes from `axis` on. From `last` on, both sides are contiguous. */
static void copy_axes(const Register *to, char *target, const Register *from, const char *source,
                      int64_t axis, int64_t last)
{
    int64_t to_stride = to->itemsize, from_stride = from->itemsize;
    for (int64_t k = axis + 1; k < to->rank; k++)
        to_stride *= extent(to, k), from_stride *= extent(from, k);
    int64_t count = to->rank ? to->shape[axis] : 1;
    if (axis >= last && count * to_stride > 0)
        memcpy(target, source, count * to_stride);
    for (int64_t k = 0; axis < last && k < count; k++)
        copy_axes(to, target + k * to_stride, from, source + k * from_stride, axis + 1, last);
}

Status make_ready(RegisterFile *file, Register *value, int64_t axis, int64_t length)
{
    /* With a quarter to spare, all the copies of a growing tensor add up to five times its size. */
    Register copy = *value;
    copy.axis = axis, copy.capacity = axis == DENSE ? 0 : length + length / 4;
    if (allocate(file, &copy) != DONE)
        return NO_MEMORY;
    copy_axes(&copy, copy.data, value, value->data, 0, MAX(axis, value->axis));
    for (int64_t k = 0; copy.type == ARRAY && k < copy.shape[0]; k++)
        shared((Register *)copy.data + k);
    file->copied_bytes += copy.block->bytes;
    replace(file, value, copy);
    return DONE;
}

void clear_registers(RegisterFile *file, int64_t first, int64_t count)
{
    for (int64_t k = first; k < first + count; k++)
        release(file, &file->registers[k]);
    for (Block *block; (block = file->spare) != NULL; free_aligned(block))
        file->spare = block->next;
    file->spare_count = 0;
}
