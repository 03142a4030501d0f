/* Runs a region, a few statements of a frame that CPython is running, as one fragment.
 *
 * A watched code object has a table with a `Line` (auto/lines.py) for each statement. CPython calls
 * `enter` before it runs that statement, as it would call a debugger:
 *
 *     line.visit()      false: CPython goes on, and nothing has been touched
 *     line.run(state)   the state has the frame's variables and stack
 *                       gives (landing, the new state), which is written into the frame
 *
 * The frame then jumps to the landing. It stays the real frame throughout, so tracebacks, `locals()`
 * and generators need no care. line_events.c makes CPython call us.
 */

#include "hook.h"

#include "../host/take_error.h"

enum { EVENTS_OF_A_VISIT = 30 }; /* It takes as long as that many events with no `Line`. */

static PyObject *s_visit, *s_run, *missing;

/* The state is [function, *locals, *stack], with MISSING for an unbound variable. */
static PyObject *state_of(_PyInterpreterFrame *frame) {
    PyObject *state = PyList_New(1 + frame->stacktop), **slots = frame->localsplus;
    if (!state) return NULL;
    PyList_SET_ITEM(state, 0, Py_NewRef(FRAME_FUNCTION(frame)));
    for (int k = 0; k < frame->stacktop; k++)
        PyList_SET_ITEM(state, 1 + k, Py_NewRef(slots[k] ? slots[k] : missing));
    return state;
}

/* It frees nothing, as the old state still has the old values. */
static void put_state(_PyInterpreterFrame *frame, PyObject *state) {
    int before = frame->stacktop, after = (int)PyList_GET_SIZE(state) - 1;
    for (int k = 0; k < Py_MAX(before, after); k++) {
        PyObject *value = k < after ? PyList_GET_ITEM(state, 1 + k) : missing;
        PyObject *old = k < before ? frame->localsplus[k] : NULL;
        frame->localsplus[k] = value == missing ? NULL : Py_NewRef(value);
        Py_XDECREF(old);
    }
    frame->stacktop = after;
}

/* Gives 1 if the frame has left or entered a `with` block, and else 0. An error may be set. */
static int run(_PyInterpreterFrame *frame, PyObject *line) {
    PyObject *state = state_of(frame);
    if (!state) return 0;
    PyObject *outcome = PyObject_CallMethodOneArg(line, s_run, state);
    int changes_block = 0;
    if (outcome && outcome != Py_None) {
        put_state(frame, PyTuple_GET_ITEM(outcome, 1));
        PyObject *landing = PyTuple_GET_ITEM(outcome, 0);
        NEXT_INSTRUCTION(frame) = _PyCode_CODE(FRAME_CODE(frame)) + PyLong_AsLong(PyTuple_GET_ITEM(landing, 0));
        changes_block = PyTuple_GET_ITEM(landing, 1) == Py_True;
        cache_hits++;
        note_tensor_work();
    }
    Py_XDECREF(outcome);
    release_in_order(state);
    Py_DECREF(state);
    return changes_block;
}

static int raise_deferred(void *unused) {
    PyObject *error = run_signal_handlers();
    return error ? (throw(error), -1) : 0;
}

/* CPython would hand an error of ours to the exception handler of the statement that it was about to
 * run. If the frame is in another block by now, the error waits for CPython's next look at signals. */
int enter_line(_PyInterpreterFrame *frame, PyObject *line) {
    if (!(FRAME_CODE(frame)->co_flags & CO_OPTIMIZED) && frame->f_locals != frame->f_globals) return 0;
    Py_INCREF(line);
    events += EVENTS_OF_A_VISIT;
    mute(1);
    Py_XDECREF(PyObject_CallNoArgs(hold_signals));
    PyObject *is_wanted = PyErr_Occurred() ? NULL : PyObject_CallMethodNoArgs(line, s_visit);
    int changes_block = is_wanted == Py_True && run(frame, line);
    Py_XDECREF(is_wanted);
    Py_DECREF(line);
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_RecursionError)) PyErr_Clear();
    PyObject *error = first_error(PyErr_Occurred() ? take_error() : NULL);
    mute(-1);
    if (!error) return 0;
    if (!changes_block) return throw(error), -1;
    Py_XDECREF(PyObject_CallOneArg(defer_error, error));
    Py_DECREF(error);
    Py_AddPendingCall(raise_deferred, NULL);
    return 0;
}

/* The caller knows from the bytecode that the slot is in use. A running frame does not say. */
static PyObject *frame_slot(PyObject *module, PyObject *args) {
    PyFrameObject *frame;
    int slot;
    if (!PyArg_ParseTuple(args, "O!i", &PyFrame_Type, &frame, &slot)) return NULL;
    PyCodeObject *code = FRAME_CODE(frame->f_frame);
    if (slot < 0 || slot >= code->co_nlocalsplus + code->co_stacksize)
        return PyErr_Format(PyExc_IndexError, "the frame has no slot %d", slot);
    PyObject *value = frame->f_frame->localsplus[slot];
    return Py_NewRef(value ? value : missing);
}

static PyMethodDef methods[] = {{"frame_slot", frame_slot, METH_VARARGS}, {NULL}};

int add_regions(PyObject *module) {
    if (!(s_visit = PyUnicode_InternFromString("visit")) || !(s_run = PyUnicode_InternFromString("run")) ||
        !(missing = import_from("sotjit.cpython._objects", "MISSING")))
        return -1;
    return PyModule_AddFunctions(module, methods);
}
