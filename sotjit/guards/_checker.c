/* Runs the checklists that compiler.py assembles.
 *
 * A checklist is a list of ints: the number of registers, then for each instruction its operation, its
 * number of operands and the operands. Operand i >= 0 is a register and ~i is a constant. Register 0
 * holds the state, and each read fills the next one. A read that raises counts as a failed check.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* In the order of `Opcode` in compiler.py. */
enum { ITEM, ATTRIBUTE, METHOD, LOOKUP, DICT, LENGTH, CALL, HAS_TYPE, IS, IS_NOT, EQUAL, LACKS,
       TRUE, FALSE, BODY };

#define ON_STACK 256
#define OPERAND(at) (code[at] < 0 ? constants[~code[at]] : registers[code[at]])

enum { CODE, GLOBALS, BUILTINS, CLOSURE, DEFAULTS, CONTENTS, NAMES };
static PyObject *names[NAMES], *missing;
static PyObject *misses; /* The errors of a read. Any other is passed on, as from a signal handler. */

static PyObject *call(const int *code, int count, PyObject **constants, PyObject **registers) {
    PyObject *few[16] = {NULL}, **args = count <= 16 ? few : PyMem_New(PyObject *, count);
    if (!args) return PyErr_NoMemory();
    for (int i = 0; i < count; i++) args[i] = OPERAND(i);
    PyObject *result = PyObject_Vectorcall(args[0], args + 1, count - 1, NULL);
    if (args != few) PyMem_Free(args);
    return result;
}

/* Most reads are of the functions that were inlined, whose fields need no look-up. */
static PyObject *attribute(PyObject *owner, PyObject *name) {
    PyObject *found = NULL;
    if (PyFunction_Check(owner)) {
        PyFunctionObject *function = (PyFunctionObject *)owner;
        found = name == names[CODE]       ? function->func_code
                : name == names[GLOBALS]  ? function->func_globals
                : name == names[BUILTINS] ? function->func_builtins
                : name == names[CLOSURE]  ? function->func_closure
                : name == names[DEFAULTS] ? function->func_defaults
                                          : NULL;
    } else if (PyCell_Check(owner) && name == names[CONTENTS]) {
        found = PyCell_GET(owner);
    }
    return found ? Py_NewRef(found) : PyObject_GetAttr(owner, name);
}

static PyObject *item(PyObject *container, PyObject *key) {
    if (!PyDict_CheckExact(container) && !PyODict_CheckExact(container))
        return PyObject_GetItem(container, key);
    return Py_XNewRef(PyDict_GetItemWithError(container, key));
}

/* (code, constants, state): the body's result, or None if a check fails. When `diagnosing`, the
 * body does not run, and a failure gives (the instruction's number, the registers so far). */
static PyObject *execute(PyObject *const *args, Py_ssize_t count, int diagnosing) {
    if (count != 3 || !PyBytes_Check(args[0]) || !PyTuple_Check(args[1]))
        return PyErr_Format(PyExc_TypeError, "expected a checklist's code, its constants and a state");
    const int *code = (const int *)PyBytes_AS_STRING(args[0]);
    PyObject **constants = &PyTuple_GET_ITEM(args[1], 0), *result = NULL, *few[ON_STACK];
    PyObject **registers = *code <= ON_STACK ? few : PyMem_New(PyObject *, *code);
    if (!registers) return PyErr_NoMemory();
    int filled = 0, done = 0, holds = 1;
    registers[filled++] = Py_NewRef(args[2]);
    for (code++; code[0] != BODY; code += 2 + code[1], done++) {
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
        case EQUAL: holds = PyObject_RichCompareBool(first, second, Py_EQ); break;
        case LACKS: holds = PySequence_Contains(first, second) == 0; break;
        case TRUE: holds = PyObject_IsTrue(first); break;
        case FALSE: holds = PyObject_Not(first); break;
        }
        if (code[0] <= CALL && (holds = read != NULL)) registers[filled++] = read;
        if (holds != 1) break;
    }
    if (holds == 1) {
        result = diagnosing ? Py_NewRef(Py_None) : call(code + 2, code[1], constants, registers);
    } else if (!PyErr_Occurred() || PyErr_ExceptionMatches(misses)) {
        PyErr_Clear();
        PyObject *values = diagnosing ? PyTuple_New(filled) : NULL;
        for (int i = 0; values && i < filled; i++) PyTuple_SET_ITEM(values, i, Py_NewRef(registers[i]));
        result = diagnosing ? Py_BuildValue("iN", done, values) : Py_NewRef(Py_None);
    }
    while (filled) {
        filled--;
        Py_DECREF(registers[filled]);
    }
    if (registers != few) PyMem_Free(registers);
    return result;
}

static PyObject *run(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    return execute(args, count, 0);
}

static PyObject *diagnose(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    return execute(args, count, 1);
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)run, METH_FASTCALL},
    {"diagnose", (PyCFunction)diagnose, METH_FASTCALL},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_checker", NULL, -1, methods};

PyMODINIT_FUNC PyInit__checker(void) {
    const char *texts[NAMES] = {"__code__",    "__globals__",  "__builtins__",
                                "__closure__", "__defaults__", "cell_contents"};
    for (int k = 0; k < NAMES; k++)
        if (!(names[k] = PyUnicode_InternFromString(texts[k]))) return NULL;
    PyObject *objects = PyImport_ImportModule("sotjit.cpython._objects");
    missing = objects ? PyObject_GetAttrString(objects, "MISSING") : NULL;
    Py_XDECREF(objects);
    misses = PyTuple_Pack(7, PyExc_LookupError, PyExc_AttributeError, PyExc_TypeError,
                          PyExc_ValueError, PyExc_ArithmeticError, PyExc_RuntimeError, PyExc_Warning);
    return missing && misses ? PyModule_Create(&definition) : NULL;
}
