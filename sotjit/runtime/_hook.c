/* The PEP 523 frame hook, and the trampoline that runs a call as a series of fragments.
 *
 * A fragment does not call the next one. It returns (resume, payload): what CPython must run at the
 * graph break, and the state to run it on. So for
 *
 *     def f(x):
 *         y = x * 2
 *         print(y)
 *         return y + 1
 *
 * the trampoline's loop goes
 *
 *     the site of the call    its fragment computes y and returns (resume, the frame's state)
 *     the resume function     CPython calls `print`, and names the next site
 *     the site after `print`  its fragment computes y + 1 and returns (None, the result)
 *
 * The hook is on while CPython runs a resume function, and sends the functions that are called
 * meanwhile to their own sites. Both are in C, so that no frame of ours stands between the user's.
 * In 3.11, `--auto` needs the hook as well (line_events.c).
 * code_cache.py defines sites and scopes, and codegen/resume.py the fields of a resume.
 */

#include "hook.h"

#include "../host/take_error.h"

static _Thread_local PyObject *scope; /* Whose sites this thread's frames go to; NULL for none. */
_Thread_local int hook_depth;
static int hooked_threads;
_PyFrameEvalFunction previous = _PyEval_EvalFrameDefault;
unsigned long long cache_hits;
static PyObject *s_fragments, *s_miss, *s_interrupt, *s_found, *s_discover;

PyObject *hold_signals, *call_held, *defer_error;
static PyObject *release_signals;

static PyObject *evaluate(PyThreadState *, _PyInterpreterFrame *, int);

/* The hook is installed only while some thread has a scope, or line_events.c needs it. That gives way
 * to another hook, such as Paddle's. */
void update_hook(void) {
    PyInterpreterState *interpreter = PyInterpreterState_Get();
    _PyFrameEvalFunction current = _PyInterpreterState_GetEvalFrameFunc(interpreter);
    _PyFrameEvalFunction other = current == evaluate ? previous : current;
    if (watching_needs_hook() && other == _PyEval_EvalFrameDefault) {
        previous = other;
        _PyInterpreterState_SetEvalFrameFunc(interpreter, evaluate);
    } else if (!hooked_threads && current == evaluate) {
        _PyInterpreterState_SetEvalFrameFunc(interpreter, previous);
    }
}

/* Returns the old scope. Another hook may have replaced or removed ours since the last switch. */
static PyObject *switch_scope(PyObject *next) {
    PyObject *old = scope;
    if (!next && !old) return NULL;
    PyInterpreterState *interpreter = PyInterpreterState_Get();
    _PyFrameEvalFunction current = _PyInterpreterState_GetEvalFrameFunc(interpreter);
    hooked_threads += (next != NULL) - (old != NULL);
    if (next && current != evaluate) {
        previous = current;
        _PyInterpreterState_SetEvalFrameFunc(interpreter, evaluate);
    } else if (!hooked_threads) {
        update_hook();
    }
    scope = next;
    return old;
}

/* Runs the signal handlers that have waited. Gives the exception that one has raised, or NULL. */
PyObject *run_signal_handlers(void) {
    PyObject *error = PyObject_CallNoArgs(release_signals);
    if (error == Py_None) Py_CLEAR(error);
    return error;
}

/* Runs those handlers after work that may have ended in `failure`, which it steals. Gives the
 * exception to raise, or NULL. */
PyObject *first_error(PyObject *failure) {
    PyObject *error = run_signal_handlers();
    if (error && failure) PyException_SetContext(error, failure);
    return error ? error : failure;
}

PyObject *throw(PyObject *error) {
    PyErr_Restore(Py_NewRef(Py_TYPE(error)), error, PyException_GetTraceback(error));
    return NULL;
}

/* Runs the first fragment whose guards hold, or has the site make one. Gives (resume, payload), or
 * True if the fragment has met another thread and done nothing. It leaves signal handlers waiting. */
