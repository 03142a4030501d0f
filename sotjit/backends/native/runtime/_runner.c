/* Calls a program from Python: binds its sizes, finds its inputs, makes its outputs, and runs it. */

#include "inputs.h"
#include "output_blocks.h"
#include "program.h"
#include "registers.h"

#include <stdlib.h>
#include <string.h>

#define WORDS(bytes) ((int64_t *)PyBytes_AS_STRING(bytes))
#define WORD_COUNT(bytes) ((size_t)PyBytes_GET_SIZE(bytes) / sizeof(int64_t))

static PyObject *output_maker;
static PyObject *profiler; /* Unless NULL, it gets the labels and times of each call's launches. */
static int64_t process_threads = 1;
static _Thread_local int64_t own_threads; /* Unless 0, this thread's calls use so many instead. */

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    Program program;
    PyObject *arguments; /* Of the constructor. They keep the program and the next four alive. */
    PyObject *dtypes;  /* Of the outputs. One that is a number has its `struct` code, as bytes. */
    PyObject *labels;  /* Of the launches. */
    PyObject *exactly; /* Gives the formulas' values, as bytes, where `evaluate` overflows. */
    PyObject *poll;    /* Unless None, a long call calls it now and then, and ends if it raises. */
    Py_ssize_t inputs;
    int64_t stack_bytes; /* What the callees needed in the last call. */
    /* Only the last binding is kept. It never changes, and a call holds the one that it runs. */
    PyObject *binding;
    int is_brief; /* Whether the last call with that binding was too brief to wake workers. */
} Runner;

/* A binding is a tuple: its sizes and then its number of threads, as bytes or None, its words, and
   the makers of its outputs. A maker is a tuple of a function and its arguments, or a number's code. */
enum { SIZES, BOUND_WORDS, MAKERS };

static PyObject *formula_values(const Runner *self, const int64_t *sizes, PyObject *const *numbers,
                                int64_t threads)
{
    PyObject *values = PyBytes_FromStringAndSize(NULL, self->program.formula_count * sizeof(int64_t));
    if (values == NULL || (sizes && evaluate(&self->program, sizes, threads, WORDS(values)) == 0))
        return values;
    Py_DECREF(values);
    PyObject *arguments[self->program.sizes + 1];
    if ((arguments[0] = PyLong_FromLongLong(threads)) == NULL)
        return NULL;
    memcpy(arguments + 1, numbers, self->program.sizes * sizeof *numbers);
    values = PyObject_Vectorcall(self->exactly, arguments, self->program.sizes + 1, NULL);
    Py_DECREF(arguments[0]);
    return values;
}

static PyObject *bound_words(const Runner *self, const int64_t *values)
{
    int64_t bytes = bound_bytes(&self->program, values);
    PyObject *words = bytes < 0 ? PyErr_NoMemory() : PyBytes_FromStringAndSize(NULL, bytes);
    if (words != NULL)
        relocate(&self->program, values, WORDS(words));
    return words;
}

static PyObject *maker_for(const Numbers *shape, PyObject *dtype)
{
    if (PyBytes_Check(dtype))
        return Py_NewRef(dtype);
    PyObject *list = PyList_New(shape->count);
    for (Py_ssize_t k = 0; list != NULL && k < shape->count; k++) {
        PyObject *size = PyLong_FromLongLong(shape->items[k]);
        PyList_SET_ITEM(list, k, size);
        if (size == NULL)
            Py_CLEAR(list);
    }
    PyObject *maker = list ? PyObject_CallFunctionObjArgs(output_maker, list, dtype, NULL) : NULL;
    Py_XDECREF(list);
    return maker;
}

/* Whether two outputs have the same shape and dtype, as the layers of a cache do. */
static int are_alike(const Runner *self, const List *shapes, Py_ssize_t i, Py_ssize_t j)
{
    const Numbers *first = shapes->items[i], *second = shapes->items[j];
    return PyTuple_GET_ITEM(self->dtypes, i) == PyTuple_GET_ITEM(self->dtypes, j) &&
           first->count == second->count &&
           memcmp(first->items, second->items, first->count * sizeof(int64_t)) == 0;
}

