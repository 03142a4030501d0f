/* The memory of large outputs: Python buffers that return to a pool when they die.

   The C library gives large blocks back to the system, and touching fresh pages can cost more than
   the kernel that fills them. The GIL guards the pool. */

#include "output_blocks.h"

#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

enum {
    LINE = 64,
    LEAST_MAPPED = 1 << 17, /* As in the C library. */
    MOST_IDLE = 1 << 28,
    MOST_SPARE = 1 << 25, /* The idle bytes that are kept even though they are of the wrong sizes. */
};

typedef struct Memory {
    void *start;
    int64_t size;
    struct Memory *next;
} Memory;

typedef struct {
    PyObject_HEAD
    Memory *memory;
    int64_t epoch; /* A block from before the last `free_output_blocks` does not return. */
} Block;

static Memory *idle; /* The latest first. */
static int64_t idle_bytes, used_bytes, peak_bytes, epoch;

/* Neighbouring mappings merge, so blocks that are made together share huge pages. */
static void *map(int64_t size)
{
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return NULL;
#ifdef MADV_HUGEPAGE
    madvise(start, size, MADV_HUGEPAGE);
#endif
    return start;
}

static Memory *new_memory(int64_t size)
{
    Memory *memory = malloc(sizeof(Memory));
    if (memory == NULL)
        return NULL;
    *memory = (Memory){size < LEAST_MAPPED ? aligned_alloc(LINE, size) : map(size), size};
    if (memory->start == NULL)
        return free(memory), NULL;
    return memory;
}

static void free_memory(Memory *memory)
{
    if (memory->size < LEAST_MAPPED)
        free(memory->start);
    else
        munmap(memory->start, memory->size);
    free(memory);
}

static Memory *unlink_idle(Memory **link)
{
    Memory *memory = *link;
    *link = memory->next;
    idle_bytes -= memory->size;
    return memory;
}

/* Keeps the latest idle blocks that fit in `room` bytes, and frees the others. */
static void trim(int64_t room)
{
    if (idle_bytes <= room)
        return;
    for (Memory **link = &idle; *link != NULL;) {
        if ((*link)->size > room) {
            free_memory(unlink_idle(link));
        } else {
            room -= (*link)->size;
            link = &(*link)->next;
        }
    }
}

/* Sizes that differ by little share blocks, so that a tensor that grows seldom needs a new one. */
static int64_t rounded(int64_t size)
{
    int64_t granule = LINE;
    while (granule <= size / (size < LEAST_MAPPED ? 8 : 16))
        granule *= 2;
    return (size / granule + (size % granule || !size)) * granule;
}

static Memory *take(int64_t size)
{
    for (Memory **link = &idle; *link != NULL; link = &(*link)->next)
        if (size <= (*link)->size && (*link)->size - size <= size / 8)
            return unlink_idle(link);
    if (peak_bytes < used_bytes + size)
        peak_bytes = used_bytes + size;
    trim(peak_bytes < MOST_SPARE ? peak_bytes : MOST_SPARE);
    return new_memory(size);
}

static PyObject *block_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    long long size;
    if (!PyArg_ParseTuple(args, "L", &size))
        return NULL;
    Block *self = (Block *)type->tp_alloc(type, 0);
    if (self == NULL)
        return NULL;
    if (size < 0 || size > INT64_MAX / 4 || (self->memory = take(rounded(size))) == NULL) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    self->epoch = epoch;
    used_bytes += self->memory->size;
    return (PyObject *)self;
}

static void give_back(Memory *memory, int is_current)
{
    used_bytes -= is_current ? memory->size : 0;
    if (!is_current || idle_bytes + memory->size > MOST_IDLE) {
        free_memory(memory);
        return;
    }
    memory->next = idle;
    idle = memory;
    idle_bytes += memory->size;
}

static void block_dealloc(PyObject *object)
{
    Block *self = (Block *)object;
    if (self->memory != NULL)
        give_back(self->memory, self->epoch == epoch);
    Py_TYPE(object)->tp_free(object);
}

static int block_buffer(PyObject *object, Py_buffer *view, int flags)
{
    const Memory *memory = ((Block *)object)->memory;
    return PyBuffer_FillInfo(view, object, memory->start, memory->size, 0, flags);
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
    trim(0);
    used_bytes = peak_bytes = 0;
    epoch++;
}
