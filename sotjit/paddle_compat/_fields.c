/* Reads fields of the C++ objects behind a Python object. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* The bytes of some fields that lie behind an object. `paths` has native ints: for each field its
 * size, a count, and that many offsets. Each offset but the last leads to a pointer, which is
 * followed. A field behind a null pointer reads as zeros. The caller vouches for the paths. */
static PyObject *gather(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyBytes_Check(args[1]))
        return PyErr_Format(PyExc_TypeError, "gather(object, paths)");
    const int *at = (const int *)PyBytes_AS_STRING(args[1]);
    const int *end = at + PyBytes_GET_SIZE(args[1]) / sizeof(int);
    char found[512];
    size_t used = 0;
    for (; at < end; used += at[0], at += 2 + at[1]) {
        if (end - at < 3 || at[1] < 1 || at[1] > end - at - 2 || (size_t)at[0] > sizeof found - used)
            return PyErr_Format(PyExc_ValueError, "a path is cut short, or its field is too large");
        const char *base = (const char *)args[0];
        for (int i = 2; base && i <= at[1]; i++) base = *(const char *const *)(base + at[i]);
        if (base) memcpy(found + used, base + at[1 + at[1]], at[0]);
        else memset(found + used, 0, at[0]);
    }
    return PyBytes_FromStringAndSize(found, used);
}

static PyMethodDef methods[] = {{"gather", (PyCFunction)gather, METH_FASTCALL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_fields", NULL, -1, methods};

PyMODINIT_FUNC PyInit__fields(void) { return PyModule_Create(&definition); }