static PyObject *makers_for(const Runner *self, const List *shapes)
{
    PyObject *makers = PyTuple_New(shapes->count);
    for (Py_ssize_t k = 0; makers != NULL && k < shapes->count; k++) {
        PyObject *maker = k && are_alike(self, shapes, k - 1, k)
                              ? Py_NewRef(PyTuple_GET_ITEM(makers, k - 1))
                              : maker_for(shapes->items[k], PyTuple_GET_ITEM(self->dtypes, k));
        PyTuple_SET_ITEM(makers, k, maker);
        if (maker == NULL)
            Py_CLEAR(makers);
    }
    return makers;
}

/* `sizes` is NULL if one of the `numbers` does not fit in a word. */
static PyObject *new_binding(const Runner *self, const int64_t *sizes, PyObject *const *numbers,
                             int64_t threads)
{
    PyObject *values = formula_values(self, sizes, numbers, threads);
    PyObject *words = values ? bound_words(self, WORDS(values)) : NULL;
    PyObject *makers = words ? makers_for(self, ((const Header *)WORDS(words))->shapes) : NULL;
    Py_ssize_t key_bytes = (self->program.sizes + 1) * sizeof(int64_t);
    PyObject *binding = makers ? Py_BuildValue("y#OO", sizes, key_bytes, words, makers) : NULL;
    Py_XDECREF(values);
    Py_XDECREF(words);
    Py_XDECREF(makers);
    return binding;
}

static PyObject *bind(Runner *self, PyObject *const *numbers, int64_t threads)
{
    int64_t sizes[self->program.sizes + 1];
    sizes[self->program.sizes] = threads;
    int fit = 1;
    for (Py_ssize_t k = 0; k < self->program.sizes; k++) {
        int overflow;
        sizes[k] = PyLong_AsLongLongAndOverflow(numbers[k], &overflow);
        if (sizes[k] == -1 && PyErr_Occurred())
            return NULL;
        fit &= !overflow;
    }
    PyObject *last = self->binding ? PyTuple_GET_ITEM(self->binding, SIZES) : Py_None;
    if (fit && last != Py_None && memcmp(WORDS(last), sizes, PyBytes_GET_SIZE(last)) == 0)
        return Py_NewRef(self->binding);
    self->is_brief = 0;
    Py_CLEAR(self->binding); /* First, so that the new binding can reuse its memory. */
    PyObject *binding = new_binding(self, fit ? sizes : NULL, numbers, threads);
    Py_XSETREF(self->binding, Py_XNewRef(binding));
    return binding;
}

/* Whether an input that the program writes is strided or overlaps another. -1 is an error. */
static int writes_are_unsafe(const Numbers *spans, PyObject *const *tensors, const Input *inputs)
{
    for (Py_ssize_t i = 0; i < spans->count; i++) {
        if (spans->items[i] < 0 && inputs[i].copy != NULL)
            return 1;
        for (Py_ssize_t j = 0; spans->items[i] < 0 && j < spans->count; j++) {
            char *start = inputs[j].start;
            if (inputs[j].copy != NULL && address_of(tensors[j], &start) < 0)
                return -1;
            if (i != j && start < inputs[i].start - spans->items[i] &&
                inputs[i].start < start + llabs(spans->items[j]))
                return 1;
        }
    }
    return 0;
}

typedef union {
    char truth;
    int32_t narrow;
    int64_t wide;
    float single;
    double real;
} Number;

/* Replaces the `struct` code of each output that is a Python number by that number. */
static int give_numbers(PyObject *outputs, const Number *numbers)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(outputs); i++) {
        if (!PyBytes_Check(PyTuple_GET_ITEM(outputs, i)))
            continue;
        char code = *PyBytes_AS_STRING(PyTuple_GET_ITEM(outputs, i));
        Number x = numbers[i];
        PyObject *number = code == '?'   ? PyBool_FromLong(x.truth)
                           : code == 'i' ? PyLong_FromLong(x.narrow)
                           : code == 'q' ? PyLong_FromLongLong(x.wide)
                                         : PyFloat_FromDouble(code == 'f' ? x.single : x.real);
        if (number == NULL)
            return -1;
        Py_SETREF(PyTuple_GET_ITEM(outputs, i), number);
    }
    return 0;
}

