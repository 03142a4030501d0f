/* Finds the memory of a call's input tensors, and keeps it alive while the GIL is released. */

#include "inputs.h"

#include <string.h>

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

enum { MOST_AXES = 16, BLOCK = 16, LINE = 64 };

/* A strided tensor, with its strides in bytes. Its last axes, as far as they are contiguous, count
   as one element of `unit` bytes. */
typedef struct {
    int64_t rank, unit, bytes, lowest, end, sizes[MOST_AXES], strides[MOST_AXES];
} Layout;

static int read_layout(PyObject *tensor, Layout *layout)
{
    int64_t item;
    PyObject *both = NULL, *shape, *strides;
    if (integer_of(calls.element_size, tensor, &item) < 0 ||
        (both = PyObject_CallOneArg(calls.layout, tensor)) == NULL)
        return -1;
    *layout = (Layout){.unit = item, .bytes = item, .end = item};
    if (PyArg_ParseTuple(both, "O!O!", &PyList_Type, &shape, &PyList_Type, &strides)) {
        layout->rank = PyList_GET_SIZE(shape);
        if (layout->rank > MOST_AXES || layout->rank != PyList_GET_SIZE(strides))
            PyErr_SetString(PyExc_ValueError, "a tensor's strides do not fit its shape");
    }
    for (int64_t k = 0; !PyErr_Occurred() && k < layout->rank; k++) {
        int64_t size = layout->sizes[k] = PyLong_AsLongLong(PyList_GET_ITEM(shape, k));
        int64_t stride = layout->strides[k] = PyLong_AsLongLong(PyList_GET_ITEM(strides, k)) * item;
        *(stride < 0 ? &layout->lowest : &layout->end) += (size - 1) * stride;
        layout->bytes *= size;
    }
    Py_DECREF(both);
    if (PyErr_Occurred())
        return -1;
    for (int64_t k = layout->rank - 1; k >= 0; k--, layout->rank--) {
        if (layout->sizes[k] != 1 && layout->strides[k] != layout->unit)
            break;
        layout->unit *= layout->sizes[k];
    }
    return 0;
}

/* Copies a matrix in strips of columns, so that a transposed one reuses its cache lines. */
static inline void copy_matrix(char *to, const char *from, int64_t rows, int64_t columns,
                               int64_t row_stride, int64_t column_stride, int64_t unit)
{
    for (int64_t first = 0; first < columns; first += BLOCK)
        for (int64_t i = 0; i < rows; i++)
            for (int64_t j = first; j < first + BLOCK && j < columns; j++)
                memcpy(to + (i * columns + j) * unit,
                       from + i * row_stride + j * column_stride, unit);
}

/* Copies the axes from `axis` on, and returns the end of what it wrote. */
static char *copy_axes(char *to, const char *from, const Layout *layout, int64_t axis)
{
    const int64_t *sizes = layout->sizes + axis, *strides = layout->strides + axis;
    int64_t left = layout->rank - axis, unit = layout->unit;
    if (left > 2) {
        for (int64_t i = 0; i < *sizes; i++)
            to = copy_axes(to, from + i * *strides, layout, axis + 1);
        return to;
    }
    int64_t rows = left == 2 ? *sizes : 1, columns = left ? sizes[left - 1] : 1;
    int64_t down = left == 2 ? *strides : 0, across = left ? strides[left - 1] : 0;
    if (unit == 4) /* A constant size makes each `memcpy` one move. */
        copy_matrix(to, from, rows, columns, down, across, 4);
    else if (unit == 8)
        copy_matrix(to, from, rows, columns, down, across, 8);
    else
        copy_matrix(to, from, rows, columns, down, across, unit);
    return to + rows * columns * unit;
}

static int require_bytes(int64_t found, int64_t expected)
{
    if (found >= expected)
        return 0;
    PyErr_Format(PyExc_ValueError, "a tensor has %lld bytes where %lld were expected",
                 (long long)found, (long long)expected);
    return -1;
}

/* Points `input` at a contiguous copy of its memory. Paddle's own copy is many times slower. */
static int copy_strided(Input *input, const Layout *layout, int64_t before, int64_t after)
{
    if (require_bytes(before, -layout->lowest) < 0 || require_bytes(after, layout->end) < 0 ||
        (input->copy = PyBytes_FromStringAndSize(NULL, layout->bytes + LINE)) == NULL)
        return -1;
    char *room = PyBytes_AS_STRING(input->copy), *start = room + -(uintptr_t)room % LINE;
    copy_axes(start, input->start, layout, 0);
    input->start = start;
    return 0;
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
    Layout layout;
    if (integer_of(calls.is_contiguous, object, &dense) < 0 ||
        (!dense && read_layout(object, &layout) < 0))
        return -1;
    /* None of these lets another thread run. A strided tensor is copied, and needs no holder. */
    if ((dense && input->holder && share(object, input->holder) < 0) ||
        integer_of(calls.holder_size, object, &size) < 0 ||
        integer_of(calls.offset, object, &offset) < 0 ||
        require_bytes(dense ? size - offset : layout.bytes, bytes) < 0 ||
        address_of(object, &input->start) < 0)
        return -1;
    input->unheld = dense && !input->holder ? object : NULL;
    return dense ? 0 : copy_strided(input, &layout, offset, size - offset);
}

int hold_input(Input *input)
{
    PyObject *tensor = input->unheld;
    input->unheld = NULL;
    return tensor && ((input->holder = take_holder()) == NULL || share(tensor, input->holder) < 0) ? -1 : 0;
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
