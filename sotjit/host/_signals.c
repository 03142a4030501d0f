/* Defers Python's signal handlers while a fragment runs, so that none sees it half done.
 *
 * CPython runs handlers only on the thread that its runtime names as the main one. While that name is
 * blank, a signal is noted as usual and its handler waits. This takes no system call.
 */

#define PY_SSIZE_T_CLEAN
#define Py_BUILD_CORE_MODULE
#include <Python.h>
#include <internal/pycore_runtime.h>

#include "take_error.h"

static _Thread_local enum { OPEN, HELD, ABORTABLE } mode;
static _Thread_local PyObject *deferred; /* An exception that a handler has raised already. */
static PyObject *aborted;

static void block(void) {
    /* Other threads run no handlers. Nor is anything written if the runtime's layout is another. */
    if (mode == OPEN && _PyRuntime.main_thread != PyThread_get_thread_ident()) return;
    _PyRuntime.main_thread = 0;
    mode = HELD;
#if PY_VERSION_HEX < 0x030C0000
    /* Under a profiler, 3.11 spins on a request that it may not serve. Taking the GIL withdraws it. */
    if (_Py_atomic_load_relaxed(&PyInterpreterState_Get()->ceval.eval_breaker))
        PyEval_RestoreThread(PyEval_SaveThread());
#endif
}

/* Ends the deferral, and runs the handlers that have waited. Gives what one raised, or None. */
static PyObject *release(PyObject *module, PyObject *unused) {
    if (mode == OPEN && !deferred) Py_RETURN_NONE;
    if (mode != OPEN) _PyRuntime.main_thread = PyThread_get_thread_ident();
    mode = OPEN;
    PyObject *error = deferred;
    deferred = NULL;
    if (PyErr_CheckSignals() == 0) return error ? error : Py_NewRef(Py_None);
    Py_XDECREF(error);
    return take_error();
}

static PyObject *hold(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    block();
    if (mode != OPEN && count && args[0] == Py_True) mode = ABORTABLE;
    Py_RETURN_NONE;
}

static PyObject *poll_signals(PyObject *module, PyObject *unused) {
    PyObject *error = release(module, NULL);
    block();
    return error;
}

static PyObject *abort_if_interrupted(PyObject *module, PyObject *unused) {
    if (mode != ABORTABLE) Py_RETURN_NONE;
    PyObject *error = poll_signals(module, NULL);
    if (error == Py_None) {
        mode = ABORTABLE;
        return error;
    }
    PyErr_SetObject(aborted, error);
    Py_DECREF(error);
    return NULL;
}

static PyObject *defer(PyObject *module, PyObject *error) {
    Py_XSETREF(deferred, Py_NewRef(error));
    Py_RETURN_NONE;
}

static int is_signalled(void) {
#if PY_VERSION_HEX < 0x030D0000
    return _Py_atomic_load_relaxed(&_PyRuntime.ceval.signals_pending);
#else
    return _Py_atomic_load_int(&_PyRuntime.signals.is_tripped);
#endif
}

static int run_handlers(void *unused) { return PyErr_CheckSignals(); }

/* For a function that C code calls back, which would turn a handler's exception into its own. */
static PyObject *call_held(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!count) return PyErr_Format(PyExc_TypeError, "call_held() needs a function");
    int was_open = mode == OPEN;
    if (was_open) block();
    PyObject *result = PyObject_Vectorcall(args[0], args + 1, count - 1, NULL);
    if (was_open && mode != OPEN) {
        _PyRuntime.main_thread = PyThread_get_thread_ident();
        mode = OPEN;
        if (is_signalled()) Py_AddPendingCall(run_handlers, NULL); /* It may have been forgotten. */
    }
    return result;
}

static PyMethodDef methods[] = {
    {"hold", (PyCFunction)hold, METH_FASTCALL},
    {"release", release, METH_NOARGS},
    {"poll", poll_signals, METH_NOARGS},
    {"abort_if_interrupted", abort_if_interrupted, METH_NOARGS},
    {"call_held", (PyCFunction)call_held, METH_FASTCALL},
    {"defer", defer, METH_O},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_signals", NULL, -1, methods};

PyMODINIT_FUNC PyInit__signals(void) {
    PyObject *module = PyModule_Create(&definition);
    aborted = PyErr_NewException("sotjit.host._signals.Aborted", PyExc_BaseException, NULL);
    if (module && PyModule_AddObjectRef(module, "Aborted", aborted) < 0) Py_CLEAR(module);
    return module;
}
