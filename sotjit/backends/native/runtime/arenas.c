/* The memory of a call's intermediate values, which is kept for the next call within a bound. */

#include "program.h"

enum { MOST_IDLE = 1 << 28, HUGE_PAGE = 1 << 21 }; /* Bytes. */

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

/* Large pages spare the kernels misses of the TLB, and a new arena most of its page faults. */
void *allocate_aligned(int64_t bytes)
{
    int64_t alignment = bytes < 2 * HUGE_PAGE ? 64 : HUGE_PAGE;
    void *memory = allocate_at_multiple(alignment, bytes);
    if (memory != NULL && alignment == HUGE_PAGE)
        prefer_huge_pages(memory, bytes);
    return memory;
}

static Arena *new_arena(int64_t size)
{
    Arena *arena = allocate_aligned(sizeof(Arena) + size);
    if (arena != NULL)
        arena->size = size;
    return arena;
}

char *take_arena(int64_t size)
{
    Arena *arena = pop();
    if (arena == NULL || arena->size < size) {
        free_aligned(arena);
        arena = new_arena((size + size / 8 + 4095) & ~4095); /* Sizes may creep upwards. */
    }
    return arena ? (char *)(arena + 1) : NULL;
}

int64_t arena_size(const char *memory)
{
    return ((const Arena *)memory - 1)->size;
}

void return_arena(char *memory)
{
    Arena *arena = (Arena *)memory - 1;
    if (idle_bytes + arena->size > MOST_IDLE) {
        free_aligned(arena);
        return;
    }
    arena->next = idle;
    idle = arena;
    idle_bytes += arena->size;
}

void free_arenas(void)
{
    while (idle != NULL)
        free_aligned(pop());
}