static PyObject *make_outputs(PyObject *makers, char **bases, Number *numbers)
{
    Py_ssize_t count = PyTuple_GET_SIZE(makers);
    PyObject *outputs = PyTuple_New(count);
    for (Py_ssize_t i = 0; outputs != NULL && i < count; i++) {
        PyObject *maker = PyTuple_GET_ITEM(makers, i);
        if (PyBytes_Check(maker)) {
            PyTuple_SET_ITEM(outputs, i, Py_NewRef(maker));
            bases[i] = (char *)&numbers[i];
            continue;
        }
        PyObject **call = PySequence_Fast_ITEMS(maker);
        PyObject *output = PyObject_Vectorcall(call[0], call + 1, Py_SIZE(maker) - 1, NULL);
        PyTuple_SET_ITEM(outputs, i, output);
        if (output == NULL || address_of(output, &bases[i]) < 0)
            Py_CLEAR(outputs);
    }
    return outputs;
}

/* A call that has released the GIL. */
typedef struct {
    Run run;
    Runner *runner;
    Input *inputs;
    PyThreadState *thread;
    double next_poll; /* 0 until the first turn ends. */
} Released;

/* Taking the GIL may mean a wait of 5 ms, so it is done seldom. */
static const double POLL_SECONDS = 0.05;

/* Lets signal handlers run, where they may. If one raises, its exception stays set. */
static int is_interrupted(Run *run)
{
    Released *self = (Released *)run;
    double time = now();
    if (self->next_poll == 0)
        self->next_poll = time + POLL_SECONDS;
    if (time < self->next_poll)
        return 0;
    end_call();
    PyEval_RestoreThread(self->thread);
    int failed = 0;
    for (Py_ssize_t k = 0; k < self->runner->inputs && !failed; k++)
        failed = hold_input(&self->inputs[k]);
    if (!failed && PyErr_CheckSignals() == 0 && self->runner->poll != Py_None)
        Py_XDECREF(PyObject_CallNoArgs(self->runner->poll));
    int has_raised = PyErr_Occurred() != NULL;
    self->thread = PyEval_SaveThread();
    begin_call(0);
    self->next_poll = 0;
    return has_raised;
}

static void set_error(Status status)
{
    if (status == BAD_DATA)
        PyErr_SetString(PyExc_ValueError, BAD_DATA_MESSAGE);
    else if (status == TOO_LARGE)
        PyErr_SetString(PyExc_OverflowError, "a size in a loop or a branch does not fit in 64 bits");
    else if (status == NO_MEMORY)
        PyErr_NoMemory();
}

static PyObject *run(Runner *self, const Header *header, PyObject *makers, char **bases,
                     Input *inputs, int64_t threads)
{
    Number numbers[PyTuple_GET_SIZE(makers) + 1];
    PyObject *outputs = make_outputs(makers, bases + FIRST_INPUT + self->inputs, numbers);
    if (outputs == NULL)
        return NULL;
    bases[ABSOLUTE] = NULL;
    bases[CONSTANTS] = self->program.constants;
    int64_t own = (header->arena_bytes + 63) / 64 * 64;
    char *arena = bases[ARENA] = take_arena(own + self->stack_bytes);
    if (arena == NULL) {
        Py_DECREF(outputs);
        return PyErr_NoMemory();
    }
    int is_brief = self->is_brief;
    double seconds[profiler ? self->program.label_count + 1 : 1];
    memset(seconds, 0, sizeof seconds);
    PyObject *listener = Py_XNewRef(profiler);
    Stack stack = {arena + own, arena_size(arena) - own};
    Released call = {{stack, is_interrupted, threads}, self, inputs, PyEval_SaveThread()};
    begin_call(is_brief);
    Status status = run_launches(&self->program, header, bases, listener ? seconds : NULL, &call.run);
    is_brief = end_call();
    PyEval_RestoreThread(call.thread);
    self->is_brief = is_brief;
    self->stack_bytes = status == DONE ? call.run.stack.peak : 0;
    return_arena(arena);
    if (status != DONE) {
        Py_CLEAR(outputs);
        set_error(status);
    } else if (give_numbers(outputs, numbers) < 0) {
        Py_CLEAR(outputs);
    } else if (listener) {
        Py_ssize_t bytes = self->program.label_count * sizeof(double);
        PyObject *heard = PyObject_CallFunction(listener, "Oy#", self->labels, seconds, bytes);
        if (heard == NULL)
            Py_CLEAR(outputs);
        Py_XDECREF(heard);
    }
    Py_XDECREF(listener);
    return outputs;
}

