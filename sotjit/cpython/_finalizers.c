/* Tells whether freeing an object could run a finalizer: `__del__`, a weak reference's callback, or
 * the closing of a file or generator. It follows references as the collector does.
 *
 * Reference counts play no part below the top, as the tracer and the guards add references of their
 * own. So the answer may be yes for an object whose finalizable parts live on.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

enum { MOST_VISITS = 1 << 14, MOST_CONTAINERS = 512, TABLE = 2 * MOST_CONTAINERS };
enum { FOUND = 1, TOO_MANY }; /* The second: more objects than a guard has time for. */

static PyObject *lasting_class, *is_users; /* See `configure`. */

typedef struct {
    Py_ssize_t visits, containers;
    int enters_layers;
    PyObject *callbacks;   /* They are judged afterwards, as no Python code may run meanwhile. */
    PyObject *seen[TABLE]; /* A hash set, which is cleared when the first container is met. */
} Walk;

static int is_layer(PyObject *object) {
    return PyObject_TypeCheck(object, (PyTypeObject *)lasting_class);
}

static int is_new(Walk *walk, PyObject *object) {
    if (!walk->containers) memset(walk->seen, 0, sizeof walk->seen);
    size_t at = ((size_t)object >> 4) % TABLE;
    for (; walk->seen[at]; at = (at + 1) % TABLE)
        if (walk->seen[at] == object) return 0;
    walk->seen[at] = object;
    walk->containers++;
    return 1;
}

/* Searches an object for finalizers. Gives 0 for none, FOUND, TOO_MANY, or -1 for an error. */
static int visit(PyObject *object, void *context) {
    Walk *walk = context;
    PyTypeObject *class = Py_TYPE(object);
    if (++walk->visits > MOST_VISITS || walk->containers == MOST_CONTAINERS) return TOO_MANY;
    if (PyType_Check(object) || PyModule_Check(object) || PyCode_Check(object)) return 0;
    if (class->tp_finalize || class->tp_del) return FOUND;
    if (class->tp_weaklistoffset) {
        PyWeakReference *each = *(PyWeakReference **)PyObject_GET_WEAKREFS_LISTPTR(object);
        for (; each; each = each->wr_next)
            if (each->wr_callback && PyList_Append(walk->callbacks, each->wr_callback) < 0) return -1;
    }
    int lasts = walk->containers && !walk->enters_layers && is_layer(object);
    if (!PyObject_IS_GC(object) || lasts || !is_new(walk, object)) return 0;
    if (!PyFunction_Check(object)) return class->tp_traverse(object, visit, walk);
    PyObject *closure = PyFunction_GET_CLOSURE(object), *defaults = PyFunction_GET_DEFAULTS(object);
    int found = closure ? visit(closure, walk) : 0;
    return found || !defaults ? found : visit(defaults, walk);
}

/* Whether only the caller and so many `holders`, such as a state, refer to `objects[at]`. */
static int is_last(PyObject *const *objects, Py_ssize_t count, Py_ssize_t at, long holders) {
    Py_ssize_t others = Py_REFCNT(objects[at]), own = 1 + holders;
    if (others > own * count) return 0;
    for (Py_ssize_t k = 0; k < count; k++) others -= own * (objects[k] == objects[at]);
    return others <= 0;
}

static long holders_in(PyObject *const *args, Py_ssize_t count) {
    if (count) return PyLong_AsLong(args[0]);
    PyErr_SetString(PyExc_TypeError, "expected the number of holders");
    return -1;
}

typedef enum { DISPLACED, OWNED, IF_OWNED } Kind;

static PyObject *search(PyObject *const *objects, Py_ssize_t count, Kind kind, long holders) {
    Walk walk;
    if (!lasting_class) return PyErr_Format(PyExc_SystemError, "configure() was not called");
    if (!(walk.callbacks = PyList_New(0))) return NULL;
    int found = 0;
    for (Py_ssize_t k = 0; !found && k < count; k++) {
        walk.visits = walk.containers = walk.enters_layers = 0;
        if (kind != IF_OWNED || is_last(objects, count, k, holders)) found = visit(objects[k], &walk);
        /* A variable that leads to that much, such as a loop's iterator, is sharing it. */
        if (kind != DISPLACED && found == TOO_MANY) found = 0;
        if (!found && kind == DISPLACED && is_layer(objects[k])) { /* Its sublayers go with it. */
            walk.visits = walk.containers = 0;
            walk.enters_layers = 1;
            if ((found = visit(objects[k], &walk)) == TOO_MANY) found = 0;
        }
    }
    for (Py_ssize_t k = 0; !found && k < PyList_GET_SIZE(walk.callbacks); k++) {
        PyObject *answer = PyObject_CallOneArg(is_users, PyList_GET_ITEM(walk.callbacks, k));
        found = answer ? answer == Py_True : -1;
        Py_XDECREF(answer);
    }
    Py_DECREF(walk.callbacks);
    return found < 0 ? NULL : PyBool_FromLong(found);
}

static PyObject *may_finalize(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    return search(args, count, DISPLACED, 0);
}

static PyObject *last_may_finalize(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    long holders = holders_in(args, count);
    return holders < 0 ? NULL : search(args + 1, count - 1, IF_OWNED, holders);
}

static PyObject *are_last(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    long holders = holders_in(args, count);
    if (holders < 0) return NULL;
    for (Py_ssize_t k = 0; k < count - 1; k++)
        if (!is_last(args + 1, count - 1, k, holders)) Py_RETURN_FALSE;
    Py_RETURN_TRUE;
}

static PyObject *last_references(PyObject *module, PyObject *args) {
    long holders;
    PyObject *list;
    if (!PyArg_ParseTuple(args, "lO!", &holders, &PyList_Type, &list)) return NULL;
    Py_ssize_t count = PyList_GET_SIZE(list);
    PyObject *answers = PyTuple_New(count);
    for (Py_ssize_t k = 0; answers && k < count; k++) {
        PyObject **objects = &PyList_GET_ITEM(list, 0);
        int is_owned = is_last(objects, count, k, holders);
        PyObject *answer = is_owned ? search(objects + k, 1, OWNED, 0) : Py_NewRef(Py_None);
        PyTuple_SET_ITEM(answers, k, answer);
        if (!answer) Py_CLEAR(answers);
    }
    return answers;
}

static PyObject *configure(PyObject *module, PyObject *args) {
    if (!PyArg_ParseTuple(args, "O!O", &PyType_Type, &lasting_class, &is_users)) return NULL;
    Py_INCREF(args); /* It keeps them alive for good. */
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"configure", configure, METH_VARARGS},
    {"may_finalize", (PyCFunction)may_finalize, METH_FASTCALL},
    {"last_may_finalize", (PyCFunction)last_may_finalize, METH_FASTCALL},
    {"are_last", (PyCFunction)are_last, METH_FASTCALL},
    {"last_references", last_references, METH_VARARGS},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_finalizers", NULL, -1, methods};

PyMODINIT_FUNC PyInit__finalizers(void) { return PyModule_Create(&definition); }
