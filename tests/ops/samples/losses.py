"""Samples of losses and distances."""

import math

from ops.drawing import Operand
from ops.patterns import fractions, without
from paddle import _C_ops as C


def ctc_loss(d):
    """Some rows have an empty label, too few frames or a blank among their characters."""
    frames, rows, classes = d.count(2, d.pick(9, 40)), d.count(2, 4), d.count(3, d.pick(4, 20))
    longest = d.count(1, d.pick(3, 12))
    labels = d.data.integers(0, classes, [rows, longest]).astype("int32")
    durations, lengths = d.data.integers(1, frames + 1, rows), d.data.integers(0, longest + 1, rows)
    lengths[0] = longest + d.rarely()  # Eager crashes if all labels are empty.
    shape, reach = [frames, rows, classes], d.pick(2, 8, None)
    x = d.tensor(shape, low=-reach, high=reach) if reach else d.tensor(shape)
    return C.warpctc, x, *map(Operand, (labels, durations, lengths)), d.pick(0, 2), d.flag()


def nll_loss(d):
    x = d.tensor([d.size() for _ in range(d.pick(2, 2, 4))])
    label = d.index(d.about([x.shape[0], *x.shape[2:]]), x.shape[1])
    ignored, reduction = d.pick(-100, 0, 1), d.pick("none", "mean", "sum")
    if reduction != "none":  # Eager writes a zero outside its result for each ignored label.
        label.data.flat[1:] += label.data.flat[1:] == ignored
        ignored = ignored if ignored + 1 < x.shape[1] else -100
    weight = d.pick(None, d.tensor(d.about(x.shape[1:2]), low=0.1, high=2))
    return _nll_loss, x, label, weight, ignored, reduction


def _nll_loss(*args):
    return C.nll_loss(*args)[0]


def dist(d):
    x = d.tensor(d.shape(1))
    return C.dist, x, d.tensor(d.broadcasting(x.shape)), d.pick(2.0, 2.0, 1.0, 3.0, math.inf)


def logistic_loss(d):
    x = d.tensor()
    label, weight = fractions(d, x.shape), d.pick(None, fractions(d, x.shape))
    return C.sigmoid_cross_entropy_with_logits, x, label, weight, not d.often(), d.pick(-100, 0)


SAMPLES = {
    "sigmoid_cross_entropy_with_logits": without([0, 1e-16, -1e-16, 1e-9], logistic_loss),
    "dist": dist,
    "nll_loss": nll_loss,
    "warpctc": ctc_loss,
}
