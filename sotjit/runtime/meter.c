/* Counts the tensors that each thread makes in eager, and now and then shows one to the watcher.
 *
 * The count is `--auto`'s clock. Unlike a real one, it reads the same in every run of a script, and
 * it stands still in code that has no tensors, which thus pays nothing for being watched.
 */

#include "hook.h"

enum { SHORTEST_STRIDE = 8, LONGEST_STRIDE = 512, GROWTH = 64 };

static PyTypeObject *tensor_class;
static allocfunc allocate;
static PyObject *on_sample; /* Takes a tensor or None, and how many tensors it stands for. */

static uint64_t threads; /* Those that have made a tensor. A server may start one for each request. */
static _Thread_local uint64_t earlier_threads, tensors, last_sample, next_sample;
static _Thread_local PyObject *probe; /* A weak reference to the last tensor, if that is a sample. */

static uint64_t scattered(uint64_t number) { return number * 0x9E3779B97F4A7C15u >> 32; }

/* The gap to the next sample. It varies, or a loop could have the same op sampled in every turn. */
static uint64_t stride(void) {
    uint64_t mean = Py_MIN(SHORTEST_STRIDE + earlier_threads + tensors / GROWTH, LONGEST_STRIDE);
    return mean / 2 + scattered(tensors + earlier_threads) % mean;
}

/* A thread starts somewhere within a gap, so that short ones are sampled in proportion. */
static void start_thread(void) {
    earlier_threads = threads++;
    uint64_t gap = stride();
    tensors = 0;
    next_sample = 1 + scattered(~earlier_threads) % gap;
    last_sample = next_sample - gap;
}

/* A new tensor is still blank, so the sample is looked at when the one after it is made. */
static void take_sample(void) {
    PyThreadState *thread = PyThreadState_Get();
    PyObject *reference = probe, *callback = Py_NewRef(on_sample);
    probe = NULL;
    mute(1);
    PyThreadState_EnterTracing(thread);
    PyObject *is_hot = PyObject_CallFunction(call_held, "ONK", callback, PyObject_CallNoArgs(reference),
                                             (unsigned long long)(tensors - last_sample));
    if (!is_hot) PyErr_WriteUnraisable(callback);
    PyThreadState_LeaveTracing(thread);
    mute(-1);
    if (is_hot == Py_True) watch_this_thread();
    Py_XDECREF(is_hot);
    Py_DECREF(callback);
    Py_DECREF(reference);
    last_sample = tensors;
    next_sample = tensors + stride();
}

static PyObject *allocate_counted(PyTypeObject *class, Py_ssize_t items) {
    if (!on_sample || muted || PyErr_Occurred()) return allocate(class, items);
    if (!next_sample) start_thread();
    note_tensor_work();
    if (probe) take_sample();
    PyObject *tensor = allocate(class, items);
    if (tensor && ++tensors >= next_sample && !probe && !(probe = PyWeakref_NewRef(tensor, NULL)))
        PyErr_Clear();
    return tensor;
}

static PyObject *start_meter(PyObject *module, PyObject *args) {
    PyObject *class, *callback;
    if (!PyArg_ParseTuple(args, "O!O", &PyType_Type, &class, &callback)) return NULL;
    if (!tensor_class) {
        tensor_class = (PyTypeObject *)Py_NewRef(class);
        allocate = tensor_class->tp_alloc;
    }
    tensor_class->tp_alloc = allocate_counted;
    Py_XSETREF(on_sample, Py_NewRef(callback));
    Py_CLEAR(probe);
    threads = tensors = 0;
    start_thread();
    Py_RETURN_NONE;
}

static PyObject *stop_meter(PyObject *module, PyObject *unused) {
    if (tensor_class) tensor_class->tp_alloc = allocate;
    Py_CLEAR(on_sample);
    Py_RETURN_NONE;
}

static PyObject *tensors_made(PyObject *module, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(tensors);
}

PyMethodDef meter_methods[] = {
    {"start_meter", start_meter, METH_VARARGS},
    {"stop_meter", stop_meter, METH_NOARGS},
    {"tensors_made", tensors_made, METH_NOARGS},
    {NULL},
};
