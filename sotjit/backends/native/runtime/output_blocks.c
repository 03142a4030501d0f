/* The memory of large outputs: Python buffers that return to a pool when they die.

   The C library gives large blocks back to the system, and touching fresh pages can cost more than
   the kernel that fills them. Idle blocks merge with their neighbours, so tensors that grow from
   call to call, as a key-value cache does, reuse the pages of shorter ones. The GIL guards it all. */

#include "output_blocks.h"
#include "platform.h"

#include <stdint.h>
#include <stdlib.h>

enum {
    LINE = 64,
    LEAST_MAPPED = 1 << 17, /* Smaller blocks come from the heap, as holes would split mappings. */
    SMALL_STEP = 1 << 13,
    MOST_SMALL_IDLE = 1 << 24,
    MOST_IDLE = 1 << 28,
    MOST_SPARE = 1 << 25, /* The idle bytes that are kept even though they fit no request. */
};

typedef struct Range {
    char *start;
    int64_t size;
    struct Range *next;
} Range;

typedef struct {
    PyObject_HEAD
    char *start;
    int64_t size;
    int64_t epoch; /* A block from before the last `free_output_blocks` does not return. */
} Block;

static Range *idle; /* By address. No two touch. */
static int64_t idle_bytes, used_bytes, peak_bytes, epoch;

/* Neighbouring mappings merge, so blocks that are made together share huge pages. */
static char *map(int64_t size)
{
    char *start = map_pages(size);
    if (start != NULL)
        prefer_huge_pages(start, size);
    return start;
}

/* Takes so many bytes from the end of an idle range. */
static char *cut(Range **link, int64_t size)
{
    Range *range = *link;
    char *start = range->start + (range->size -= size);
    idle_bytes -= size;
    if (range->size == 0) {
        *link = range->next;
        free(range);
    }
    return start;
}

static void trim_to(int64_t room)
{
    while (idle_bytes > room) {
        int64_t size = idle->size;
        unmap_pages(cut(&idle, size), size);
    }
}

/* The best fit among the idle ranges, or else new memory. */
static char *take(int64_t size)
{
    Range **best = NULL;
    for (Range **link = &idle; *link != NULL; link = &(*link)->next)
        if ((*link)->size >= size && (best == NULL || (*link)->size < (*best)->size))
            best = link;
    if (best != NULL)
        return cut(best, size);
    if (peak_bytes < used_bytes + size)
        peak_bytes = used_bytes + size;
    trim_to(peak_bytes < MOST_SPARE ? peak_bytes : MOST_SPARE);
    char *start = map(size);
    if (start != NULL)
        return start;
    trim_to(0);
    return map(size);
}

static void give_back(char *start, int64_t size)
{
    Range *range = idle_bytes + size <= MOST_IDLE ? malloc(sizeof(Range)) : NULL;
    if (range == NULL) {
        unmap_pages(start, size);
        return;
    }
    Range **link = &idle;
    while (*link != NULL && (*link)->start + (*link)->size < start)
        link = &(*link)->next;
    *range = (Range){start, size};
    while (*link != NULL && (*link)->start <= range->start + range->size) {
        int64_t more = (*link)->size;
        char *neighbour = cut(link, more);
        *range = (Range){neighbour < range->start ? neighbour : range->start, range->size + more};
    }
    range->next = *link;
    *link = range;
    idle_bytes += range->size;
}

/* Small idle blocks, by size. Each starts with the address of the next. */
static void *small_idle[LEAST_MAPPED / SMALL_STEP];
static int64_t small_idle_bytes;

static void *pop_small(int64_t size)
{
    void **block = small_idle[size / SMALL_STEP];
    if (block != NULL) {
        small_idle[size / SMALL_STEP] = *block;
        small_idle_bytes -= size;
    }
    return block;
}

static void free_small(void)
{
    for (int64_t size = SMALL_STEP; size < LEAST_MAPPED; size += SMALL_STEP)
        for (void *block; (block = pop_small(size)) != NULL;)
            free_aligned(block);
}

static void push_small(void *block, int64_t size)
{
    if (small_idle_bytes + size > MOST_SMALL_IDLE)
        free_small();
    *(void **)block = small_idle[size / SMALL_STEP];
    small_idle[size / SMALL_STEP] = block;
    small_idle_bytes += size;
}

static int64_t rounded(int64_t size, int64_t multiple)
{
    return (size + multiple - 1) / multiple * multiple;
}

static PyObject *block_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    long long size;
    if (!PyArg_ParseTuple(args, "L", &size))
        return NULL;
    if (size < 0 || size > INT64_MAX / 4)
        return PyErr_NoMemory();
    Block *self = (Block *)type->tp_alloc(type, 0);
    if (self == NULL)
        return NULL;
    self->size = rounded(size + !size, SMALL_STEP), self->epoch = epoch;
    if (self->size < LEAST_MAPPED) {
        if ((self->start = pop_small(self->size)) == NULL)
            self->start = allocate_at_multiple(LINE, self->size);
    } else if ((self->start = take(self->size = rounded(self->size, page_bytes()))) != NULL) {
        used_bytes += self->size;
    }
    if (self->start == NULL) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    return (PyObject *)self;
}

static void block_dealloc(PyObject *object)
{
    Block *self = (Block *)object;
    int is_small = self->size < LEAST_MAPPED;
    if (self->start == NULL || (is_small && self->epoch != epoch)) {
        free_aligned(self->start);
    } else if (is_small) {
        push_small(self->start, self->size);
    } else if (self->epoch != epoch) {
        unmap_pages(self->start, self->size);
    } else {
        used_bytes -= self->size;
        give_back(self->start, self->size);
    }
    Py_TYPE(object)->tp_free(object);
}

static int block_buffer(PyObject *object, Py_buffer *view, int flags)
{
    const Block *self = (Block *)object;
    return PyBuffer_FillInfo(view, object, self->start, self->size, 0, flags);
}

PyTypeObject OutputBlockType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sotjit.backends.native.runtime._runner.OutputBlock",
    .tp_basicsize = sizeof(Block),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = block_new,
    .tp_dealloc = block_dealloc,
    .tp_as_buffer = &(PyBufferProcs){block_buffer},
};

void free_output_blocks(void)
{
    trim_to(0);
    free_small();
    used_bytes = peak_bytes = 0;
    epoch++;
}
