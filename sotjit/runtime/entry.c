/* The base class of decorated functions. A call of one enters the trampoline. */

#include "hook.h"

static PyObject *s_is_debugging;
static PyObject *get_tool, *debugger_id; /* Of `sys.monitoring`, from 3.12 on. */

int has_monitoring_debugger(void) {
    if (!get_tool) return 0;
    PyObject *name = PyObject_CallOneArg(get_tool, debugger_id);
    if (!name) PyErr_Clear();
    int found = name && name != Py_None;
    Py_XDECREF(name);
    return found;
}

typedef struct {
    PyObject_HEAD
    PyObject *target, *site;
    vectorcallfunc vectorcall;
} Entry;

/* The state of a call. Steals the arguments. */
static PyObject *state_of_call(Entry *self, PyObject *args, PyObject *kwargs) {
    if (self->target && self->site) return Py_BuildValue("[ONN]", self->target, args, kwargs);
    Py_XDECREF(args);
    Py_XDECREF(kwargs);
    return PyErr_Format(PyExc_TypeError, "the decorated function was not initialised");
}

/* Steals the state. */
static PyObject *enter(Entry *self, PyObject *state) {
    if (!state) return NULL;
    if (PyThreadState_Get()->c_tracefunc || has_monitoring_debugger()) {
        PyObject *answer = PyObject_CallMethodNoArgs((PyObject *)self, s_is_debugging);
        int runs_as_usual = answer == Py_False;
        if (answer == Py_True)
            Py_SETREF(answer, PyObject_Call(self->target, PyList_GET_ITEM(state, 1),
                                            PyList_GET_ITEM(state, 2)));
        if (!runs_as_usual) {
            Py_DECREF(state);
            return answer;
        }
        Py_DECREF(answer);
    }
    return trampoline(self->site, state, NULL, NULL);
}

static PyObject *entry_call(Entry *self, PyObject *args, PyObject *kwargs) {
    return enter(self, state_of_call(self, Py_NewRef(args), kwargs ? Py_NewRef(kwargs) : PyDict_New()));
}

/* Whether the arguments lie on the stack of a frame that is calling this very entry. */
static int is_called_by_bytecode(PyObject *self, PyObject *const *args, size_t flags) {
    _PyInterpreterFrame *frame = CURRENT_FRAME(PyThreadState_Get());
    if (!frame || !(flags & PY_VECTORCALL_ARGUMENTS_OFFSET) || !PyCode_Check(FRAME_CODE(frame))) return 0;
    PyObject **stack = frame->localsplus + FRAME_CODE(frame)->co_nlocalsplus;
    if (args <= stack || args > stack + FRAME_CODE(frame)->co_stacksize) return 0;
    return args[-1] == self || (!args[-1] && args > stack + 1 && args[-2] == self);
}

/* CPython moves the arguments of a Python function from the caller's stack, so that the function can
 * free a temporary. This does the same, and leaves None for the caller to release. */
static PyObject *entry_vectorcall(PyObject *self, PyObject *const *args, size_t flags, PyObject *names) {
    Py_ssize_t count = PyVectorcall_NARGS(flags), named = names ? PyTuple_GET_SIZE(names) : 0;
    PyObject *tuple = PyTuple_New(count), *kwargs = tuple ? PyDict_New() : NULL;
    for (Py_ssize_t k = 0; tuple && k < count; k++) PyTuple_SET_ITEM(tuple, k, Py_NewRef(args[k]));
    for (Py_ssize_t k = 0; kwargs && k < named; k++)
        if (PyDict_SetItem(kwargs, PyTuple_GET_ITEM(names, k), args[count + k]) < 0) Py_CLEAR(kwargs);
    if (!kwargs || Py_TYPE(self)->tp_call != (ternaryfunc)entry_call) {
        PyObject *result = kwargs ? Py_TYPE(self)->tp_call(self, tuple, kwargs) : NULL;
        Py_XDECREF(tuple);
        Py_XDECREF(kwargs);
        return result;
    }
    if (is_called_by_bytecode(self, args, flags))
        for (Py_ssize_t k = 0; k < count + named; k++) Py_SETREF(((PyObject **)args)[k], Py_NewRef(Py_None));
    if (Py_EnterRecursiveCall(" while calling a Python object")) {
        Py_DECREF(tuple);
        Py_DECREF(kwargs);
        return NULL;
    }
    PyObject *result = enter((Entry *)self, state_of_call((Entry *)self, tuple, kwargs));
    Py_LeaveRecursiveCall();
    return result;
}

static PyObject *entry_new(PyTypeObject *class, PyObject *args, PyObject *kwargs) {
    Entry *self = (Entry *)class->tp_alloc(class, 0);
    if (self) self->vectorcall = entry_vectorcall;
    class->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL; /* In 3.11, subclasses do not inherit it. */
    return (PyObject *)self;
}

static int entry_traverse(Entry *self, visitproc visit, void *arg) {
    Py_VISIT(self->target);
    Py_VISIT(self->site);
    return 0;
}

static int entry_clear(Entry *self) {
    Py_CLEAR(self->target);
    Py_CLEAR(self->site);
    return 0;
}

static void entry_dealloc(Entry *self) {
    PyObject_GC_UnTrack(self);
    entry_clear(self);
    Py_TYPE(self)->tp_free(self);
}

static PyMemberDef entry_members[] = {
    {"_target", T_OBJECT_EX, offsetof(Entry, target)},
    {"_site", T_OBJECT_EX, offsetof(Entry, site)},
    {NULL},
};

static PyTypeObject entry_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sotjit.runtime._hook.Entry",
    .tp_basicsize = sizeof(Entry),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = entry_new,
    .tp_vectorcall_offset = offsetof(Entry, vectorcall),
    .tp_call = (ternaryfunc)entry_call,
    .tp_traverse = (traverseproc)entry_traverse,
    .tp_clear = (inquiry)entry_clear,
    .tp_dealloc = (destructor)entry_dealloc,
    .tp_members = entry_members,
};

int add_entry_type(PyObject *module) {
    if (!(s_is_debugging = PyUnicode_InternFromString("_is_debugging"))) return -1;
    PyObject *monitoring = PySys_GetObject("monitoring");
    if (monitoring && (!(get_tool = PyObject_GetAttrString(monitoring, "get_tool")) ||
                       !(debugger_id = PyObject_GetAttrString(monitoring, "DEBUGGER_ID"))))
        return -1;
    return PyModule_AddType(module, &entry_type);
}
