/* PyErr_GetRaisedException, which Python 3.11 lacks. Include it after Python.h. */

#pragma once

/* Clears the current exception and returns it, with its traceback attached. */
static inline PyObject *take_error(void) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error;
}
