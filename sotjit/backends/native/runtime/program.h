/* The words of an executable once they are bound to the sizes of a call.

   Every field is one word of 64 bits, in the order in which `codegen/assemble.py` writes them. */

#pragma once

#include "platform.h"

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef struct {
    int64_t count, items[];
} Numbers;

typedef struct {
    int64_t count;
    const void *items[];
} List;

typedef struct {
    int64_t length;      /* The formula that gives the number of words, filled tables too. */
    const List *fills;   /* Of Fill. */
    const List *launches; /* Of Launch. */
    const List *shapes;  /* Of Numbers, one for each output. */
    const Numbers *spans; /* Each input's bytes, negative if it is written. */
    int64_t arena_bytes;  /* A launch's scratch memory is at the arena's start. */
} Header;

/* An operand lies some bytes from one of the call's bases. */
typedef struct {
    int64_t base, offset;
} Place;

enum { ABSOLUTE, ARENA, CONSTANTS, FIRST_INPUT }; /* The outputs' bases follow the inputs'. */

typedef struct {
    int64_t kind;
    const void *descriptor;
    int64_t count;
    Place operands[];
} Launch;

typedef struct {
    int64_t generator, *table, parameters[];
} Fill;

typedef struct {
    int64_t operation, first, second, third;
} Formula;

/* An executable whose code is linked. It is not bound to any sizes, and never changes. */
typedef struct Program {
    const int64_t *words;
    const Formula *formulas;
    const int64_t *numbers, *addresses; /* The relocations. */
    const struct Program **callees;
    char *constants;
    int64_t word_count, formula_count, number_count, address_count, callee_count;
    int64_t sizes;       /* How many it takes. */
    int64_t label_count; /* Its launches, and those of its callees at any depth. */
} Program;

/* binding.c */

/* Gives each formula's value. Fails, with -1, if one does not fit in a word. */
int evaluate(const Program *program, const int64_t *sizes, int64_t threads, int64_t *values);
/* The bytes of the program's words and tables for these values, or -1 if they are too many. */
int64_t bound_bytes(const Program *program, const int64_t *values);
/* Writes a copy of the program's words that is ready to run. */
void relocate(const Program *program, const int64_t *values, int64_t *words);

/* tables.c */

void fill_table(const Fill *fill);

/* launches.c, calls.c and machine.c */

typedef enum { DONE, BAD_DATA, NOT_FINITE, NO_MEMORY, TOO_LARGE, INTERRUPTED } Status;

#define BAD_DATA_MESSAGE "an index is out of range, or an integer divisor is 0"

/* Memory for the words and arenas of callees. What does not fit comes from the heap, and `peak`
   tells how large the stack should be next time. */
typedef struct {
    char *start;
    int64_t size, used, peak;
} Stack;

/* One call from outside, which all its callees share. */
typedef struct Run {
    Stack stack;
    int (*is_interrupted)(struct Run *run); /* It is asked after each turn. */
    int64_t threads;                        /* What the caller was bound to. Its callees are too. */
} Run;

/* A callee that is bound to some sizes. */
typedef struct {
    const Program *program;
    int64_t *sizes, *values, *words;
    char *arena;
    int64_t mark; /* How much of the stack was in use before. */
} Frame;

/* Unless `seconds` is NULL, each launch's time is added to it. */
Status run_launches(const Program *program, const Header *header, char *const *bases,
                    double *seconds, Run *run);
/* It leaves the callee bound in `frame`, for the next launch may call the same. */
Status run_call(const Program *caller, const Launch *launch, char *const *operands, double *seconds,
                Run *run, Frame *frame);
Status run_machine(const Program *program, const List *code, char *const *operands, double *seconds,
                   double *own_seconds, Run *run);
/* A frame must be popped even if it could not be bound. */
Status bind_frame(const Program *callee, const int64_t *sizes, Run *run, Frame *frame);
void pop_frame(Stack *stack, Frame *frame);
/* The times of a program's launches, unless NULL, are followed by those of each callee's. */
double *seconds_of(const Program *caller, int64_t callee, double *seconds);

/* threads.c */

typedef void (*Task)(void *context, int64_t task, int64_t thread);

/* Calls `body` once for each task, with a `thread` below `threads`. */
void parallel_for(Task body, void *context, int64_t tasks, int64_t threads);
/* These bracket each call of a program, whose thread occupies a core meanwhile. `end_call` returns
   whether the call was too brief to wake workers for. Pass that to the program's next call. */
void begin_call(int is_brief);
int end_call(void);
/* Lets workers run on `cpus`, and use as many of `count` cores as no calling thread occupies. */
void share_cores(int64_t count, const int *cpus, size_t cpu_count);
/* From now on, all tasks run on the calling thread. */
void work_alone(void);
/* For the child of a fork, which has only one thread. */
void forget_threads(void);

/* arenas.c */

/* Memory for `free_aligned` that starts at a cache line, and is on large pages if it is large. */
void *allocate_aligned(int64_t bytes);

/* Only one thread at a time may call the rest. In Python, the GIL sees to that. */

/* Memory for one call, with at least so many bytes; NULL if there is none. */
char *take_arena(int64_t size);
int64_t arena_size(const char *memory);
void return_arena(char *memory);
/* Gives those that no call is using back to the system. */
void free_arenas(void);

#pragma GCC visibility pop
