/* The tensors and numbers that a program is called with. */

#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdint.h>

#pragma GCC visibility push(hidden)

/* The functions of Paddle that Python configures. The first six are methods of a tensor. */
typedef struct {
    PyObject *data_ptr, *is_contiguous, *holder_size, *offset, *share_buffer_to, *element_size;
    PyObject *layout;      /* Returns a tensor's shape and strides, as two lists. */
    PyObject *new_holder;  /* Returns a new tensor, to keep another's memory alive. */
    PyObject *placeholder; /* A tensor with next to no memory. */
} TensorCalls;

typedef struct {
    char *start;
    union {
        double real;
        int64_t whole;
    } scalar;
    PyObject *copy; /* The elements of a strided tensor, as bytes. */
    PyObject *holder;
    PyObject *unheld; /* The tensor, while only it keeps the memory alive. */
} Input;

/* These fail with -1 and an exception. */
int configure_inputs(TensorCalls calls);
int address_of(PyObject *tensor, char **address);
/* A tensor must have at least so many bytes. `input` starts as zeros, and must be released. */
int take_input(PyObject *object, int64_t bytes, Input *input);
/* Keeps the memory alive, before Python code runs that could give the tensor other memory. */
int hold_input(Input *input);
void release_input(Input *input);

#pragma GCC visibility pop
