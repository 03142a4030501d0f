"""Samples of losses and distances."""

from ops.drawing import Operand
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


SAMPLES = {"warpctc": ctc_loss}