static PyObject *runner_call(PyObject *object, PyObject *const *args, size_t flags, PyObject *names)
{
    Runner *self = (Runner *)object;
    Py_ssize_t count = self->inputs, taken = 0;
    if (PyVectorcall_NARGS(flags) != count + self->program.sizes || names != NULL)
        return PyErr_Format(PyExc_TypeError, "the program takes %zd inputs and %zd sizes", count,
                            (Py_ssize_t)self->program.sizes);
    int64_t threads = own_threads ? own_threads : process_threads;
    PyObject *binding = bind(self, args + count, threads);
    if (binding == NULL)
        return NULL;
    const Header *header = (const Header *)WORDS(PyTuple_GET_ITEM(binding, BOUND_WORDS));
    const Numbers *spans = header->spans;
    char *bases[FIRST_INPUT + count + header->shapes->count];
    Input inputs[count + 1];
    memset(inputs, 0, sizeof inputs);
    for (; taken < count; taken++) {
        int64_t bytes = taken < spans->count ? llabs(spans->items[taken]) : 0;
        int is_used = taken >= spans->count || bytes > 0;
        if (is_used && take_input(args[taken], bytes, &inputs[taken]) < 0)
            break;
        bases[FIRST_INPUT + taken] = inputs[taken].start;
    }
    int unsafe = taken == count ? writes_are_unsafe(spans, args, inputs) : -1;
    PyObject *result = NULL;
    if (unsafe == 0)
        result = run(self, header, PyTuple_GET_ITEM(binding, MAKERS), bases, inputs, threads);
    else if (unsafe == 1)
        result = Py_NewRef(Py_None);
    for (Py_ssize_t i = 0; i < count; i++)
        release_input(&inputs[i]);
    Py_DECREF(binding);
    return result;
}

static PyObject *runner_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    PyObject *words, *formulas, *numbers, *addresses, *constants, *callees, *dtypes, *labels;
    PyObject *exactly, *poll, *claim;
    Py_ssize_t inputs, sizes;
    if (!PyArg_ParseTuple(args, "SSSSSO!O!O!OOOnn", &words, &formulas, &numbers, &addresses,
                          &constants, &PyTuple_Type, &callees, &PyTuple_Type, &dtypes, &PyTuple_Type,
                          &labels, &exactly, &poll, &claim, &inputs, &sizes))
        return NULL;
    Runner *self = (Runner *)type->tp_alloc(type, 0);
    if (self == NULL)
        return NULL;
    self->call = runner_call;
    self->arguments = Py_NewRef(args);
    self->dtypes = dtypes, self->labels = labels, self->exactly = exactly, self->poll = poll;
    self->inputs = inputs;
    self->program = (Program){
        .words = WORDS(words), .word_count = WORD_COUNT(words),
        .formulas = (Formula *)WORDS(formulas), .formula_count = WORD_COUNT(formulas) / 4,
        .numbers = WORDS(numbers), .number_count = WORD_COUNT(numbers) / 2,
        .addresses = WORDS(addresses), .address_count = WORD_COUNT(addresses),
        .callees = PyMem_New(const Program *, Py_SIZE(callees)), .callee_count = Py_SIZE(callees),
        .constants = PyBytes_AS_STRING(constants), .sizes = sizes, .label_count = Py_SIZE(labels),
    };
    if (self->program.callees == NULL) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    for (Py_ssize_t k = 0; k < Py_SIZE(callees); k++)
        self->program.callees[k] = &((Runner *)PyTuple_GET_ITEM(callees, k))->program;
    return (PyObject *)self;
}

