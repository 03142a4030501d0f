"""Samples of the ops that make tensors."""

import paddle
from ops.drawing import ANY, FLOATS, NUMBERS
from ops.patterns import CPU, DTYPES, in_place, unary, with_tensor
from paddle import _C_ops as C


def arange(d):
    ends, step = [d.count(-3, 3), d.count(2, 20)], d.pick(1, 1, 2, -1, -3, 0.5, 0.1, -0.7)
    ends[0] += d.pick(0, 0, 0.3)
    ends = ends[:: -1 if (step < 0) != d.rarely() else 1]
    return paddle.arange, *ends, step, d.pick(None, None, *FLOATS[-2:])


def creation(function, *numbers):
    return lambda d: (function, d.shape(), *(d.number(*n) for n in numbers), d.pick(*DTYPES), CPU)


def like(function, numbers=0):
    return lambda d: (function, d.tensor(None, ANY), *[d.number()] * numbers, d.pick(*DTYPES), CPU)


def shape_of(function):
    """For an op whose result has arbitrary elements."""
    return lambda *args: function(*args).shape


SAMPLES = {
    "arange": arange,
    "empty": creation(shape_of(C.empty)),
    "empty_like": like(shape_of(C.empty_like)),
    "eye": lambda d: (paddle.eye, d.size(), d.maybe(d.size()), d.pick(*NUMBERS)),
    "fill": in_place(C.fill_, ()),
    "full": creation(C.full, ()),
    "full_like": like(C.full_like, 1),
    "linspace": lambda d: (paddle.linspace, d.number(), d.number(), d.size(), d.pick(*FLOATS)),
    "logspace": lambda d: (paddle.logspace, d.number(), d.number(), d.size()),
    "numel": unary(paddle.numel, ANY),
    "ones": creation(C.ones),
    "ones_like": like(C.ones_like),
    "range_v2": lambda d: (paddle.range, d.count(-3, 3), d.count(4, 20), d.pick(1, 2)),
    "shape64": unary(paddle.shape, ANY),
    "to_tensor": lambda d: (
        paddle.to_tensor,
        d.pick(d.number(), [d.number(), 1], [[True], [False]], [[1], 2], []),
        d.pick(None, *NUMBERS[-4:]),
    ),
    "zeros": creation(C.zeros),
    "zeros_like": like(C.zeros_like),
    "_copy_to": with_tensor(lambda d, x: (paddle.Tensor._copy_to, CPU, True)),
}
