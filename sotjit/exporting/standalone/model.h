/* An exported model inside its library: the constant description of it, and its open form.

   `exporting/description.py` writes the description. Each field of it is one word of 64 bits. */

#pragma once

#include "api.h"
#include "registers.h"

#include <stdatomic.h>

#pragma GCC visibility push(hidden)

/* One array in the weights file. */
typedef struct {
    int64_t offset, bytes;
    uint64_t checksum;
} Section;

/* A weight that the machine needs in a register, such as the first state of a loop. */
typedef struct {
    int64_t target;
    const Section *section;
    int64_t dtype, rank, shape[MOST_AXES];
} Preload;

/* Why the machine has stopped. */
typedef struct {
    int64_t status;
    const char *reason;
} Exit;

/* The model as compiled for one target. `program` has one launch, that of the register machine. */
typedef struct {
    const char *target;
    const Program *program;
    const List *operands; /* Of Section: what the program takes after the register file. */
    const List *preloads, *exits;
    const List *sections; /* All that it reads. */
    int64_t register_count;
    const Numbers *inputs, *outputs; /* Their registers. */
} Build;

/* The start of the weights file, as `exporting/weights_file.py` writes it. */
typedef struct {
    char magic[8];
    int64_t version, file_bytes;
    unsigned char digest[32];
} FileHeader;

typedef struct {
    sotjit_signature signature;
    const FileHeader *header;
    const List *builds; /* The best first. */
} Description;

extern const Description description;

typedef struct {
    const Build *build;
    char *weights;
    int threads;
    _Atomic int64_t stack_bytes; /* What the last call needed. */
    _Atomic int is_brief;
} Model;

/* model.c */

sotjit_status open_model(const char *weights, int threads, Model **model, sotjit_error *error);
void close_model(Model *model);

/* call.c */

sotjit_status run_model(Model *model, const sotjit_tensor *inputs, size_t input_count,
                        sotjit_tensor *outputs, size_t output_count, sotjit_error *error);
void release_output(sotjit_tensor *output);

/* tensors.c */

sotjit_status check_input(const sotjit_spec *spec, const sotjit_tensor *input, sotjit_error *error);
/* A register for memory that the machine must neither write nor free. */
Register borrowed(char *data, int64_t dtype, int64_t rank, const int64_t *shape);
/* The tensor for a dense register. It takes over the register's memory. */
sotjit_tensor as_output(const Register *value);
/* Adds such as "float32[?, 3]" to the message. */
void append_type(sotjit_error *error, int64_t dtype, int64_t rank, const int64_t *shape);

/* messages.c. With no `error`, these write nothing. */

__attribute__((format(printf, 3, 4)))
sotjit_status fail(sotjit_error *error, sotjit_status status, const char *format, ...);
__attribute__((format(printf, 2, 3)))
void append(sotjit_error *error, const char *format, ...);

/* weights.c */

/* Checks the header and the build's sections, and maps the file. */
sotjit_status map_weights(const char *path, const Build *build, char **start, sotjit_error *error);
void unmap_weights(char *start);

/* cpu.c */

sotjit_status choose_build(const Build **build, sotjit_error *error);

/* system.c, which has all that depends on the operating system. */

typedef struct {
    intptr_t handle;
    int64_t bytes;
} File;

/* These two return NULL, or else what has gone wrong. */
const char *open_file(const char *path, File *file);
const char *read_file(const File *file, void *buffer, int64_t bytes, int64_t offset);
void close_file(File *file);
/* The mapping is read-only, and outlives the file's handle. It is NULL on failure. */
char *map_file(const File *file);
void unmap_file(char *start, int64_t bytes);
/* The physical cores that the process's affinity and its quota allow. */
int usable_cores(void);
/* The lock around arenas.c and the count of open models. A fork never finds it held. */
void lock_library(void);
void unlock_library(void);

#pragma GCC visibility pop
