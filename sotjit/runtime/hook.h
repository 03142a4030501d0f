/* What the trampoline and the entry of a decorated function share. */

#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>
#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE

#if PY_VERSION_HEX >= 0x030D0000
#define FRAME_CODE(frame) ((PyCodeObject *)(frame)->f_executable)
#else
#define FRAME_CODE(frame) ((frame)->f_code)
#endif
#if PY_VERSION_HEX >= 0x030C0000
#define FRAME_FUNCTION(frame) ((frame)->f_funcobj)
#else
#define FRAME_FUNCTION(frame) ((PyObject *)(frame)->f_func)
#endif

#pragma GCC visibility push(hidden)

/* _hook.c */

PyObject *trampoline(PyObject *site, PyObject *state, _PyInterpreterFrame *frame, int *evaluated);

/* entry.c */

int add_entry_type(PyObject *module);

#pragma GCC visibility pop
