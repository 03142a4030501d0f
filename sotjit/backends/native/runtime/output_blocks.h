#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#pragma GCC visibility push(hidden)

/* `OutputBlock(size)` is a writable buffer of at least so many bytes, aligned to a cache line. */
extern PyTypeObject OutputBlockType;

/* Frees the idle blocks. Those still in use are freed when they die. */
void free_output_blocks(void);

#pragma GCC visibility pop
