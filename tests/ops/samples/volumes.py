"""Samples of the ops on volumes, and of those that pick or rearrange windows."""

from ops.samples.core import conv, image, pair, pool
from paddle import _C_ops as C


def max_pool_with_index(function, sides):
    def draw(d):
        x = image(d, d.pick(2, 17), sides=sides, least=3)
        window = pair(d, 2, 3, sides), pair(d, 1, 2, sides), pair(d, 0, 1, sides)
        return function, x, *window, d.rarely(), not d.often(), d.flag()

    return draw


SAMPLES = {
    "conv3d": lambda d: conv(C.conv3d, depthwise=not d.often(), sides=3)(d),
    "conv3d_transpose": conv(C.conv3d_transpose, transposed=True, sides=3),
    "max_pool2d_with_index": max_pool_with_index(C.max_pool2d_with_index, 2),
    "max_pool3d_with_index": max_pool_with_index(C.max_pool3d_with_index, 3),
    "pool3d": pool(C.pool3d, 3),
}
