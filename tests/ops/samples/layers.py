"""Samples of norms, recurrent layers and the common losses."""

import math

import paddle
import paddle.nn.functional as F
from ops.drawing import FLOATS, Operand
from ops.patterns import (
    alike,
    all_tracked,
    fractions,
    image,
    resized,
    with_tensor,
    without,
)
from paddle import _C_ops as C


def affine(d, size):
    return (d.maybe(d.tensor(d.about([size]))) for _ in "ab")


def layer_norm(d):
    first = d.whole(1, (x := d.tensor(d.shape(2))).ndim - 1) - d.rarely()
    return C.layer_norm, x, *affine(d, math.prod(x.shape[first:])), d.pick(1e-5, 1e-3), first


def group_norm(d):
    groups, form = d.whole(1, 3), d.pick("NCHW", "NHWC")
    x = image(d, channels := groups * d.whole(1, 3), form, d.whole(1, 2))
    return C.group_norm, x, *affine(d, channels), 1e-5, groups, form


def batch_norm(d):
    form, size = d.pick("NCHW", "NHWC"), d.pick(1, 3, 17)
    x = image(d, size, form, d.whole(0, 2))
    statistics = [Operand(d.data.uniform(0.5, 2, size).astype(x.data.dtype)) for _ in "ab"]
    modes = d.flag(), d.number(0.0, 1.0), 1e-5, form, d.flag(), d.flag()
    return lambda *args: C.batch_norm(*args)[0], x, *statistics, *affine(d, size), *modes


def prelu(d):
    form, size = d.pick("NCHW", "NHWC"), d.whole(1, 3)
    x, alpha = image(d, size, form, d.whole(0, 2)), d.tensor([d.pick(1, size)])
    x.grad |= alpha.grad  # Otherwise eager's backward pass may crash.
    return F.prelu, x, alpha, form


def rnn(d):
    mode, layers, both = d.pick("LSTM", "GRU", "RNN_TANH", "RNN_RELU"), d.whole(1, 2), d.flag()
    gates, cells, batch = {"LSTM": 12, "GRU": 9}.get(mode, 3), layers * (1 + both), d.count(1, 3)
    d.values, make = "normal", lambda *shape: d.tensor(shape, ("float32",), -1, 1)
    state = [make(cells, batch, 3) for _ in range(1 + (mode == "LSTM"))]
    fed = [2 if cell <= both else 3 * (1 + both) for cell in range(cells)]
    weights = [make(gates, n) for each in fed for n in (each, 3)]
    weights += [make(gates) for _ in range(2 * cells)]
    call = lambda x, state, weights, *options: C.rnn(x, state, weights, None, STATE, *options)[::2]
    options = d.pick(0.0, 0.0, 0.0, 0.5), both, 2, 3, layers, mode, 0, False
    return call, make(d.whole(1, 3), batch, 2), state, weights, *options


STATE = paddle.Tensor(paddle.uint8, [], "", paddle.base.core.VarDesc.VarType.DENSE_TENSOR, False)


def cross_entropy(d):
    axis, soft = d.whole(-(x := d.tensor(d.shape(1))).ndim, x.ndim - 1), not d.often()
    hard = d.index(resized(x, axis, 1), x.shape[axis])
    label = d.tensor(x.shape, low=0, high=1, grad=False) if soft else hard
    call = lambda *args: C.cross_entropy_with_softmax(*args)[1]
    return call, x, label, soft, d.often(), True, d.pick(-100, 0, 1), axis


def bce_loss(d):
    x = fractions(d)
    x.data.round(d.pick(0, 3), out=x.data)
    return C.bce_loss, x, fractions(d, x.shape)


SAMPLES = {
    "batch_norm": batch_norm,
    "bce_loss": bce_loss,
    "cross_entropy_with_softmax": cross_entropy,
    "group_norm": without([0, 1e-16, -1e-16, 1e-9, math.nan, math.inf, -math.inf], group_norm),
    "huber_loss": lambda d: (C.huber_loss, x := d.tensor(), d.tensor(x.shape), d.number(0.5)),
    "instance_norm": lambda d: (
        C.instance_norm,
        image(d, 3, "NCHW", d.whole(1, 2)),
        *affine(d, 3),
        1e-5,
    ),
    "kldiv_loss": lambda d: alike(C.kldiv_loss, "none", d.flag())(d),
    "label_smooth": with_tensor(
        lambda d, x: (
            C.label_smooth,
            d.pick(None, None, d.tensor(x.shape[-1:])),
            float(d.number(0.0, 1.0)),
        ),
        1,
        dtypes=FLOATS,
    ),
    "layer_norm": all_tracked(layer_norm),
    "log_loss": lambda d: (F.log_loss, x := fractions(d, [d.size(), 1]), fractions(d, x.shape)),
    "prelu": all_tracked(prelu),
    "rnn": rnn,
}