static PyObject *dispatch(PyObject *site, PyObject *state) {
    PyObject *fragments = PyObject_GetAttr(site, s_fragments);
    if (!fragments) return NULL;
    Py_XDECREF(PyObject_CallNoArgs(hold_signals));
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(fragments); i++) {
        PyObject *outcome = PyObject_CallOneArg(PyTuple_GET_ITEM(fragments, i), state);
        if (outcome != Py_None) {
            cache_hits++;
            Py_DECREF(fragments);
            return outcome;
        }
        Py_DECREF(outcome);
    }
    PyObject *error = run_signal_handlers();
    PyObject *outcome =
        error ? throw(error) : PyObject_CallMethodObjArgs(site, s_miss, state, fragments, NULL);
    Py_DECREF(fragments);
    return outcome;
}

/* Another compiler's hook, such as Paddle's, must not be handed the frames of this one. */
static PyObject *dispatch_unhooked(PyObject *site, PyObject *state) {
    PyInterpreterState *interpreter = PyInterpreterState_Get();
    _PyFrameEvalFunction other = _PyInterpreterState_GetEvalFrameFunc(interpreter);
    if (other == _PyEval_EvalFrameDefault || other == evaluate) return dispatch(site, state);
    _PyInterpreterState_SetEvalFrameFunc(interpreter, _PyEval_EvalFrameDefault);
    PyObject *outcome = dispatch(site, state);
    if (_PyInterpreterState_GetEvalFrameFunc(interpreter) == _PyEval_EvalFrameDefault)
        _PyInterpreterState_SetEvalFrameFunc(interpreter, other);
    return outcome;
}

/* An exception has come between two fragments, as on Ctrl-C. The suspended frames of a site or a resume
 * must get it. Steals the error. */
static PyObject *interrupt(PyObject *suspended, PyObject *state, PyObject *error) {
    PyObject *outcome = PyObject_CallMethodObjArgs(suspended, s_interrupt, state, error, NULL);
    if (outcome == Py_None) {
        Py_DECREF(outcome);
        return throw(error);
    }
    Py_DECREF(error);
    return outcome;
}

/* Gives (resume, payload) for a state. A signal that came meanwhile is handled where the fragment ends. */
static PyObject *advance(PyObject *site, PyObject *state) {
    for (;;) {
        PyObject *outcome = dispatch_unhooked(site, state);
        PyObject *error = first_error(outcome ? NULL : take_error());
        if (outcome == Py_True) Py_CLEAR(outcome);
        if (!error && outcome) return outcome;
        if (!error) continue;
        if (!outcome) return interrupt(site, state, error);
        PyObject *resume = PyTuple_GET_ITEM(outcome, 0), *payload = PyTuple_GET_ITEM(outcome, 1);
        PyObject *instead = resume == Py_None ? NULL : interrupt(resume, payload, error);
        Py_DECREF(outcome);
        return resume == Py_None ? throw(error) : instead;
    }
}

/* A frame frees its variables from the first on, and a list or tuple would start at the last. */
void release_in_order(PyObject *values) {
    PyObject **items = PySequence_Fast_ITEMS(values);
    for (Py_ssize_t k = 0; Py_REFCNT(values) == 1 && k < Py_SIZE(values); k++)
        Py_SETREF(items[k], Py_NewRef(Py_None));
}

/* Runs one call, whose state is [function, args, kwargs], and steals that list. A call that came
 * from the hook has a `frame`, and `*evaluated` tells whether that frame was run as it is. */
