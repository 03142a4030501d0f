/* Finds the memory of a call's input tensors, and keeps it alive while the GIL is released. */

#include "inputs.h"

static TensorCalls calls;
static PyObject *spare_holders; /* Tensors that can hold another's memory, and hold none now. */

int configure_inputs(TensorCalls given)
{
    calls = given;
    return (spare_holders = PyList_New(0)) == NULL ? -1 : 0;
}

static int integer_of(PyObject *method, PyObject *tensor, int64_t *number)
{
    PyObject *answer = PyObject_CallOneArg(method, tensor);
    *number = answer ? PyLong_AsLongLong(answer) : -1;
    Py_XDECREF(answer);
    return *number == -1 && PyErr_Occurred() ? -1 : 0;
}

int address_of(PyObject *tensor, char **address)
{
    int64_t number;
    int status = integer_of(calls.data_ptr, tensor, &number);
    *address = (char *)number;
    return status;
}

static int share(PyObject *tensor, PyObject *holder)
{
    PyObject *done = PyObject_CallFunctionObjArgs(calls.share_buffer_to, tensor, holder, NULL);
    Py_XDECREF(done);
    return done ? 0 : -1;
}

static PyObject *take_holder(void)
{
    Py_ssize_t count = PyList_GET_SIZE(spare_holders);
    if (count == 0)
        return PyObject_CallNoArgs(calls.new_holder);
    PyObject *holder = PyList_GET_ITEM(spare_holders, count - 1);
    Py_SET_SIZE(spare_holders, count - 1);
    return holder;
}

static int is_only_thread(void)
{
    PyThreadState *self = PyThreadState_Get();
    return self->prev == NULL && self->next == NULL;
}

int take_input(PyObject *object, int64_t bytes, Input *input)
{
    input->start = (char *)&input->scalar;
    if (PyFloat_CheckExact(object)) {
        input->scalar.real = PyFloat_AS_DOUBLE(object);
        return 0;
    }
    if (PyLong_Check(object))
        return (input->scalar.whole = PyLong_AsLongLong(object)) == -1 && PyErr_Occurred() ? -1 : 0;
    if (PyTuple_CheckExact(object)) { /* An address, and the owner of memory that cannot move. */
        input->start = PyLong_AsVoidPtr(PyTuple_GET_ITEM(object, 0));
        return input->start == NULL && PyErr_Occurred() ? -1 : 0;
    }
    /* Another thread could give the tensor other memory, and so free this. */
    if (!is_only_thread() && (input->holder = take_holder()) == NULL)
        return -1;
    int64_t dense, size, offset;
    if (integer_of(calls.is_contiguous, object, &dense) < 0 ||
        (!dense && (object = input->copy = PyObject_CallOneArg(calls.copy, object)) == NULL))
        return -1;
    /* None of these lets another thread run. */
    if ((input->holder && share(object, input->holder) < 0) ||
        integer_of(calls.holder_size, object, &size) < 0 ||
        integer_of(calls.offset, object, &offset) < 0)
        return -1;
    if (size - offset < bytes) {
        PyErr_Format(PyExc_ValueError, "a tensor has %lld bytes where %lld were expected",
                     (long long)(size - offset), (long long)bytes);
        return -1;
    }
    return address_of(object, &input->start);
}

void release_input(Input *input)
{
    Py_XDECREF(input->copy);
    if (input->holder == NULL)
        return;
    if (!PyErr_Occurred() &&
        (share(calls.placeholder, input->holder) < 0 || PyList_Append(spare_holders, input->holder) < 0))
        PyErr_Clear(); /* Then it is just not used again. */
    Py_DECREF(input->holder);
}
