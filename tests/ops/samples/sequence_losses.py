"""Samples of the transducer loss, the edit distance and the hierarchical sigmoid."""

import paddle.nn.functional as F
from ops.drawing import Operand


def integers(d, low, high, *shape, dtype="int64"):
    return Operand(d.data.integers(low, high + 1, shape).astype(dtype))


def transducer_loss(d):
    batch, frames = d.count(2, 4), d.count(3, 6)
    x = d.tensor([batch, frames, 3, 4], low=-2, high=2)
    labels = integers(d, 1, 3, batch, 2, dtype="int32")
    return F.rnnt_loss, x, labels, *(integers(d, n, n, batch, dtype="int32") for n in (frames, 2))


def edit_distance(d):
    batch = d.count(2, 5)
    x, y = (integers(d, 0, 3, batch, d.count(3, 6)) for _ in "xy")
    return F.loss.edit_distance, x, y, d.flag(), None, *(integers(d, 1, 3, batch) for _ in "xy")


def hierarchical_sigmoid(d):
    x = d.tensor([d.count(2, 5), d.count(2, 5)], low=-2, high=2)
    batch, classes = x.shape[0], d.whole(2, 9)
    weight = d.tensor([classes - 1, x.shape[1]], [x.data.dtype.name], low=-2, high=2)
    bias = d.pick(None, d.tensor([classes - 1, 1], [x.data.dtype.name], low=-2, high=2))
    x.grad = weight.grad = True  # Otherwise eager's backward pass crashes.
    tree = [integers(d, -1, classes - 2, batch, 3), integers(d, 0, 1, batch, 3)] * d.flag()
    return F.hsigmoid_loss, x, integers(d, 0, classes - 1, batch), classes, weight, bias, *tree


SAMPLES = {
    "edit_distance": edit_distance,
    "hsigmoid_loss": hierarchical_sigmoid,
    "warprnnt": transducer_loss,
}
