/* Runs the checklists that compiler.py assembles. */

#include "checklist.h"

#define ON_STACK 256
#define MAX_FAST_PATHS 16 /* Recordings per checklist. The second half use no anchors. */

/* The items of `memory`, a list that a checklist keeps between runs. With no fast path, the first is
 * whether the last run passed, as only then is one recorded. */
enum { FAST_PATH, RECORDED, SEEN };

static PyObject *missing;
static PyObject *misses; /* The errors of a read. Any other is passed on, as from a signal handler. */

static PyObject *call(const int *code, int count, PyObject **constants, PyObject **registers) {
    PyObject *few[16] = {NULL}, **args = count <= 16 ? few : PyMem_New(PyObject *, count);
    if (!args) return PyErr_NoMemory();
    for (int i = 0; i < count; i++) args[i] = OPERAND(i);
    PyObject *result = PyObject_Vectorcall(args[0], args + 1, count - 1, NULL);
    if (args != few) PyMem_Free(args);
    return result;
}

static PyObject *attribute(PyObject *owner, PyObject *name) {
    PyObject **field = field_of(owner, name);
    return field && *field ? Py_NewRef(*field) : PyObject_GetAttr(owner, name);
}

static PyObject *item(PyObject *container, PyObject *key) {
    if (!PyDict_CheckExact(container) && !PyODict_CheckExact(container))
        return PyObject_GetItem(container, key);
    return Py_XNewRef(PyDict_GetItemWithError(container, key));
}

static void keep(PyObject *memory, int place, PyObject *new) {
    if (new) PyList_SetItem(memory, place, new);
}

/* (code, constants, memory, state): the body's result, or None if a check fails. When `diagnosing`,
 * the body does not run, and a failure gives (the instruction's number, the registers so far). */
