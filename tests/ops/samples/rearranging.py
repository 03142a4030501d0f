"""Samples of the rarer ops that copy elements to other places, or pick among them."""

import paddle
import paddle.nn.functional as F
from ops.drawing import FLOATS, NUMBERS, Operand
from ops.patterns import all_tracked, image, of_a_copy, with_tensor


def crop(d, x):
    starts = [d.count(0, size - 1) for size in x.shape]
    lengths = [d.pick(-1, d.count(1, size - start)) for size, start in zip(x.shape, starts)]
    return paddle.crop, lengths, starts


def multiplex(d):
    shape, count = d.shape(2), d.whole(2, 3)
    index = d.data.integers(0, count + d.rarely(), [shape[0], 1]).astype("int32")
    return paddle.multiplex, [d.tensor(shape, NUMBERS) for _ in range(count)], Operand(index)


def temporal_shift(d):
    frames = d.whole(1, 3)
    x = d.tensor([frames * d.count(1, 3), *(d.count(1, 9) for _ in range(3))])
    return F.temporal_shift, x, frames, d.pick(0.25, 0.125, 0.3), None, d.pick("NCHW", "NHWC")


def affine_grid(d):
    batch, sides = d.count(1, 3), [d.count(1, 6) for _ in range(d.whole(2, 3))]
    theta = d.tensor([batch, len(sides), len(sides) + 1], low=-2, high=2)
    return of_a_copy(F.affine_grid), theta, [batch, 2, *sides], d.flag()


def windows(d, x):
    step = d.whole(1, 3)
    x.grad &= step == 1  # Eager leaves the gradient of an element in no window uninitialised.
    return paddle.unfold, d.axis(x), d.count(1, 3), step


def gather_tree(d):
    shape = [d.count(1, 5) for _ in range(3)]
    return F.gather_tree, *(Operand(d.data.integers(0, n, shape)) for n in (9, shape[-1]))


def broadcast_tensors(d):
    shape = d.shape()
    return paddle.broadcast_tensors, [d.tensor(d.broadcasting(shape), NUMBERS) for _ in "abc"]


SAMPLES = {
    "affine_grid": affine_grid,
    "broadcast_tensors": all_tracked(broadcast_tensors),
    "crop": with_tensor(crop, 1, dtypes=FLOATS),
    "embedding_with_scaled_gradient": lambda d: (
        lambda x, weight: F.embedding(x, weight, scale_grad_by_freq=True),
        d.index(d.shape(1, 2), 5),
        d.tensor([5, d.count(2, 6)]),
    ),
    "gather_tree": gather_tree,
    "maxout": lambda d: (
        F.maxout,
        image(d, 6, form := d.pick("NCHW", "NHWC")),
        d.whole(2, 4),
        form.index("C"),
    ),
    "multiplex": multiplex,
    "shard_index": lambda d: (paddle.shard_index, d.index([d.size(), 1], 9), 9, 2, d.whole(0, 1)),
    "temporal_shift": temporal_shift,
    "tensor_unfold": with_tensor(windows, 1, 3, NUMBERS),
}
