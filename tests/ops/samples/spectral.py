"""Samples of the ops on complex numbers and signals. `COMPLEX_CALLS` has those of ordinary ops."""

import operator
from dataclasses import replace

import numpy as np
import paddle
from ops.drawing import FLOATS, NUMBERS

NORMS = ("backward", "backward", "forward", "ortho")


def finite(d, shape=None, dtypes=FLOATS):
    """Where a complex result has an infinite or NaN part, the other may differ from eager's."""
    x = d.tensor(shape, dtypes)
    return replace(x, data=np.where(np.abs(x.data) < 50, x.data, 1.5).astype(x.data.dtype))


def complex_tensor(d, shape=None, draw=finite):
    real = draw(d, shape)
    data = real.data.astype(np.result_type(real.data, np.complex64))
    data.imag = draw(d, real.shape).data
    return replace(real, data=data)


def with_any_values(function):
    return lambda d: (function, complex_tensor(d, draw=lambda d, shape: d.tensor(shape)))


def unary(function, least=0):
    return lambda d: (function, complex_tensor(d, d.shape(least)))


def along(function):
    return lambda d: (function, x := complex_tensor(d, d.shape(1)), d.axis(x))


def pairs(d):
    x = d.tensor([*d.shape(0, 3), 2 + d.rarely()])
    return paddle.as_complex, replace(x, layout="dense")


def transform(one, several, tensor):
    def draw(d):
        shape = d.shape(1, 3)
        length = lambda: d.pick(d.size(), d.count(2, 70), d.pick(64, 96, 100, 77, 250, 512, 1080))
        if d.flag():
            at = d.whole(0, len(shape) - 1)
            shape[at] = length()
            return d.pick(*one), tensor(d, shape), d.pick(None, length()), at, d.pick(*NORMS)
        axes = d.form.sample(range(len(shape)), d.whole(1, len(shape)))
        lengths = d.pick(None, [d.count(2, 24) for _ in axes])
        return d.pick(*several), tensor(d, shape), lengths, axes, d.pick(*NORMS)

    return draw


def filled(shape):
    """Eager's framing crashes on an empty tensor."""
    return [max(size, 1) for size in shape]


def frame(d):
    axis = d.pick(0, -1)
    shape = [*filled(d.shape(0, 2)), d.count(20, 60)][:: 1 if axis else -1]
    return paddle.signal.frame, d.tensor(shape, NUMBERS), d.whole(1, 21), d.pick(1, 2, 3, 8), axis


def overlap_add(d):
    axis = d.pick(0, -1)
    shape = filled([*d.shape(0, 2), d.whole(1, 21), d.size()])[:: 1 if axis else -1]
    return paddle.signal.overlap_add, finite(d, shape, NUMBERS), d.pick(1, 2, 3, 8), axis


fft = paddle.fft
SAMPLES = {
    "as_complex": pairs,
    "as_real": with_any_values(paddle.as_real),
    "real": with_any_values(paddle.real),
    "imag": with_any_values(paddle.imag),
    "angle": unary(paddle.angle),
    "conj": lambda d: (paddle.conj, d.pick(finite, complex_tensor)(d)),
    "complex": lambda d: (paddle.complex, x := d.tensor(), d.tensor(d.broadcasting(x.shape))),
    "fft_c2c": transform((fft.fft, fft.ifft), (fft.fftn, fft.ifftn), complex_tensor),
    "fft_r2c": transform(
        (fft.rfft, fft.ihfft, fft.fft, fft.ifft), (fft.rfftn, fft.ihfftn, fft.fftn), finite
    ),
    "fft_c2r": transform((fft.irfft, fft.hfft), (fft.irfftn, fft.hfftn), complex_tensor),
    "frame": frame,
    "overlap_add": overlap_add,
}


def binary(method):
    def draw(d):
        x = d.pick(finite, complex_tensor, complex_tensor)(d)
        others = [complex_tensor(d, d.broadcasting(x.shape)), complex(d.number(), 1.5)]
        if x.data.dtype.kind == "c":
            others += [finite(d, d.broadcasting(x.shape)), d.pick(3, -0.5)]
        y = d.pick(*others)
        return method, *d.pick((x, y), (y, x))

    return draw


def product(function):
    def draw(d):
        b, m, k, n = (d.size() for _ in range(4))
        return function, complex_tensor(d, [b, m, k]), complex_tensor(d, [b, k, n])

    return draw


def assigned(x, value):
    y = x.clone()
    y[..., :2] = value
    return y


def setitem(d):
    x = complex_tensor(d, [*d.shape(0, 2), d.count(2, 6)])
    return assigned, x, d.pick(1.5, 2j, *[complex_tensor(d, [*x.shape[:-1], 2])] * 3)


def joined(function):
    return lambda d: (
        function,
        [x := complex_tensor(d, d.shape(1)), complex_tensor(d, x.shape)],
        d.axis(x),
    )


def cast(d):
    x = d.pick(finite, complex_tensor)(d)
    return paddle.cast, x, d.pick("complex64", "complex128", "float32", "float64")


def where(d):
    x = complex_tensor(d)
    return paddle.where, d.mask(x.shape), x, complex_tensor(d, x.shape)


def gather(d):
    x = complex_tensor(d, d.shape(1))
    return paddle.index_select, x, d.index([d.size()], x.shape[0])


COMPLEX_CALLS = {
    "add": binary(operator.add),
    "subtract": binary(operator.sub),
    "multiply": binary(operator.mul),
    "divide": binary(operator.truediv),
    "scale": unary(lambda x: paddle.scale(-x, 2.0, 0.5, False)),
    "abs": unary(paddle.abs),
    "exp": unary(paddle.exp),
    "log": unary(lambda x: paddle.log(x + 0.25j)),
    "square": unary(paddle.square),
    "reciprocal": unary(paddle.reciprocal),
    "cast": cast,
    "sum": along(paddle.sum),
    "mean": along(paddle.mean),
    "cumsum": along(paddle.cumsum),
    "trace": unary(paddle.trace, 2),
    "dot": lambda d: (
        paddle.dot,
        x := complex_tensor(d, d.shape(1, 2)),
        complex_tensor(d, x.shape),
    ),
    "kron": product(paddle.kron),
    "matmul": product(paddle.matmul),
    "einsum": product(lambda x, y: paddle.einsum("bik,bkj->jib", x, y)),
    "getitem": lambda d: (operator.getitem, x := complex_tensor(d), d.key(x)),
    "setitem": setitem,
    "concat": joined(paddle.concat),
    "stack": joined(paddle.stack),
    "unbind": along(paddle.unbind),
    "flip": along(paddle.flip),
    "roll": unary(lambda x: x.roll(2, 0), 1),
    "reshape": unary(lambda x: x.reshape([-1, 1])),
    "transpose": unary(lambda x: x.transpose([*range(x.ndim)][::-1]), 2),
    "tile": unary(lambda x: x.tile([2, 3])),
    "pad": unary(lambda x: paddle.nn.functional.pad(x, [1, 2] * x.ndim, value=1.5), 1),
    "where": where,
    "index_select": gather,
    "full_like": unary(lambda x: paddle.full_like(x, 2) + paddle.ones_like(x)),
}
