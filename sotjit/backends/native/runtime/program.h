/* The words of an executable once they are bound to the sizes of a call.

   Every field is one word of 64 bits, in the order in which `codegen/assemble.py` writes them. */

#pragma once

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
    int64_t arena_bytes; /* The launches' scratch memory follows the arena's buffers. */
    int64_t scratch_bytes;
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

/* binding.c */

typedef struct {
    int64_t operation, first, second, third;
} Formula;

typedef struct {
    const int64_t *numbers, *addresses;
    size_t number_count, address_count;
} Relocations;

/* Gives each formula's value. Fails, with -1, if one does not fit in a word. */
int evaluate(const Formula *formulas, size_t count, const int64_t *sizes, int64_t *values);
/* Makes a copy of an executable's words ready to run. */
void relocate(int64_t *words, const Relocations *relocations, const int64_t *values);

/* tables.c */

void fill_table(const Fill *fill);

/* launches.c */

double now(void); /* In seconds. */
/* Fails, with -1, if a check finds bad data. Unless NULL, `seconds` gets each launch's time. */
int run_launches(const Header *header, char *const *bases, double *seconds);

/* threads.c */

enum { MOST_THREADS = 1024 };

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

/* arenas.c, whose functions need the GIL. */

/* Memory for one call, with at least so many bytes; NULL if there is none. */
char *take_arena(int64_t size);
void return_arena(char *memory);
/* Gives those that no call is using back to the system. */
void free_arenas(void);

#pragma GCC visibility pop
