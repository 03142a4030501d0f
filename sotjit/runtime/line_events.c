/* Has CPython call `enter_line` (regions.c) at the statements of watched code objects, and only there.
 *
 * From 3.12 on, `sys.monitoring` does just that. In 3.11 a trace function sees all code, and slows
 * it down. So the frame hook turns it on for watched frames alone, and both go to sleep while a
 * thread makes no tensors. The trace function is set in C, and `sys.gettrace()` does not show it.
 * Where the program has its own, as a debugger does, all statements run in CPython.
 */

#include "hook.h"

#if PY_VERSION_HEX < 0x030C0000
#define PyUnstable_Eval_RequestCodeExtraIndex _PyEval_RequestCodeExtraIndex
#define PyUnstable_Code_GetExtra _PyCode_GetExtra
#define PyUnstable_Code_SetExtra _PyCode_SetExtra
#endif

_Thread_local int muted;
_Thread_local unsigned long long events;
static Py_ssize_t table_index = -1, watched_codes;

/* A list with a `Line` or None for each code unit, or NULL if the code is not watched. */
static PyObject *table_of(PyCodeObject *code) {
    void *table = NULL;
    if (watched_codes) PyUnstable_Code_GetExtra((PyObject *)code, table_index, &table);
    return table;
}

static PyObject *line_at(_PyInterpreterFrame *frame) {
    PyObject *table = table_of(FRAME_CODE(frame));
    return table ? PyList_GET_ITEM(table, _PyInterpreterFrame_LASTI(frame)) : Py_None;
}

#if PY_VERSION_HEX >= 0x030C0000

static PyObject *disable_event;

static PyObject *on_line(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    PyThreadState *thread = PyThreadState_Get();
    _PyInterpreterFrame *frame = CURRENT_FRAME(thread);
    if (!frame || !count || (PyObject *)FRAME_CODE(frame) != args[0]) Py_RETURN_NONE;
    PyObject *line = line_at(frame);
    if (line == Py_None) return Py_NewRef(disable_event);
    if (muted || thread->c_tracefunc || has_monitoring_debugger()) Py_RETURN_NONE;
    return enter_line(frame, line) < 0 ? NULL : Py_NewRef(Py_None);
}

void mute(int change) { muted += change; }
void note_tensor_work(void) {}
void watch_this_thread(void) {}
int watching_needs_hook(void) { return 0; }
static void update_watching(void) {}

PyObject *evaluate_watching(PyThreadState *thread, _PyInterpreterFrame *frame, int throwing) {
    return previous(thread, frame, throwing);
}

#else

enum { PATIENCE = 5000 }; /* Calls and lines with no tensor made, after which a thread sleeps. */

static _Thread_local int idle_events, wakings;
static int deep_threads; /* Those that are past MAX_HOOK_DEPTH. */

/* The hook serves all threads. It can go while a thread sleeps only if no other has hot code. */
static enum { NO_THREAD, ONE_THREAD, MANY_THREADS } hot_threads;
static _Thread_local int is_hot;
static int is_resting; /* The one hot thread is asleep or muted. */

static int on_trace(PyObject *, PyFrameObject *, int, PyObject *);

static int is_awake(void) { return idle_events <= PATIENCE; }

static void set_tracing(PyThreadState *thread, int is_on) {
    if (thread->c_tracefunc && thread->c_tracefunc != on_trace) return;
    thread->c_tracefunc = is_on && watched_codes ? on_trace : NULL;
    int is_used = !thread->tracing && (thread->c_tracefunc || thread->c_profilefunc);
    thread->cframe->use_tracing = is_used ? 255 : 0;
}

int watching_needs_hook(void) {
    return watched_codes && !deep_threads && (hot_threads == MANY_THREADS || !is_resting);
}

static void update_watching(void) {
    if (is_hot) is_resting = muted || !is_awake();
    update_hook();
}

