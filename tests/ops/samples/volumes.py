"""Samples of the ops on volumes, and of those that pick or rearrange windows."""

import math

import numpy as np
import paddle.nn.functional as F
from ops.patterns import data_format, image, pair
from ops.samples.images import conv, padding, pool
from paddle import _C_ops as C


def max_pool_with_index(function, sides):
    def draw(d):
        x = image(d, d.pick(2, 17), sides=sides, least=3)
        if d.values == "special":  # Eager writes out of bounds for a window with no maximum.
            x.data = np.nan_to_num(x.data, nan=0.25, neginf=-9.0)
        if d.whole(0, 2) == 0:
            return function, x, pair(d, 1, 5, sides), [1] * sides, [0] * sides, False, True, False
        taps = pair(d, 2, 3, sides)
        window = taps, pair(d, 1, 2, sides), pair(d, 0, 1, sides)
        return function, x, *window, d.rarely(), False, d.flag() and min(taps) == 3

    return draw


def unpool(function, sides):
    def draw(d):
        x, ones = image(d, d.pick(1, 3), sides=sides), [1] * sides
        size = [2 * side + d.flag() for side in x.shape[2:]]
        form = "NCDHW" if sides == 3 else "NCHW"
        return function, x, d.index(x.shape, math.prod(size)), [2] * sides, ones, ones, size, form

    return draw


def lp_pool(d):
    form, (pads, algorithm) = data_format(d, 2), padding(d)
    window = pair(d, 1, 4), pair(d, 1, 3), pads, d.flag(), True, form, "lp", False, False, algorithm
    return C.lp_pool2d, image(d, d.pick(1, 17), form), *window, d.pick(2.0, 2.0, 4.0, 2.5, 1.0)


def unfold(d):
    window = pair(d, 1, 3), pair(d, 1, 3), pair(d, 0, 1) + pair(d, 0, 2), pair(d, 1, 2)
    return F.unfold, image(d, 2), *window


def fold(d):
    size = [d.count(5, 12), d.count(5, 12)]
    window = pair(d, 1, 3), pair(d, 1, 3), pair(d, 0, 1), pair(d, 1, 2)
    counts = [(n + 2 * p - j * (k - 1) - 1) // s + 1 for n, k, s, p, j in zip(size, *window)]
    x = d.tensor(d.about([d.size(), 2 * math.prod(window[0]), math.prod(counts)]))
    return F.fold, x, size, *window


SAMPLES = {
    "conv3d": lambda d: conv(C.conv3d, depthwise=not d.often(), sides=3)(d),
    "conv3d_transpose": conv(C.conv3d_transpose, transposed=True, sides=3),
    "max_pool2d_with_index": max_pool_with_index(C.max_pool2d_with_index, 2),
    "max_pool3d_with_index": max_pool_with_index(C.max_pool3d_with_index, 3),
    "fold": fold,
    "lp_pool2d": lp_pool,
    "unfold": unfold,
    "unpool": unpool(C.unpool, 2),
    "unpool3d": unpool(C.unpool3d, 3),
    "pool3d": pool(C.pool3d, 3),
}