PyObject *trampoline(PyObject *site, PyObject *state, _PyInterpreterFrame *frame, int *evaluated) {
    PyThreadState *thread = PyThreadState_Get();
    PyObject *outer = switch_scope(NULL), *result = NULL;
    PyObject *handled = Py_XNewRef(thread->exc_info->exc_value);
    Py_INCREF(site);
    mute(1);
    for (int is_call = 1;; is_call = 0) {
        PyObject *outcome = advance(site, state);
        if (is_call && Py_REFCNT(state) == 1) release_in_order(PyList_GET_ITEM(state, 1));
        release_in_order(state);
        Py_CLEAR(state);
        if (!outcome) break;
        PyObject *resume = PyTuple_GET_ITEM(outcome, 0), *payload = PyTuple_GET_ITEM(outcome, 1);
        if (resume == Py_None) {
            result = Py_NewRef(payload);
            Py_DECREF(outcome);
            break;
        }
        PyObject *run = PyTuple_GET_ITEM(resume, 0), *hooked = PyTuple_GET_ITEM(resume, 1);
        int final = PyTuple_GET_ITEM(resume, 2) == Py_True;
        state = Py_NewRef(payload);
        switch_scope(hooked == Py_None ? NULL : hooked);
        if (PyTuple_CheckExact(run)) {
            int truth = PyList_GET_ITEM(state, PyList_GET_SIZE(state) - 1) == Py_True;
            result = Py_NewRef(PyTuple_GET_ITEM(run, truth));
        } else if (run != Py_None) {
            result = PyObject_CallOneArg(run, state);
        } else if (frame) {
            *evaluated = 1;
            Py_CLEAR(state);
            result = previous(thread, frame, 0);
        } else {
            result = PyObject_Call(PyList_GET_ITEM(state, 0), PyList_GET_ITEM(state, 1),
                                   PyList_GET_ITEM(state, 2));
        }
        switch_scope(NULL);
        Py_DECREF(outcome);
        if (final || !result) break;

        /* The resume gave (*pushed, (kept, site)). */
        PyObject *exit = PyTuple_GET_ITEM(result, PyTuple_GET_SIZE(result) - 1);
        Py_ssize_t kept = PyLong_AsSsize_t(PyTuple_GET_ITEM(exit, 0));
        Py_SETREF(site, Py_NewRef(PyTuple_GET_ITEM(exit, 1)));
        int failed = PyList_SetSlice(state, kept, PY_SSIZE_T_MAX, result) < 0 ||
                     PyList_SetSlice(state, PyList_GET_SIZE(state) - 1, PY_SSIZE_T_MAX, NULL) < 0;
        Py_CLEAR(result);
        if (failed) break;
    }
    Py_XDECREF(state);
    Py_DECREF(site);
    Py_XSETREF(thread->exc_info->exc_value, handled);
    mute(-1);
    switch_scope(outer);
    return result;
}

/* The call that would bind the arguments which a fresh frame holds. */
static PyObject *state_of_frame(_PyInterpreterFrame *frame) {
    PyCodeObject *code = FRAME_CODE(frame);
    PyObject **locals = frame->localsplus;
    int named = code->co_argcount + code->co_kwonlyargcount, starred = code->co_flags & CO_VARARGS;
    Py_ssize_t extra = starred ? PyTuple_GET_SIZE(locals[named]) : 0;
    PyObject *args = PyTuple_New(code->co_argcount + extra);
    if (!args) return NULL;
    for (int i = 0; i < code->co_argcount; i++) PyTuple_SET_ITEM(args, i, Py_NewRef(locals[i]));
    for (Py_ssize_t i = 0; i < extra; i++)
        PyTuple_SET_ITEM(args, code->co_argcount + i, Py_NewRef(PyTuple_GET_ITEM(locals[named], i)));
    PyObject *kwargs =
        code->co_flags & CO_VARKEYWORDS ? PyDict_Copy(locals[named + !!starred]) : PyDict_New();
    for (int i = code->co_argcount; kwargs && i < named; i++)
        if (PyDict_SetItem(kwargs, PyTuple_GET_ITEM(code->co_localsplusnames, i), locals[i]) < 0)
            Py_CLEAR(kwargs);
    return Py_BuildValue("[ONN]", FRAME_FUNCTION(frame), args, kwargs);
}

/* From 3.12 on, the evaluator owns its frame. Throwing into one that has not started clears and
 * pops it, with no code run. */
