/* Runs a bound program: gathers its inputs' addresses, makes its outputs, and calls its steps.

   The table is a list of int64 words. Each step is
       function, descriptor's address (0: it follows), operand count, length of that descriptor,
       then (base, byte offset) for each operand, then the descriptor.
   Base 0 is address zero, base 1 is the arena, and the inputs and outputs follow. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef int32_t (*Step)(const int64_t *descriptor, char **operands, void *scratch);
typedef void (*Kernel)(char **operands, const int64_t *strides, int64_t rows, int64_t columns);
typedef void (*Task)(void *context, int64_t task, int64_t thread);
typedef void (*ParallelFor)(Task body, void *context, int64_t tasks, int64_t threads);

/* Loops. `tiling.Chain.describe` writes these, each followed by its arrays. */

typedef struct {
    int64_t parallel_for, threads, rows, tile, loops;
} Chain;

typedef struct {
    int64_t kernel, rank, operands, tiled_axis, unit, blocked, transposed_load; /* Or -1. */
    int64_t words[]; /* extents[rank], strides[rank][operands], is_local[operands] */
} Loop;

typedef struct {
    const Chain *chain;
    char **operands;
    int64_t tiles_per_task;
} Job;

enum { BLOCK = 64 }; /* A multiple of every kernel's vector length. */

/* Squares of a loop with a transposed operand. Rows of that which lie a multiple of 1 KB apart
   would compete for a few cache sets, so a square of it is first copied to the stack. */
static void run_blocks(const Loop *loop, const int64_t *extents, const int64_t *strides,
                       char **operands)
{
    int64_t count = loop->operands, load = loop->transposed_load, steps[2 * count];
    int staged = load >= 0 && strides[count + load] % 1024 == 0;
    char *starts[count], square[BLOCK][BLOCK * 8 + 64] __attribute__((aligned(64)));
    memcpy(steps, strides, sizeof steps);
    if (staged)
        steps[count + load] = sizeof square[0];
    for (int64_t i = 0; i < extents[0]; i += BLOCK)
        for (int64_t j = 0; j < extents[1]; j += BLOCK) {
            int64_t rows = Py_MIN(BLOCK, extents[0] - i), columns = Py_MIN(BLOCK, extents[1] - j);
            for (int64_t k = 0; k < count; k++)
                starts[k] = operands[k] + i * strides[k] + j * strides[count + k];
            if (staged) {
                for (int64_t c = 0; c < columns; c++)
                    memcpy(square[c], starts[load] + c * strides[count + load], rows * steps[load]);
                starts[load] = square[0];
            }
            ((Kernel)loop->kernel)(starts, steps, rows, columns);
        }
}

static void run_nest(const Loop *loop, int64_t rank, const int64_t *extents, const int64_t *strides,
                     char **operands)
{
    int64_t count = loop->operands;
    char *inner[count];
    if (rank > 2) {
        for (int64_t i = 0; i < extents[0]; i++) {
            for (int64_t k = 0; k < count; k++)
                inner[k] = operands[k] + i * strides[k];
            run_nest(loop, rank - 1, extents + 1, strides + count, inner);
        }
    } else if (loop->blocked) {
        run_blocks(loop, extents, strides, operands);
    } else {
        ((Kernel)loop->kernel)(operands, strides, extents[0], extents[1]);
    }
}

static void run_tile(const Chain *chain, char **operands, int64_t first, int64_t thread)
{
    int64_t rows = Py_MIN(chain->tile, chain->rows - first);
    const Loop *loop = (const Loop *)(chain + 1);
    for (int64_t n = 0; n < chain->loops; n++) {
        int64_t count = loop->operands, extents[loop->rank];
        const int64_t *strides = loop->words + loop->rank;
        const int64_t *is_local = strides + loop->rank * count;
        char *starts[count];
        for (int64_t axis = 0; axis < loop->rank; axis++)
            extents[axis] = axis == loop->tiled_axis ? rows * loop->unit : loop->words[axis];
        for (int64_t k = 0; k < count; k++) {
            int64_t row = is_local[k] ? thread * chain->tile : first;
            starts[k] = operands[k] + row * loop->unit * strides[loop->tiled_axis * count + k];
        }
        run_nest(loop, loop->rank, extents, strides, starts);
        operands += count;
        loop = (const Loop *)(is_local + count);
    }
}

static void run_task(void *context, int64_t task, int64_t thread)
{
    const Job *job = context;
    int64_t span = job->tiles_per_task * job->chain->tile;
    int64_t end = Py_MIN((task + 1) * span, job->chain->rows);
    for (int64_t first = task * span; first < end; first += job->chain->tile)
        run_tile(job->chain, job->operands, first, thread);
}

