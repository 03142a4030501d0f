/* The memory of a call's intermediate values, which is kept for the next call within a bound. */

#include "program.h"

#include <stdlib.h>

enum { MOST_IDLE = 1 << 28 }; /* Bytes. */

typedef struct Arena {
    _Alignas(64) int64_t size;
    struct Arena *next;
} Arena;

static Arena *idle; /* The latest first. There are no more than calls have run at once. */
static int64_t idle_bytes;

static Arena *pop(void)
{
    Arena *arena = idle;
    if (arena != NULL) {
        idle = arena->next;
        idle_bytes -= arena->size;
    }
    return arena;
}

char *take_arena(int64_t size)
{
    Arena *arena = pop();
    if (arena == NULL || arena->size < size) {
        free(arena);
        size = (size + size / 8 + 4095) & ~4095; /* Room for sizes that creep upwards. */
        if ((arena = aligned_alloc(64, sizeof(Arena) + size)) != NULL)
            arena->size = size;
    }
    return arena ? (char *)(arena + 1) : NULL;
}

void return_arena(char *memory)
{
    Arena *arena = (Arena *)memory - 1;
    if (idle_bytes + arena->size > MOST_IDLE) {
        free(arena);
        return;
    }
    arena->next = idle;
    idle = arena;
    idle_bytes += arena->size;
}

void free_arenas(void)
{
    while (idle != NULL)
        free(pop());
}