static void discard(PyThreadState *thread, _PyInterpreterFrame *frame) {
#if PY_VERSION_HEX >= 0x030C0000
    PyObject *pending = PyErr_GetRaisedException();
    PyThreadState_EnterTracing(thread);
    PyErr_SetNone(PyExc_GeneratorExit);
    Py_XDECREF(_PyEval_EvalFrameDefault(thread, frame, 1));
    PyThreadState_LeaveTracing(thread);
    PyErr_SetRaisedException(pending);
#endif
}

/* The site for a code object in the current scope, or None. */
static PyObject *find_site(PyCodeObject *code) {
    PyObject *found = PyObject_GetAttr(scope, s_found), *key = PyLong_FromVoidPtr(code);
    PyObject *site = found && key ? Py_XNewRef(PyDict_GetItemWithError(found, key)) : NULL;
    Py_XDECREF(found);
    Py_XDECREF(key);
    if (site || PyErr_Occurred()) return site;
    PyObject *current = switch_scope(NULL);
    site = PyObject_CallMethodOneArg(current, s_discover, (PyObject *)code);
    switch_scope(current);
    return site;
}

static PyObject *evaluate(PyThreadState *thread, _PyInterpreterFrame *frame, int throwing) {
    if (!scope) return evaluate_watching(thread, frame, throwing);
    const int not_plain = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR;
    int flags = FRAME_CODE(frame)->co_flags, evaluated = 0;
    PyObject *result = NULL, *site = Py_None, *state;
    /* A module's or class's body, as in an import, is no part of the model. */
    int unhooked = ++hook_depth > MAX_HOOK_DEPTH || !(flags & CO_OPTIMIZED) || thread->tracing;
    if (unhooked || throwing || flags & not_plain) Py_INCREF(site);
    else site = find_site(FRAME_CODE(frame));
    if (site == Py_None) {
        PyObject *current = switch_scope(unhooked ? NULL : scope);
        evaluated = 1;
        result = previous(thread, frame, throwing);
        switch_scope(current);
    } else if (site && (state = state_of_frame(frame))) {
        result = trampoline(site, state, frame, &evaluated);
    }
    if (!evaluated) discard(thread, frame);
    Py_XDECREF(site);
    hook_depth--;
    return result;
}

static PyObject *get_cache_hits(PyObject *module, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(cache_hits);
}

static PyObject *is_installed(PyObject *module, PyObject *unused) {
    return PyBool_FromLong(_PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) == evaluate);
}

static PyMethodDef methods[] = {
    {"cache_hits", get_cache_hits, METH_NOARGS},
    {"is_installed", is_installed, METH_NOARGS},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_hook", NULL, -1, methods};

PyObject *import_from(const char *module, const char *name) {
    PyObject *imported = PyImport_ImportModule(module);
    PyObject *member = imported ? PyObject_GetAttrString(imported, name) : NULL;
    Py_XDECREF(imported);
    return member;
}

PyMODINIT_FUNC PyInit__hook(void) {
    if (!(s_fragments = PyUnicode_InternFromString("fragments")) ||
        !(s_miss = PyUnicode_InternFromString("miss")) ||
        !(s_interrupt = PyUnicode_InternFromString("interrupt")) ||
        !(s_found = PyUnicode_InternFromString("found")) ||
        !(s_discover = PyUnicode_InternFromString("discover")))
        return NULL;
    const char *signals = "sotjit.host._signals";
    if (!(hold_signals = import_from(signals, "hold")) || !(release_signals = import_from(signals, "release")) ||
        !(call_held = import_from(signals, "call_held")) || !(defer_error = import_from(signals, "defer")))
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && (add_entry_type(module) < 0 || add_line_events(module) < 0 || add_regions(module) < 0 ||
                   PyModule_AddFunctions(module, meter_methods) < 0))
        Py_CLEAR(module);
    return module;
}