static PyObject *execute(PyObject *const *args, Py_ssize_t count, int diagnosing) {
    if (count != 4 || !PyBytes_Check(args[0]) || !PyTuple_Check(args[1]) || !PyList_Check(args[2]))
        return PyErr_Format(PyExc_TypeError, "expected a checklist's three parts and a state");
    const int *whole = (const int *)PyBytes_AS_STRING(args[0]), *code = NULL;
    PyObject **constants = &PyTuple_GET_ITEM(args[1], 0), *result = NULL, *few[ON_STACK];
    PyObject **registers = *whole <= ON_STACK ? few : PyMem_New(PyObject *, *whole);
    if (!registers) return PyErr_NoMemory();
    memset(registers, 0, *whole * sizeof *registers);
    int filled = 0, done = 0, holds = 1;
    registers[filled++] = Py_NewRef(args[3]);

    PyObject *fast_path = Py_NewRef(PyList_GET_ITEM(args[2], FAST_PATH));
    PyObject *seen = PyList_GET_ITEM(args[2], SEEN);
    long recorded = PyLong_AsLong(PyList_GET_ITEM(args[2], RECORDED));
    int is_fast = !diagnosing && PyBytes_Check(fast_path);
    Recording *recording = NULL;
    if (!diagnosing && fast_path == Py_True && recorded < MAX_FAST_PATHS)
        recording = begin_recording(whole, PyBytes_GET_SIZE(args[0]) / sizeof(int), seen,
                                    recorded < MAX_FAST_PATHS / 2);
    code = is_fast ? enter_group(fast_path, seen, 0, NULL, registers) : whole + 1;
    for (; code && code[0] != BODY; code += 2 + code[1], done++) {
        if (code[0] == SKIP) {
            filled += code[2];
            continue;
        }
        if (code[0] == ANCHOR) {
            if (enter_group(fast_path, seen, code[3], OPERAND(2), registers)) continue;
            code = NULL;
            break;
        }
        PyObject *first = OPERAND(2), *second = code[1] > 1 ? OPERAND(3) : NULL, *read = NULL;
        Py_ssize_t length;
        switch (code[0]) {
        case ITEM: read = item(first, second); break;
        case ATTRIBUTE: read = attribute(first, second); break;
        case METHOD: read = PyObject_CallMethodNoArgs(first, second); break;
        case LOOKUP:
            read = _PyType_Lookup((PyTypeObject *)first, second);
            read = Py_NewRef(read ? read : missing);
            break;
        case DICT: read = PyObject_GenericGetDict(first, NULL); break;
        case LENGTH: read = (length = PyObject_Size(first)) < 0 ? NULL : PyLong_FromSsize_t(length); break;
        case CALL: read = call(code + 2, code[1], constants, registers); break;
        case HAS_TYPE: holds = (PyObject *)Py_TYPE(first) == second; break;
        case IS: holds = first == second; break;
        case IS_NOT: holds = first != second; break;
        case REFERS: holds = first != Py_None && first == REFERENT(second); break;
        case EQUAL: holds = PyObject_RichCompareBool(first, second, Py_EQ); break;
        case LACKS: holds = PySequence_Contains(first, second) == 0; break;
        case TRUE: holds = PyObject_IsTrue(first); break;
        case FALSE: holds = PyObject_Not(first); break;
        }
        if (code[0] <= CALL && (holds = read != NULL)) registers[filled++] = read;
        if (holds != 1) break;
        if (recording) record(recording, code, constants, registers);
    }
    if (recording) {
        if (holds == 1) record(recording, code, constants, registers);
        PyObject *type, *error, *traceback;
        PyErr_Fetch(&type, &error, &traceback);
        PyObject *made = end_recording(recording, holds == 1);
        keep(args[2], FAST_PATH, made ? made : Py_NewRef(Py_False));
        keep(args[2], RECORDED, PyLong_FromLong(recorded + (holds == 1)));
        PyErr_Restore(type, error, traceback); /* With no memory for a fast path, it does without. */
    } else if (!diagnosing && !(is_fast && code)) {
        keep(args[2], FAST_PATH, PyBool_FromLong(code && holds == 1));
    }
    if (!code) { /* The fast path was out of date. Some guards count references, so drop ours. */
        for (int k = *whole - 1; k >= 0; k--) Py_CLEAR(registers[k]);
        result = execute(args, count, diagnosing);
    } else if (holds == 1) {
        result = diagnosing ? Py_NewRef(Py_None) : call(code + 2, code[1], constants, registers);
    } else if (!PyErr_Occurred() || PyErr_ExceptionMatches(misses)) {
        PyErr_Clear();
        PyObject *values = diagnosing ? PyTuple_New(filled) : NULL;
        for (int i = 0; values && i < filled; i++) PyTuple_SET_ITEM(values, i, Py_NewRef(registers[i]));
        result = diagnosing ? Py_BuildValue("iN", done, values) : Py_NewRef(Py_None);
    }
    for (int k = *whole - 1; k >= 0; k--) Py_XDECREF(registers[k]);
    Py_DECREF(fast_path);
    if (registers != few) PyMem_Free(registers);
    return result;
}

static PyObject *run(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    return execute(args, count, 0);
}

static PyObject *diagnose(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    return execute(args, count, 1);
}

static PyObject *configure(PyObject *module, PyObject *paths) {
    if (!PyDict_CheckExact(paths)) return PyErr_Format(PyExc_TypeError, "expected a dict of paths");
    set_deciding_words(paths);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"configure", configure, METH_O},
    {"run", (PyCFunction)run, METH_FASTCALL},
    {"diagnose", (PyCFunction)diagnose, METH_FASTCALL},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_checker", NULL, -1, methods};

PyMODINIT_FUNC PyInit__checker(void) {
    PyObject *objects = PyImport_ImportModule("sotjit.cpython._objects");
    missing = objects ? PyObject_GetAttrString(objects, "MISSING") : NULL;
    Py_XDECREF(objects);
    misses = PyTuple_Pack(7, PyExc_LookupError, PyExc_AttributeError, PyExc_TypeError,
                          PyExc_ValueError, PyExc_ArithmeticError, PyExc_RuntimeError, PyExc_Warning);
    return missing && misses && load_field_names() == 0 ? PyModule_Create(&definition) : NULL;
}
