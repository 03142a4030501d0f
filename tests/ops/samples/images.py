"""Samples of the ops on images."""

from dataclasses import replace

import numpy as np
import paddle
import paddle.nn.functional as F
from ops.patterns import data_format, image, pair
from paddle import _C_ops as C

from sotjit.paddle_compat import versions


def pixel_unshuffle(d):
    factor = d.whole(1, 3)
    sides = d.about([factor * d.count(1, 3) for _ in range(3)])
    return F.pixel_unshuffle, d.tensor([d.size(), *sides]), factor, d.pick("NCHW", "NHWC")


def padding(d, sides=2):
    algorithm = d.pick("EXPLICIT", "EXPLICIT", "EXPLICIT", "SAME", "VALID")
    return pair(d, 0, 2, sides) + (pair(d, 0, 2, sides) if d.flag() else []), algorithm


def conv(function, transposed=False, depthwise=False, sides=2):
    def draw(d):
        groups, form = d.pick(2, 5, 16) if depthwise else d.pick(1, 1, 2), data_format(d, sides)
        inner, outer = 1 if depthwise else d.pick(1, 3, 4, 16), d.pick(1, 1, 2, 6, 16)
        first, ones = (
            [inner * groups, outer] if transposed else [outer * groups, inner],
            [1] * sides,
        )
        weight = d.tensor(first + d.pick(pair(d, 1, 4, sides), [3] * sides))
        strides, dilations = d.pick(pair(d, 1, 3, sides), ones), d.pick(pair(d, 1, 2, sides), ones)
        pads, algorithm = padding(d, sides)
        reach = max(weight.shape[2:]) * max(dilations)  # Eager crashes if that is beyond the image.
        small = transposed or algorithm == "SAME"
        x = image(d, inner * groups + d.rarely(), form, sides, least=1 if small else reach)
        extra = ([[], [], [step - 1 for step in strides]][d.whole(0, 2)], []) if transposed else ()
        if transposed and algorithm == "VALID" and d.flag():
            axes = zip(x.shape[1 + (form[1] == "C") :], strides, dilations, weight.shape[2:])
            extra = [], [n * s + step * (k - 1) - d.whole(0, s - 1) for n, s, step, k in axes]
        last = (dilations, groups) if function is C.conv2d else (groups, dilations)
        if transposed and groups > 1 and form[-1] == "C" and versions.IS_3_2:
            # Eager's gradients come from memory that it has not initialised.
            x, weight = replace(x, grad=False), replace(weight, grad=False)
        if transposed and sides == 3:
            form = form.replace("D", "")  # As `F.conv3d_transpose` spells it.
        return function, x, weight, strides, pads, *extra, algorithm, *last, form

    return draw


def pool(function, sides=2):
    def draw(d):
        form, (pads, algorithm) = data_format(d, sides), padding(d, sides)
        x, kind = image(d, d.pick(1, 3, 8, 17), form, sides), d.pick("max", "avg")
        if d.whole(0, 2) == 0:
            window = pair(d, 1, 7, sides), [1] * sides, [0] * sides, False, True
            return function, x, *window, form, "avg", False, True, "EXPLICIT"
        window = pair(d, 1, 4, sides), pair(d, 1, 3, sides), pads, d.flag(), d.flag()
        return function, x, *window, form, kind, d.rarely(), not d.often(), algorithm

    return draw


def resize(mode, *ranks):
    def call(x, size, factor, corners, align_mode, form):
        return F.interpolate(x, size, factor, mode, corners, align_mode, data_format=form)

    def with_tensors(x, given, factor, corners, align_mode, form):
        """As a saved program calls the op."""
        first = 2 if form[1] == "C" else 1
        sides = paddle.shape(x)[first : first + x.ndim - 2] * 2
        tensors = {
            "sizes": lambda: (sides.astype("int32"), None, None),
            "each size": lambda: (None, [sides[k] for k in range(x.ndim - 2)], None),
            "factor": lambda: (None, None, paddle.full([1], factor, "float32")),
        }[given]()
        layout, op = "NCHW" if first == 2 else "NHWC", getattr(C, f"{mode}_interp")
        return op(x, *tensors, layout, -1, -1, -1, [], mode, corners, align_mode)

    def draw(d):
        sides = d.pick(*ranks)
        form = d.pick(*{1: ["NCW", "NWC"], 2: ["NCHW", "NHWC"], 3: ["NCDHW", "NDHWC"]}[sides])
        x, factors = image(d, d.pick(1, 3), form, sides), (2, 2, 4, 3, 0.5, 1.5, 1, 1.3, 1.05, 0.7)
        options = d.flag(), d.whole(0, 1), form
        if given := d.pick(None, None, None, None, "sizes", "each size", "factor"):
            return with_tensors, x, given, d.pick(*factors), *options
        size = d.pick(None, [d.count(1, 12) for _ in range(sides)])
        factor = d.pick(d.pick(*factors), [d.pick(*factors) for _ in range(sides)])
        corners = mode != "nearest" and options[0]
        return call, x, size, None if size else factor, corners, *options[1:]

    return draw


def grid_sample(d):
    """Eager's backward pass crashes on a frozen image, or a coordinate that is not finite."""
    x = image(d, d.pick(1, 3, 17), "NCHW", sides := d.pick(2, 2, 2, 3))
    shape = d.about([x.shape[0], *(d.count(1, 5) for _ in range(sides)), sides])
    grid = d.tensor(shape, low=-(reach := d.pick(1.2, 4)), high=reach)
    if d.flag():  # Onto pixels, edges and the ties between them.
        grid.data[...] = np.round(grid.data * 4) / 4
    elif sides == 2 and not d.grad_enabled:
        grid = d.tensor(shape)
    x.grad |= grid.grad
    modes = d.pick("bilinear", "bilinear", "nearest"), d.pick("zeros", "border", "reflection")
    by_name = lambda x, grid, mode, *_: F.grid_sample(x, grid=grid, mode=mode)
    return F.grid_sample if d.often() else by_name, x, grid, *modes, d.flag()


SAMPLES = {
    "conv2d": conv(C.conv2d),
    "conv2d_transpose": conv(C.conv2d_transpose, transposed=True),
    "depthwise_conv2d": conv(C.depthwise_conv2d, depthwise=True),
    "depthwise_conv2d_transpose": conv(C.depthwise_conv2d_transpose, True, True),
    "pixel_shuffle": lambda d: (
        F.pixel_shuffle,
        image(d, d.pick(4, 8, 36), form := d.pick("NCHW", "NHWC")),
        d.whole(1, 3),
        form,
    ),
    "pixel_unshuffle": pixel_unshuffle,
    "channel_shuffle": lambda d: (
        F.channel_shuffle,
        image(d, d.pick(4, 6, 36), form := d.pick("NCHW", "NHWC")),
        d.whole(1, 3),
        form,
    ),
    "pool2d": pool(C.pool2d),
    "bicubic_interp": resize("bicubic", 2),
    "bilinear_interp": resize("bilinear", 2),
    "grid_sample": grid_sample,
    "linear_interp": resize("linear", 1),
    "nearest_interp": resize("nearest", 2, 2, 3),
    "trilinear_interp": resize("trilinear", 3),
}
