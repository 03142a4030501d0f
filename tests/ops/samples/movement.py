"""Samples of the ops that reshape, join and split tensors."""

import math

import paddle
from ops.drawing import ANY, NUMBERS
from ops.patterns import (
    all_tracked,
    along,
    of_a_copy,
    resized,
    size_at,
    unary,
    with_tensor,
)
from paddle import _C_ops as C


def new_shape(d, x):
    at = d.whole(0, x.ndim)
    shape = [*x.shape[:at], *d.pick([], [1]), math.prod(x.shape[at:]) + d.rarely()]
    return d.pick(shape, shape[::-1], [*shape[:-1], -1], [0, -1], [-1, 2], [-1])


def several(function):
    def draw(d):
        axis = d.axis(x := d.tensor(d.shape(1), ANY))
        shape = lambda: resized(x, axis, d.size()) if function is paddle.concat else x.shape
        return function, [x, *(d.tensor(d.about(shape()), ANY) for _ in range(d.whole(0, 2)))], axis

    return draw


def sections(d, x):
    first = d.count(0, size_at(x, axis := d.axis(x)))
    return paddle.split, [first, d.pick(-1, size_at(x, axis) - first + d.rarely())], axis


def pad3d(d):
    mode, form = d.pick("constant", "reflect", "replicate", "circular"), d.pick("NCDHW", "NDHWC")
    x = d.tensor([d.whole(1, 2), *(d.count(1, 5) for _ in range(4))], NUMBERS)
    return C.pad3d, x, [d.pick(0, 1, d.count(0, 2)) for _ in range(6)], mode, d.number(), form


def flagged(x, value, grad_enabled):
    x = x.clone()
    with paddle.set_grad_enabled(grad_enabled):
        x.stop_gradient = value
    return x


SAMPLES = {
    "concat": several(paddle.concat),
    "contiguous": unary(lambda x: (x.contiguous(), x.clone().contiguous()), ANY),
    "detach": unary(paddle.Tensor.detach, ANY),
    "diagonal": with_tensor(lambda d, x: (paddle.diagonal, d.whole(-2, 2), d.axis(x), -1), 2),
    "expand": with_tensor(
        lambda d, x: (
            paddle.expand,
            d.shape(0, 1) + [d.size() if n == 1 else d.pick(n, -1) for n in x.shape],
        )
    ),
    "expand_as": with_tensor(
        lambda d, x: (lambda y, x: paddle.expand_as(x, y), d.tensor(d.broadcasting(x.shape), ANY))
    ),
    "flatten": with_tensor(
        lambda d, x: (paddle.flatten, d.pick(0, d.axis(x)), d.pick(-1, d.axis(x)))
    ),
    "flip": with_tensor(lambda d, x: (paddle.flip, d.axes(x))),
    "meshgrid": all_tracked(
        lambda d: (
            paddle.meshgrid,
            *(d.tensor(d.shape(0, 1), NUMBERS) for _ in range(d.whole(2, 3))),
        )
    ),
    "pad": with_tensor(
        lambda d, x: (C.pad, [d.count(0, 2) for _ in range(2 * x.ndim)], d.number()), 1
    ),
    "pad3d": pad3d,
    "repeat_interleave": with_tensor(
        lambda d, x: (paddle.repeat_interleave, d.count(1, 3), d.maybe(d.axis(x))), 1
    ),
    "reshape": with_tensor(lambda d, x: (paddle.reshape, new_shape(d, x))),
    "roll": with_tensor(
        lambda d, x: (
            paddle.roll,
            *d.pick((d.count(-9, 9),), (d.count(-9, 9), d.axis(x)), ([1, d.count(-9, 9)], [0, -1])),
        )
    ),
    "set_stop_gradient": lambda d: (flagged, d.tensor(), d.flag(), d.flag()),
    "split": with_tensor(sections, 1),
    "split_with_num": with_tensor(lambda d, x: (paddle.split, d.whole(1, 2), d.axis(x)), 1),
    "squeeze": with_tensor(lambda d, x: (paddle.squeeze, d.some_axes(x))),
    "stack": several(paddle.stack),
    "tile": with_tensor(lambda d, x: (paddle.tile, [d.count(1, 3) for _ in range(d.whole(1, 4))])),
    "transpose": with_tensor(
        lambda d, x: (
            paddle.transpose,
            [a - x.ndim * d.flag() for a in d.form.sample(range(x.ndim), x.ndim)],
        )
    ),
    "tril": with_tensor(lambda d, x: (paddle.tril, d.count(-3, 3)), 1),
    "triu": with_tensor(lambda d, x: (paddle.triu, d.count(-3, 3)), 1),
    "unbind": along(paddle.unbind, ANY),
    "unsqueeze": with_tensor(
        lambda d, x: (paddle.unsqueeze, d.pick(d.axis(x), x.ndim, [0, -1], [d.axis(x)] * 2))
    ),
    "unstack": along(paddle.unstack),
    "view_shape": with_tensor(
        lambda d, x: (d.pick(paddle.view, of_a_copy(paddle.view)), new_shape(d, x))
    ),
}
