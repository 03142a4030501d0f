"""Samples of reductions, scans and sorts."""

import math

import paddle
from ops.drawing import ANY, FLOATS, NUMBERS
from ops.patterns import (
    along,
    size_at,
    unary,
    with_tensor,
)
from paddle import _C_ops as C

ORDERS = 2.0, 2.0, 1.0, 1.0, 3.0, 1.5, 0.0, math.inf, -math.inf


def reduction(function, dtypes=NUMBERS):
    call = lambda x, axis, keepdim: function(x, axis, keepdim=keepdim)
    return lambda d: (call, x := d.tensor(None, dtypes), d.some_axes(x), d.flag())


def ordering(d, function):
    """With rows that are long enough for each of the algorithms."""
    x = d.tensor(None, NUMBERS)
    if d.flag():
        x = d.tensor(d.pick([], [d.size()]) + [d.count(17, d.pick(60, 400))], NUMBERS)
    axis = d.pick(-1, d.axis(x))
    if function is C.argsort:
        return function, x, axis, d.flag(), d.flag()
    k = d.count(1, d.pick(min(3, size_at(x, axis)), size_at(x, axis) + d.rarely()))
    return function, x, k, axis, d.flag(), d.often()


SAMPLES = {
    **{name: reduction(getattr(paddle, name)) for name in "amax amin max mean min prod".split()},
    **{name: reduction(getattr(paddle, name), ANY) for name in ("all", "any", "sum")},
    **{name: along(getattr(paddle, name), flags=1) for name in ("argmax", "argmin")},
    **{name: along(getattr(C, name), FLOATS) for name in ("softmax", "log_softmax")},
    "argsort": lambda d: ordering(d, C.argsort),
    "cumprod": along(C.cumprod, flags=2),
    "cumsum": along(C.cumsum, flags=3),
    "identity_loss": lambda d: (C.identity_loss, d.tensor(), d.whole(0, 2)),
    "logcumsumexp": along(C.logcumsumexp, FLOATS, 3),
    "logsumexp": reduction(paddle.logsumexp, FLOATS),
    "mean_all": unary(C.mean_all, FLOATS),
    "p_norm": with_tensor(
        lambda d, x: (C.p_norm, d.pick(*ORDERS), d.axis(x), 1e-12, d.flag(), d.flag()),
        1,
        dtypes=FLOATS,
    ),
    "searchsorted": with_tensor(
        lambda d, x: (
            C.searchsorted,
            d.tensor([*d.about(x.shape[:-1]), d.size()], NUMBERS),
            d.flag(),
            d.flag(),
        ),
        1,
        dtypes=NUMBERS,
    ),
    "squared_l2_norm": unary(C.squared_l2_norm, FLOATS),
    "clip_by_norm": lambda d: (*unary(C.clip_by_norm, FLOATS)(d), d.pick(0.5, 2.0, 100.0)),
    "topk": lambda d: ordering(d, paddle.topk),
}
