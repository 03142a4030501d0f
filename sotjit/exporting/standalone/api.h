/* The C interface of a model that sotjit has exported.

   Open the model once, run it from any number of threads, and close it when all calls have ended.
   A function that returns a status also writes a message to `error`, unless that is NULL. */

#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef SOTJIT_TYPES /* All exported models share these. */
#define SOTJIT_TYPES

typedef enum {
    SOTJIT_OK,
    SOTJIT_BAD_ARGUMENT,    /* A null or misaligned pointer, a short buffer, or a wrong count. */
    SOTJIT_BAD_DTYPE,
    SOTJIT_BAD_SHAPE,       /* A wrong rank or size, or sizes that no code was compiled for. */
    SOTJIT_BAD_DATA,        /* An index out of range, a failed assertion, or the like. */
    SOTJIT_BAD_WEIGHTS,     /* The file is missing, damaged, or another model's. */
    SOTJIT_UNSUPPORTED_CPU,
    SOTJIT_NO_MEMORY
} sotjit_status;

enum {
    SOTJIT_BOOL = 1, /* One byte, which is 0 or 1. */
    SOTJIT_INT32,
    SOTJIT_INT64,
    SOTJIT_FLOAT32,
    SOTJIT_FLOAT64,
    SOTJIT_FLOAT16,
    SOTJIT_BFLOAT16,
    SOTJIT_INT8,
    SOTJIT_UINT8,
    SOTJIT_INT16,
    SOTJIT_COMPLEX64,
    SOTJIT_COMPLEX128
};

enum { SOTJIT_MAX_RANK = 9, SOTJIT_OPEN = -1 };

/* A dense tensor in row-major order. */
typedef struct {
    int64_t dtype, rank, shape[SOTJIT_MAX_RANK];
    void *data;
    size_t bytes; /* The length of `data`. */
    void *owner;  /* The library's own, in an output. It is not read in an input. */
} sotjit_tensor;

/* An input or an output, as the model declares it. A size may be SOTJIT_OPEN. */
typedef struct {
    const char *name;
    int64_t is_used; /* An input that is not used may be anything. */
    int64_t dtype, rank, shape[SOTJIT_MAX_RANK];
} sotjit_spec;

typedef struct {
    size_t input_count, output_count;
    const sotjit_spec *inputs, *outputs;
} sotjit_signature;

typedef struct {
    char message[1024];
} sotjit_error;

#endif

typedef struct NAME_model NAME_model;

const sotjit_signature *NAME_model_signature(void);

/* Picks the best code for this CPU, and checks and maps the file `weights`. A call uses at most
   `threads` threads. With 0, it uses one for each core that the process may run on. */
sotjit_status NAME_model_open(const char *weights, int threads, NAME_model **model,
                              sotjit_error *error);

/* The name of the code that was picked, such as "avx2", and the number of threads. */
const char *NAME_model_target(const NAME_model *model);
int NAME_model_threads(const NAME_model *model);

/* The inputs are only read. Each output gets new memory, which the caller must release. After a
   failure the outputs are all zeros, and releasing them does nothing. */
sotjit_status NAME_model_run(NAME_model *model, const sotjit_tensor *inputs, size_t input_count,
                             sotjit_tensor *outputs, size_t output_count, sotjit_error *error);

/* Frees an output. It may outlive its model. */
void NAME_model_release(sotjit_tensor *output);

void NAME_model_close(NAME_model *model);

#ifdef __cplusplus
}
#endif
