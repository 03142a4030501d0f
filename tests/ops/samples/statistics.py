"""Samples of norms, moments, order statistics and counts."""

import numpy as np
import paddle
from ops.drawing import FLOATS, NUMBERS, Operand
from ops.patterns import along, size_at, with_tensor, without
from paddle import _C_ops as C


def of_floats(draw, least=1):
    return with_tensor(draw, least, dtypes=FLOATS)


def kthvalue(d, x):
    axis = d.axis(x)
    return paddle.kthvalue, d.count(1, size_at(x, axis)), axis, d.flag()


def accuracy(d):
    x = d.tensor([d.size(), d.count(3, 6)])
    labels = Operand(d.data.integers(0, 3, [x.shape[0], 1]))
    return lambda x, labels: C.accuracy(*paddle.topk(x, 2), labels), x, labels


def spectral_norm(d):
    x, axis = d.tensor([d.count(1, 6) for _ in range(d.whole(2, 4))], low=-2, high=2), d.whole(0, 1)
    u, v = (d.tensor([n], low=0.1, high=1) for n in (x.shape[axis], x.data.size // x.shape[axis]))
    return C.spectral_norm, x, u, v, axis, d.whole(1, 3), 1e-12


def median(function):
    return of_floats(
        lambda d, x: (function, d.pick(None, d.axis(x)), d.flag(), d.pick("avg", "min"))
    )


SAMPLES = {
    "accuracy": accuracy,
    "frobenius_norm": without(
        [np.inf, -np.inf], of_floats(lambda d, x: (C.frobenius_norm, d.axes(x), d.flag(), d.flag()))
    ),
    "histogram": lambda d: (
        paddle.histogram,
        d.tensor(None, NUMBERS, low=-4, high=4),
        d.count(1, 9),
        *d.pick((0, 0), (-2, 3)),
        None,
        d.flag(),
    ),
    "kthvalue": with_tensor(kthvalue, 1, dtypes=NUMBERS),
    "median": median(paddle.median),
    "mode": along(paddle.mode, flags=1),
    "nanmedian": median(paddle.nanmedian),
    "nansum": of_floats(lambda d, x: (C.nansum, d.axes(x), None, d.flag())),
    "norm": without(
        [np.inf, -np.inf],
        of_floats(lambda d, x: (C.norm, d.axis(x) % max(x.ndim, 1), 1e-12, False)),
    ),
    "reduce_as": of_floats(lambda d, x: (paddle.reduce_as, d.tensor(d.broadcasting(x.shape)))),
    "renorm": of_floats(lambda d, x: (paddle.renorm, d.pick(1.0, 2.0), d.axis(x), 2.0)),
    "spectral_norm": spectral_norm,
    "std": of_floats(lambda d, x: (C.std, d.axes(x), d.flag(), True, 1.0)),
    "var": of_floats(lambda d, x: (C.var, d.axes(x), d.flag(), True, 1.0)),
}
