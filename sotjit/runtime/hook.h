/* What the parts of the `_hook` module share. */

#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>
#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE

#if PY_VERSION_HEX >= 0x030D0000
#define FRAME_CODE(frame) ((PyCodeObject *)(frame)->f_executable)
#define CURRENT_FRAME(thread) ((thread)->current_frame)
#define NEXT_INSTRUCTION(frame) ((frame)->instr_ptr) /* During a line event. */
#else
#define FRAME_CODE(frame) ((frame)->f_code)
#define CURRENT_FRAME(thread) ((thread)->cframe->current_frame)
#define NEXT_INSTRUCTION(frame) ((frame)->prev_instr)
#endif
#if PY_VERSION_HEX >= 0x030C0000
#define FRAME_FUNCTION(frame) ((frame)->f_funcobj)
#else
#define FRAME_FUNCTION(frame) ((PyObject *)(frame)->f_func)
#endif

/* Hooked calls recurse on the C stack, which is smaller than Python's. Deeper ones run unhooked. */
#define MAX_HOOK_DEPTH 160

#pragma GCC visibility push(hidden)

/* _hook.c */

extern _Thread_local int hook_depth;
extern _PyFrameEvalFunction previous; /* What evaluates the frames that the hook passes on. */
extern unsigned long long cache_hits;
extern PyObject *hold_signals, *call_held, *defer_error; /* Of host/_signals.c. */

void update_hook(void);
PyObject *import_from(const char *module, const char *name);
PyObject *run_signal_handlers(void);
PyObject *first_error(PyObject *failure);
PyObject *throw(PyObject *error);
void release_in_order(PyObject *values);
PyObject *trampoline(PyObject *site, PyObject *state, _PyInterpreterFrame *frame, int *evaluated);

/* entry.c */

int has_monitoring_debugger(void);
int add_entry_type(PyObject *module);

/* line_events.c */

extern _Thread_local int muted; /* In sotjit's own work, and in decorated calls, `--auto` sees nothing. */

extern _Thread_local unsigned long long events; /* What watching has cost, in calls and lines. */

void mute(int change);
void note_tensor_work(void);
void watch_this_thread(void);
int watching_needs_hook(void);
PyObject *evaluate_watching(PyThreadState *thread, _PyInterpreterFrame *frame, int throwing);
int add_line_events(PyObject *module);

/* meter.c */

extern PyMethodDef meter_methods[];

/* regions.c */

int enter_line(_PyInterpreterFrame *frame, PyObject *line);
int add_regions(PyObject *module);

#pragma GCC visibility pop