static void runner_dealloc(PyObject *object)
{
    Runner *self = (Runner *)object;
    PyMem_Free(self->program.callees);
    Py_DECREF(self->arguments);
    Py_XDECREF(self->binding);
    Py_TYPE(object)->tp_free(object);
}

static PyTypeObject RunnerType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sotjit.backends.native.runtime._runner.Runner",
    .tp_basicsize = sizeof(Runner),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Runner, call),
    .tp_call = PyVectorcall_Call,
    .tp_new = runner_new,
    .tp_dealloc = runner_dealloc,
};

static PyObject *configure(PyObject *module, PyObject *args)
{
    TensorCalls calls;
    if (!PyArg_ParseTuple(args, "OOOOOOOOOO", &output_maker, &calls.data_ptr, &calls.is_contiguous,
                          &calls.holder_size, &calls.offset, &calls.share_buffer_to,
                          &calls.element_size, &calls.layout, &calls.new_holder, &calls.placeholder) ||
        configure_inputs(calls) < 0)
        return NULL;
    Py_INCREF(args); /* This keeps the configured functions alive for good. */
    Py_RETURN_NONE;
}

static PyObject *dismiss_workers(PyObject *module, PyObject *unused)
{
    work_alone();
    Py_RETURN_NONE;
}

static PyObject *allow_workers(PyObject *module, PyObject *args)
{
    int cores;
    const char *cpus;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "iy#", &cores, &cpus, &bytes))
        return NULL;
    share_cores(cores, (const int *)cpus, bytes / sizeof(int));
    Py_RETURN_NONE;
}

/* Stores a number of threads, and returns the one that it replaces. */
static PyObject *exchange_threads(int64_t *place, PyObject *number)
{
    int64_t before = *place, threads = PyLong_AsLongLong(number);
    if (threads == -1 && PyErr_Occurred())
        return NULL;
    *place = threads;
    return PyLong_FromLongLong(before);
}

static PyObject *set_process_threads(PyObject *module, PyObject *number)
{
    return exchange_threads(&process_threads, number);
}

static PyObject *set_own_threads(PyObject *module, PyObject *number)
{
    return exchange_threads(&own_threads, number);
}

static PyObject *set_profiler(PyObject *module, PyObject *function)
{
    Py_XSETREF(profiler, function == Py_None ? NULL : Py_NewRef(function));
    Py_RETURN_NONE;
}

static PyObject *free_idle_memory(PyObject *module, PyObject *unused)
{
    free_output_blocks();
    free_arenas();
    Py_RETURN_NONE;
}

static PyObject *release_registers(PyObject *module, PyObject *args)
{
    Py_buffer file;
    Py_ssize_t first, count;
    if (!PyArg_ParseTuple(args, "w*nn", &file, &first, &count))
        return NULL;
    clear_registers(file.buf, first, count);
    PyBuffer_Release(&file);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"configure", configure, METH_VARARGS, NULL},
    {"work_alone", dismiss_workers, METH_NOARGS, NULL},
    {"share_cores", allow_workers, METH_VARARGS, NULL},
    {"set_process_threads", set_process_threads, METH_O, NULL},
    {"set_own_threads", set_own_threads, METH_O, NULL},
    {"set_profiler", set_profiler, METH_O, NULL},
    {"free_idle_memory", free_idle_memory, METH_NOARGS, NULL},
    {"clear_registers", release_registers, METH_VARARGS, NULL},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_runner", NULL, -1, methods};

PyMODINIT_FUNC PyInit__runner(void)
{
    if (call_in_forked_child(forget_threads) != 0)
        return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    if (module != NULL && (PyModule_AddType(module, &RunnerType) < 0 ||
                           PyModule_AddType(module, &OutputBlockType) < 0 ||
                           PyModule_AddIntMacro(module, MOST_THREADS) < 0))
        Py_CLEAR(module);
    return module;
}
