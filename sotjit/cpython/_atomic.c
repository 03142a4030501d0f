/* Commits a fragment's mutations. It runs no bytecode, so no other thread comes in between. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* Calls the function at `start` in a tuple with the items after it. */
static PyObject *call_items(PyObject *tuple, Py_ssize_t start) {
    if (!PyTuple_Check(tuple) || PyTuple_GET_SIZE(tuple) <= start)
        return PyErr_Format(PyExc_SystemError, "expected a tuple of a function and its arguments");
    PyObject **items = &PyTuple_GET_ITEM(tuple, start);
    return PyObject_Vectorcall(items[0], items + 1, PyTuple_GET_SIZE(tuple) - start - 1, NULL);
}

/* Whether a check, (expected, function, *args), still holds. A read that fails is a change. */
static int is_unchanged(PyObject *check) {
    PyObject *found = call_items(check, 1);
    if (!found) return PyErr_Clear(), 0;
    PyObject *expected = PyTuple_GET_ITEM(check, 0);
    int same = found == expected || (PyLong_CheckExact(found) && PyLong_CheckExact(expected) &&
                                     PyObject_RichCompareBool(found, expected, Py_EQ) == 1);
    Py_DECREF(found);
    return same;
}

static PyObject *commit(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count < 1 || !PyTuple_Check(args[0]))
        return PyErr_Format(PyExc_TypeError, "commit(checks, *mutations)");
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(args[0]); k++)
        if (!is_unchanged(PyTuple_GET_ITEM(args[0], k))) Py_RETURN_FALSE;
    for (Py_ssize_t k = 1; k < count; k++) {
        PyObject *result = call_items(args[k], 0);
        if (!result) return NULL;
        Py_DECREF(result);
    }
    Py_RETURN_TRUE;
}

static PyObject *augment(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 5 && count != 6)
        return PyErr_Format(PyExc_TypeError, "augment(operator, operand, read, write, *location)");
    Py_ssize_t length = count - 4;
    PyObject *location[3] = {args[4], args[count - 1]};
    PyObject *old = PyObject_Vectorcall(args[2], location, length, NULL);
    PyObject *new = old ? PyObject_CallFunctionObjArgs(args[0], old, args[1], NULL) : NULL;
    location[length] = new;
    PyObject *result = new ? PyObject_Vectorcall(args[3], location, length + 1, NULL) : NULL;
    Py_XDECREF(old);
    Py_XDECREF(new);
    return result;
}

static PyObject *is_only_thread(PyObject *module, PyObject *unused) {
    PyThreadState *self = PyThreadState_Get();
    return PyBool_FromLong(!self->prev && !self->next);
}

static PyMethodDef methods[] = {
    {"commit", (PyCFunction)commit, METH_FASTCALL},
    {"augment", (PyCFunction)augment, METH_FASTCALL},
    {"is_only_thread", is_only_thread, METH_NOARGS},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_atomic", NULL, -1, methods};

PyMODINIT_FUNC PyInit__atomic(void) { return PyModule_Create(&definition); }