static int32_t run_loops(const int64_t *descriptor, char **operands, void *scratch)
{
    const Chain *chain = (const Chain *)descriptor;
    if (chain->threads == 1 || chain->rows <= chain->tile) {
        for (int64_t first = 0; first < chain->rows; first += chain->tile)
            run_tile(chain, operands, first, 0);
        return 0;
    }
    int64_t tiles = (chain->rows + chain->tile - 1) / chain->tile;
    int64_t tasks = Py_MIN(tiles, 4 * chain->threads);
    Job job = {chain, operands, (tiles + tasks - 1) / tasks};
    ((ParallelFor)chain->parallel_for)(run_task, &job, tasks, chain->threads);
    return 0;
}

static int32_t run_check(const int64_t *descriptor, char **operands, void *scratch)
{
    return *operands[0];
}

/* Each thread has one arena, as large as its largest program needs. No Python runs during its use. */

typedef struct {
    _Alignas(64) int64_t size;
} Arena;

static pthread_key_t arena_key;

static char *thread_arena(int64_t size)
{
    Arena *arena = pthread_getspecific(arena_key);
    if (arena == NULL || arena->size < size) {
        free(arena);
        size = (size + size / 8 + 4095) & ~4095; /* Room for sizes that creep upwards. */
        if ((arena = aligned_alloc(64, sizeof(Arena) + size)) != NULL)
            arena->size = size;
        pthread_setspecific(arena_key, arena);
    }
    return arena ? (char *)(arena + 1) : NULL;
}

/* Programs */

static PyObject *data_ptr, *is_contiguous, *contiguous_copy;

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *table;   /* bytes */
    PyObject *outputs; /* For each, a tuple of the function that makes it and its arguments. */
    PyObject *spans;   /* bytes: each input's size, negative if it is written; or empty. */
    PyObject *keep;
    Py_ssize_t inputs, arena, scratch; /* The steps' scratch memory is at that arena offset. */
} Bound;

static int run_steps(const Bound *self, char **bases)
{
    const int64_t *word = (const int64_t *)PyBytes_AS_STRING(self->table);
    const int64_t *end = word + PyBytes_GET_SIZE(self->table) / 8;
    while (word < end) {
        int64_t count = word[2];
        const int64_t *places = word + 4, *following = places + 2 * count;
        char *operands[count];
        for (int64_t k = 0; k < count; k++)
            operands[k] = (char *)((intptr_t)bases[places[2 * k]] + places[2 * k + 1]);
        const int64_t *descriptor = word[1] ? (const int64_t *)word[1] : following;
        if (((Step)word[0])(descriptor, operands, bases[1] + self->scratch) != 0)
            return -1;
        word = following + word[3];
    }
    return 0;
}

static int address_of(PyObject *tensor, char **address)
{
    PyObject *number = PyObject_CallOneArg(data_ptr, tensor);
    if (number == NULL)
        return -1;
    *address = PyLong_AsVoidPtr(number);
    Py_DECREF(number);
    return *address == NULL && PyErr_Occurred() ? -1 : 0;
}

typedef union {
    double real;
    int64_t whole;
} Scalar;

/* A number is put in `scalar`. A strided tensor is copied, and `copy` then owns the copy. */
static int take_input(PyObject *input, char **address, Scalar *scalar, PyObject **copy)
{
    *address = (char *)scalar;
    if (PyFloat_CheckExact(input)) {
        scalar->real = PyFloat_AS_DOUBLE(input);
        return 0;
    }
    if (PyLong_Check(input))
        return (scalar->whole = PyLong_AsLongLong(input)) == -1 && PyErr_Occurred() ? -1 : 0;
    PyObject *answer = PyObject_CallOneArg(is_contiguous, input);
    if (answer == NULL)
        return -1;
    int dense = answer == Py_True;
    Py_DECREF(answer);
    if (!dense && (input = *copy = PyObject_CallOneArg(contiguous_copy, input)) == NULL)
        return -1;
    return address_of(input, address);
}

/* Whether writing to inputs could miss them, or change other inputs. -1 is an error. */
static int writes_are_unsafe(const Bound *self, PyObject *const *inputs, char **starts,
                             PyObject **copies)
{
    const int64_t *spans = (const int64_t *)PyBytes_AS_STRING(self->spans);
    Py_ssize_t count = PyBytes_GET_SIZE(self->spans) / 8;
    for (Py_ssize_t j = 0; j < count; j++) {
        char *start = starts[j];
        if (copies[j] != NULL && spans[j] < 0)
            return 1;
        if (copies[j] != NULL && address_of(inputs[j], &start) < 0)
            return -1;
        for (Py_ssize_t i = 0; i < count; i++)
            if (spans[i] < 0 && i != j && start < starts[i] - spans[i] &&
                starts[i] < start + llabs(spans[j]))
                return 1;
    }
    return 0;
}

