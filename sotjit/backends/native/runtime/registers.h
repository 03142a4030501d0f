/* The registers of the machine (machine.c). Each holds a tensor, an array of tensors, or nothing.

   `runtime/registers.py` writes and reads these words too. */

#pragma once

#include "program.h"

#pragma GCC visibility push(hidden)

enum { MOST_AXES = 9, DENSE = -1, LENT = -1 };
enum { NOTHING, FOREIGN, ARRAY, BOOL, INT32, INT64 }; /* Types. The other dtypes follow. */

/* Memory with a reference count. Its data starts at the next cache line. */
typedef struct Block {
    int64_t users;
    int64_t bytes; /* LENT if the data is the caller's instead, who lets it be written. */
    struct Block *next; /* Among the spare ones. */
} Block;

/* The elements of an array are registers too, along one axis. */
typedef struct {
    Block *block; /* NULL if the data is the caller's, and so must not be written. */
    char *data;
    int64_t origin; /* Which of the caller's values that is, or -1. */
    int64_t type, itemsize, rank;
    int64_t axis, capacity; /* Unless DENSE, the data is laid out as if this axis were so long. */
    int64_t shape[MOST_AXES];
} Register;

typedef struct {
    int64_t exit, turns, copied_bytes; /* What the machine reports. */
    Block *spare;
    int64_t spare_count;
    Register registers[];
} RegisterFile;

/* Gives a register that has a type and a shape its own, uninitialised memory. */
Status allocate(RegisterFile *file, Register *value);
/* Another reference to the same memory. */
Register shared(const Register *value);
void release(RegisterFile *file, Register *value);
/* Stores a reference, in place of the register's old one. */
void replace(RegisterFile *file, Register *target, Register value);
/* Whether a value is DENSE, or else has room for `length` along `axis`. It may be written only if
   it has no other user. */
int is_ready(Register *value, int64_t axis, int64_t length, int is_written);
/* Makes it so with a copy. */
Status make_ready(RegisterFile *file, Register *value, int64_t axis, int64_t length);
/* Releases some registers, and frees the spare blocks. */
void clear_registers(RegisterFile *file, int64_t first, int64_t count);

/* arrays.c. Each `result` gets memory of its own, unless the status is NO_MEMORY. */

/* An empty array, to which so many items may be appended. */
Status new_array(RegisterFile *file, int64_t room, Register *result);
void append_item(Register *array, const Register *item);
/* The items from `start` up to `stop`, except the one at `skipped`. */
Status select_items(RegisterFile *file, const Register *array, int64_t start, int64_t stop,
                    int64_t skipped, Register *result);
/* Whether the items can be stacked or concatenated. A negative `axis` is made positive. */
int can_join(const Register *array, int64_t *axis, int stacks);
Status join_items(RegisterFile *file, const Register *array, int64_t axis, int stacks,
                  Register *result);
/* The length that each item has in what `join_items` gives. */
Status measure_items(RegisterFile *file, const Register *array, int64_t axis, int stacks,
                     Register *result);

#pragma GCC visibility pop
