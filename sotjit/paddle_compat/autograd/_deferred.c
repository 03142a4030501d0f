/* A reference that is not released deep inside a recursion of destructors, but once that is over. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdint.h>

enum { DEEP = 1 << 18 }; /* Bytes of the C stack. */

typedef struct {
    PyObject_HEAD
    PyObject *object;
} Deferred;

static PyObject *waiting; /* A list of the objects that are still to be released. */
static int is_scheduled;

static int is_deep(void)
{
    static _Thread_local uintptr_t highest; /* The stack grows down. */
    uintptr_t here = (uintptr_t)__builtin_frame_address(0);
    highest = here > highest ? here : highest;
    return here + DEEP < highest;
}

/* Releasing one may add the next. */
static void drain(void)
{
    for (Py_ssize_t count; (count = PyList_GET_SIZE(waiting)) > 0 && !is_deep();) {
        PyObject *last = PyList_GET_ITEM(waiting, count - 1);
        Py_SET_SIZE(waiting, count - 1);
        Py_DECREF(last);
    }
}

static int drain_when_scheduled(void *unused)
{
    drain();
    is_scheduled = 0;
    return 0;
}

static PyObject *deferred_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    PyObject *object;
    drain(); /* Only the main thread makes scheduled calls, and it may be asleep. */
    Deferred *self = PyArg_ParseTuple(args, "O", &object) ? PyObject_New(Deferred, type) : NULL;
    if (self != NULL)
        self->object = Py_NewRef(object);
    return (PyObject *)self;
}

static void deferred_dealloc(PyObject *object)
{
    Deferred *self = (Deferred *)object;
    if (is_deep()) {
        if (PyList_Append(waiting, self->object) < 0)
            PyErr_Clear();
        is_scheduled = is_scheduled || Py_AddPendingCall(drain_when_scheduled, NULL) == 0;
    }
    Py_DECREF(self->object);
    PyObject_Free(self);
}

static PyTypeObject DeferredType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sotjit.paddle_compat.autograd._deferred.Deferred",
    .tp_basicsize = sizeof(Deferred),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = deferred_new,
    .tp_dealloc = deferred_dealloc,
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_deferred", NULL, -1, NULL};

PyMODINIT_FUNC PyInit__deferred(void)
{
    PyObject *module = (waiting = PyList_New(0)) ? PyModule_Create(&definition) : NULL;
    if (module != NULL && PyModule_AddType(module, &DeferredType) < 0)
        Py_CLEAR(module);
    return module;
}