static PyObject *make_and_run(const Bound *self, char **bases)
{
    Py_ssize_t count = PyTuple_GET_SIZE(self->outputs);
    PyObject *outputs = PyTuple_New(count);
    for (Py_ssize_t i = 0; outputs != NULL && i < count; i++) {
        PyObject *maker = PyTuple_GET_ITEM(self->outputs, i), **call = PySequence_Fast_ITEMS(maker);
        PyObject *output = PyObject_Vectorcall(call[0], call + 1, Py_SIZE(maker) - 1, NULL);
        PyTuple_SET_ITEM(outputs, i, output);
        if (output == NULL || address_of(output, &bases[2 + self->inputs + i]) < 0)
            Py_CLEAR(outputs);
    }
    if (outputs == NULL)
        return NULL;
    if ((bases[1] = thread_arena(self->arena)) == NULL) {
        Py_DECREF(outputs);
        return PyErr_NoMemory();
    }
    int status;
    Py_BEGIN_ALLOW_THREADS
    status = run_steps(self, bases);
    Py_END_ALLOW_THREADS
    if (status < 0) {
        Py_CLEAR(outputs);
        PyErr_SetString(PyExc_ValueError, "an index is out of range, or an integer divisor is 0");
    }
    return outputs;
}

static PyObject *bound_call(PyObject *object, PyObject *const *args, size_t flags, PyObject *names)
{
    const Bound *self = (Bound *)object;
    Py_ssize_t count = PyVectorcall_NARGS(flags), taken = 0;
    if (count != self->inputs || names != NULL)
        return PyErr_Format(PyExc_TypeError, "the program takes %zd inputs", self->inputs);
    char *bases[2 + count + PyTuple_GET_SIZE(self->outputs)];
    Scalar scalars[count + 1];
    PyObject *copies[count + 1], *result = NULL;
    bases[0] = NULL;
    memset(copies, 0, sizeof copies);
    while (taken < count &&
           take_input(args[taken], &bases[2 + taken], &scalars[taken], &copies[taken]) == 0)
        taken++;
    int unsafe = taken == count ? writes_are_unsafe(self, args, bases + 2, copies) : -1;
    if (unsafe >= 0)
        result = unsafe ? Py_NewRef(Py_None) : make_and_run(self, bases);
    for (Py_ssize_t i = 0; i < count; i++)
        Py_XDECREF(copies[i]);
    return result;
}

static PyObject *bound_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    PyObject *table, *outputs, *spans, *keep;
    Py_ssize_t inputs, arena, scratch;
    if (!PyArg_ParseTuple(args, "SnO!SnnO", &table, &inputs, &PyTuple_Type, &outputs, &spans,
                          &arena, &scratch, &keep))
        return NULL;
    Bound *self = (Bound *)type->tp_alloc(type, 0);
    if (self != NULL) {
        self->call = bound_call;
        self->table = Py_NewRef(table);
        self->outputs = Py_NewRef(outputs);
        self->spans = Py_NewRef(spans);
        self->keep = Py_NewRef(keep);
        self->inputs = inputs;
        self->arena = arena;
        self->scratch = scratch;
    }
    return (PyObject *)self;
}

static void bound_dealloc(PyObject *object)
{
    Bound *self = (Bound *)object;
    Py_DECREF(self->table);
    Py_DECREF(self->outputs);
    Py_DECREF(self->spans);
    Py_DECREF(self->keep);
    Py_TYPE(object)->tp_free(object);
}

static PyTypeObject BoundType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sotjit.backends.native.runtime._runner.Bound",
    .tp_basicsize = sizeof(Bound),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Bound, call),
    .tp_call = PyVectorcall_Call,
    .tp_new = bound_new,
    .tp_dealloc = bound_dealloc,
};

static PyObject *configure(PyObject *module, PyObject *args)
{
    if (!PyArg_ParseTuple(args, "OOO", &data_ptr, &is_contiguous, &contiguous_copy))
        return NULL;
    Py_INCREF(args); /* It keeps them alive for good. */
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"configure", configure, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_runner", NULL, -1, methods};

PyMODINIT_FUNC PyInit__runner(void)
{
    if (pthread_key_create(&arena_key, free) != 0)
        return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    if (module != NULL && (PyModule_AddType(module, &BoundType) < 0 ||
                           PyModule_AddIntConstant(module, "RUN_LOOPS", (intptr_t)run_loops) < 0 ||
                           PyModule_AddIntConstant(module, "RUN_CHECK", (intptr_t)run_check) < 0))
        Py_CLEAR(module);
    return module;
}
