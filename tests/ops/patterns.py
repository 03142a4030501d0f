"""Kinds of call, and of argument, that the samples of several families draw."""

from dataclasses import replace

import numpy as np
import paddle
from ops.drawing import ANY, FLOATS, NUMBERS, Operand

from sotjit.graph.ir import map_leaves

CPU = paddle.CPUPlace()


DTYPES = [paddle.float32, paddle.float32, paddle.float64, paddle.int64, paddle.int32, paddle.bool]


def unary(function, dtypes=FLOATS + NUMBERS, numbers=0, low=-2.0, high=2.0):
    return lambda d: (
        function,
        d.tensor(None, dtypes),
        *[d.number(low, high) for _ in range(numbers)],
    )


def binary(function, method=None, dtypes=NUMBERS):
    """With `method`, it is also called through an operator, and with a number on either side."""

    def draw(d):
        x = d.tensor(None, dtypes)
        y = d.number() if method and d.flag() else d.tensor(d.broadcasting(x.shape), dtypes)
        by_operator = method and (d.flag() or not isinstance(y, Operand))
        return method if by_operator else function, *d.pick((x, y), (y, x))

    return draw


def alike(function, *more):
    return lambda d: (function, x := d.tensor(), d.tensor(x.shape), *more)


def without(values, draw):
    """For an op that eager gets wrong at these values, as docs/limits.md says."""

    def spare(x):
        if not isinstance(x, Operand) or x.data.dtype.kind != "f":
            return x
        hit = np.isclose(x.data[..., None], values, atol=0, equal_nan=True).any(-1)
        return replace(x, data=np.where(hit, 1.5, x.data).astype(x.data.dtype))

    return lambda d: map_leaves(spare, draw(d))


def all_tracked(draw):
    """For an op whose backward pass goes wrong in eager unless every operand has a gradient."""
    tracked = lambda x: replace(x, grad=x.data.dtype.kind == "f") if isinstance(x, Operand) else x
    return lambda d: map_leaves(tracked, draw(d))


def along(function, dtypes=NUMBERS, flags=0):
    return lambda d: (
        function,
        x := d.tensor(None, dtypes),
        d.axis(x),
        *[d.flag() for _ in range(flags)],
    )


def with_tensor(draw, least=0, most=4, dtypes=ANY):
    """`draw(d, x)` gives the function and the arguments after x."""

    def call(d):
        function, *rest = draw(d, x := d.tensor(d.shape(least, most), dtypes))
        return function, x, *rest

    return call


def of_a_copy(function):
    """For an op that works in place, or is native only if its operand is no input."""
    return lambda x, *rest: function(x.clone(), *rest)


def size_at(x, axis):
    return x.shape[axis] if -x.ndim <= axis < x.ndim else 1


def resized(x, axis, size):
    return [size if at == axis % x.ndim else n for at, n in enumerate(x.shape)]


def image(d, channels, form="NCHW", sides=2, least=1):
    shape = [
        d.pick(1, 2, d.size()),
        *(d.count(least, least + d.pick(2, 8, 13)) for _ in range(sides)),
    ]
    shape.insert(1 if form[1] == "C" else len(shape), channels)
    return d.tensor(shape)


def pair(d, low, high, sides=2):
    """A number for each spatial axis."""
    return [d.whole(low, high) for _ in range(sides)] if d.flag() else [d.whole(low, high)] * sides


def data_format(d, sides):
    spatial = "DHW"[-sides:]
    return d.pick(f"NC{spatial}", f"N{spatial}C")


def fractions(d, shape=None):
    return d.tensor(shape, low=0.01, high=0.99)


def in_place(function, *numbers):
    return lambda d: (of_a_copy(function), d.tensor(), *(d.number(*n) for n in numbers))