static void count_event(PyThreadState *thread) {
    events += is_awake();
    if (!is_awake() || ++idle_events <= PATIENCE) return;
    set_tracing(thread, 0);
    update_watching();
}

/* The frames that are running have not come through the hook, so all of them get line events. */
static void wake(void) {
    idle_events = 0;
    wakings++;
    set_tracing(PyThreadState_Get(), 1);
    update_watching();
}

void note_tensor_work(void) {
    if (!is_awake()) wake();
    idle_events = 0;
}

void watch_this_thread(void) {
    if (!is_hot && hot_threads != MANY_THREADS) hot_threads++;
    is_hot = 1;
    wake();
}

void mute(int change) {
    muted += change;
    if (watched_codes) update_watching();
}

static int on_trace(PyObject *unused, PyFrameObject *frame, int event, PyObject *argument) {
    if (event != PyTrace_LINE || muted) return 0;
    PyObject *line = line_at(frame->f_frame);
    if (!watched_codes) set_tracing(PyThreadState_Get(), 0);
    count_event(PyThreadState_Get());
    return line == Py_None ? 0 : enter_line(frame->f_frame, line);
}

PyObject *evaluate_watching(PyThreadState *thread, _PyInterpreterFrame *frame, int throwing) {
    if (muted || !watched_codes || thread->tracing) return previous(thread, frame, throwing);
    count_event(thread);
    int was_tracing = thread->c_tracefunc == on_trace, woken = wakings;
    int is_deep = ++hook_depth == MAX_HOOK_DEPTH;
    if (is_deep) deep_threads++, update_hook();
    set_tracing(thread, is_awake() && table_of(FRAME_CODE(frame)));
    PyObject *result = previous(thread, frame, throwing);
    set_tracing(thread, is_awake() && (was_tracing || woken != wakings));
    if (is_deep) deep_threads--, update_hook();
    hook_depth--;
    return result;
}

#endif

static void free_table(void *table) {
    if (!table) return;
    watched_codes--;
    Py_DECREF((PyObject *)table);
}

static PyObject *set_lines(PyObject *module, PyObject *args) {
    PyCodeObject *code;
    PyObject *table;
    if (!PyArg_ParseTuple(args, "O!O", &PyCode_Type, &code, &table)) return NULL;
    if (table != Py_None && (!PyList_CheckExact(table) || PyList_GET_SIZE(table) != Py_SIZE(code)))
        return PyErr_Format(PyExc_TypeError, "expected None, or a list with an item for each code unit");
    if (table_index < 0 && (table_index = PyUnstable_Eval_RequestCodeExtraIndex(free_table)) < 0)
        return PyErr_Format(PyExc_RuntimeError, "code objects have no room for another tool's data");
    PyObject *old = Py_XNewRef(table_of(code)), *new = table == Py_None ? NULL : Py_NewRef(table);
    if (PyUnstable_Code_SetExtra((PyObject *)code, table_index, new) < 0) return NULL;
    watched_codes += new != NULL;
    Py_XDECREF(old); /* Only now, as that may run any code. */
    update_watching();
    Py_RETURN_NONE;
}

static PyObject *watch_thread(PyObject *module, PyObject *unused) {
    watch_this_thread();
    Py_RETURN_NONE;
}

static PyObject *events_seen(PyObject *module, PyObject *unused) { return PyLong_FromUnsignedLongLong(events); }

static PyMethodDef methods[] = {
    {"events_seen", events_seen, METH_NOARGS},
    {"set_lines", set_lines, METH_VARARGS},
    {"watch_thread", watch_thread, METH_NOARGS},
#if PY_VERSION_HEX >= 0x030C0000
    {"on_line", (PyCFunction)on_line, METH_FASTCALL},
#endif
    {NULL},
};

int add_line_events(PyObject *module) {
#if PY_VERSION_HEX >= 0x030C0000
    if (!(disable_event = PyObject_GetAttrString(PySys_GetObject("monitoring"), "DISABLE"))) return -1;
#endif
    return PyModule_AddFunctions(module, methods);
}
