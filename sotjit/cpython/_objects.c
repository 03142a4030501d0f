/* Looks into objects the way CPython does, without running any of the user's code. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

static int expect(int holds, const char *usage) {
    if (!holds) PyErr_SetString(PyExc_TypeError, usage);
    return holds;
}

static PyObject *missing;

static PyObject *lookup(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!expect(count == 2 && PyType_Check(args[0]) && PyUnicode_Check(args[1]),
                "lookup(class, name)"))
        return NULL;
    PyObject *found = _PyType_Lookup((PyTypeObject *)args[0], args[1]);
    return Py_NewRef(found ? found : missing);
}

static PyObject *instance_dict(PyObject *module, PyObject *object) {
    return PyObject_GenericGetDict(object, NULL);
}

static PyObject *is_generic(PyObject *module, PyObject *method) {
    if (!Py_IS_TYPE(method, &PyWrapperDescr_Type)) Py_RETURN_FALSE;
    void *slot = ((PyWrapperDescrObject *)method)->d_wrapped;
    return PyBool_FromLong(slot == PyObject_GenericGetAttr || slot == PyObject_GenericSetAttr);
}

static PyObject *distinct(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!expect(count > 1, "distinct(leading, offset, *objects)")) return NULL;
    Py_ssize_t leading = PyLong_AsSsize_t(args[0]), offset = PyLong_AsSsize_t(args[1]);
    if (PyErr_Occurred()) return NULL;
    size_t size = 4;
    while (size < 2 * (size_t)leading) size *= 2;
    const void **table = PyMem_Calloc(size, sizeof *table); /* The keys of the leading objects. */
    if (!table) return PyErr_NoMemory();
    int is_repeated = 0;
    for (Py_ssize_t i = 2; i < count && !is_repeated; i++) {
        const void *key = offset ? *(void **)((char *)args[i] + offset) : NULL;
        key = key ? key : args[i];
        size_t at = (uintptr_t)key * 0x9E3779B97F4A7C15u >> 32 & (size - 1);
        while (table[at] && table[at] != key) at = (at + 1) & (size - 1);
        is_repeated = table[at] != NULL;
        if (i - 2 < leading) table[at] = key;
    }
    PyMem_Free(table);
    return PyBool_FromLong(!is_repeated);
}

static PyObject *set_handled(PyObject *module, PyObject *exception) {
    PyErr_SetHandledException(exception);
    Py_RETURN_NONE;
}

/* In C, so that no frame of ours comes between the resume functions of a caller and its callee. */
static PyObject *enter(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!expect(count == 3 && PyCode_Check(args[0]), "enter(code, start, state)")) return NULL;
    PyObject *original = PyList_GetItem(args[2], PyLong_AsSsize_t(args[1]));
    if (!original || !expect(PyFunction_Check(original), "a frame's state starts with a function"))
        return NULL;
    PyObject *cells = PyFunction_GET_CLOSURE(original), *result = NULL, *argument = Py_None;
    Py_ssize_t size = cells ? PyTuple_GET_SIZE(cells) : 0;
    PyObject *function = PyFunction_New(args[0], PyFunction_GET_GLOBALS(original));
    PyObject *closure = function ? PyTuple_New(size + 1) : NULL;
    PyObject *state = closure ? PyCell_New(args[2]) : NULL;
    if (state) {
        for (Py_ssize_t i = 0; i < size; i++)
            PyTuple_SET_ITEM(closure, i, Py_NewRef(PyTuple_GET_ITEM(cells, i)));
        PyTuple_SET_ITEM(closure, size, state);
        if (PyFunction_SetClosure(function, closure) == 0)
            result = PyObject_Vectorcall(function, &argument,
                                         ((PyCodeObject *)args[0])->co_argcount, NULL);
    }
    Py_XDECREF(closure);
    Py_XDECREF(function);
    return result;
}

static PyMethodDef methods[] = {
    {"lookup", (PyCFunction)lookup, METH_FASTCALL},
    {"instance_dict", instance_dict, METH_O},
    {"is_generic", is_generic, METH_O},
    {"distinct", (PyCFunction)distinct, METH_FASTCALL},
    {"set_handled", set_handled, METH_O},
    {"enter", (PyCFunction)enter, METH_FASTCALL},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_objects", NULL, -1, methods};

PyMODINIT_FUNC PyInit__objects(void) {
    PyObject *module = PyModule_Create(&definition);
    /* It has a class of its own, so that it fails any guard on a type. */
    PyObject *cls = module ? PyObject_CallFunction((PyObject *)&PyType_Type, "s(){}", "Missing") : NULL;
    missing = cls ? PyObject_CallNoArgs(cls) : NULL;
    Py_XDECREF(cls);
    if (!missing || PyModule_AddObjectRef(module, "MISSING", missing) < 0) Py_CLEAR(module);
    return module;
}
