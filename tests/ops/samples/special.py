"""Samples of special functions, and of the rarer functions of two numbers."""

from dataclasses import replace

import numpy as np
import paddle
from ops.drawing import FLOATS, NUMBERS, Operand
from ops.patterns import binary, of_a_copy, unary
from paddle import _C_ops as C


def shift(function):
    def draw(d):
        x = d.tensor(None, ("int32", "int64"))
        counts = d.data.integers(-2, 70, d.broadcasting(x.shape), x.data.dtype)
        return function, x, Operand(counts), d.flag()

    return draw


def nearly_equal(function, dtypes):
    def draw(d):
        x = d.tensor(None, dtypes)
        return function, x, Operand((x.data * d.pick(1, 1, 1 + 1e-6, 2)).astype(x.data.dtype))

    return draw


def positive(d, shape=None):
    return d.tensor(shape, low=0.1, high=9)


def log_gamma(d):
    """Eager's gradient is wrong just beside a pole, as docs/limits.md says."""
    x = d.tensor()
    with np.errstate(invalid="ignore"):
        is_beside = (x.data < -0.5) & (abs(x.data - np.rint(x.data)) < 0.01)
    return C.gammaln, replace(x, data=np.where(is_beside, np.rint(x.data), x.data))


SAMPLES = {
    **{name: unary(getattr(C, name), FLOATS) for name in "i0 i0e i1 i1e".split()},
    "allclose": nearly_equal(paddle.allclose, FLOATS),
    "bitwise_left_shift": shift(paddle.bitwise_left_shift),
    "bitwise_right_shift": shift(paddle.bitwise_right_shift),
    "copysign": binary(C.copysign, None, FLOATS),
    "equal_all": nearly_equal(paddle.equal_all, NUMBERS),
    "gammaln": log_gamma,
    "gammaincc": lambda d: (C.gammaincc, x := positive(d), positive(d, x.shape)),
    "heaviside": binary(C.heaviside),
    "increment": lambda d: (
        of_a_copy(paddle.increment),
        d.tensor(d.pick([], [1]), NUMBERS, grad=False),
        float(d.number()),
    ),
    "is_empty": unary(paddle.is_empty),
    "nextafter": binary(C.nextafter, None, FLOATS),
    "polygamma": lambda d: (paddle.polygamma, positive(d), d.whole(1, 3)),
    "trunc_divide": lambda d: binary(C.trunc_divide)(d),
}
