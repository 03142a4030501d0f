"""Lowerings of the ops that pick from or rearrange sliding windows, other than plain pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence

from sotjit.graph.dtypes import FLOATS
from sotjit.graph.ir import Meta
from sotjit.graph.sizes import Size
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Box, Pool
from sotjit.prims.build import Expr
from sotjit.prims.lowerings.indexing import outside
from sotjit.prims.lowerings.movement import pad
from sotjit.prims.lowerings.pointwise import power
from sotjit.prims.lowerings.products import channels_first, in_format, pool_window
from sotjit.prims.lowerings.registry import lowers
from sotjit.prims.lowerings.resampling import adaptive_windows

_EXACT_IN_FLOAT32 = 2**24


def _along(x: Expr, axis: int, length: Size) -> tuple[Size, ...]:
    return p.resized((1,) * x.rank, axis, length)


@lowers("max_pool2d_with_index max_pool3d_with_index", FLOATS)
def max_pool_with_index(
    x: Expr,
    kernel_size: Sequence[Size],
    strides: Sequence[Size],
    paddings: Sequence[int],
    global_pooling: bool,
    adaptive: bool,
    ceil_mode: bool,
    out: Meta,
) -> list[Expr]:
    """Lower max pooling that also gives each maximum's flat position in its channel."""
    sides, counts = x.shape[2:], out.shape[2:]
    starts: dict[int, Expr] = {}
    if global_pooling or adaptive:
        kernel_size = []
        for axis, (side, count) in enumerate(zip(sides, counts), 2):
            if side % count == 0:
                kernel_size.append(side // count)
                continue
            # Lay the windows end to end. A short one repeats its last element.
            start, stop, positions = adaptive_windows(x.rank, axis, side, count)
            longest, starts[axis] = (
                positions.shape[axis + 1],
                p.reshape(start, _along(x, axis, count)),
            )
            positions = p.reshape(p.minimum(positions, stop - 1), _along(x, axis, count * longest))
            x = p.gather(x, positions, axis)
            kernel_size.append(longest)
        strides, paddings, ceil_mode = kernel_size, [0] * len(sides), False
    window = pool_window(x.shape, out.shape, kernel_size, strides, paddings, "EXPLICIT", ceil_mode)
    attrs = Pool("max", tuple(kernel_size), window)
    maxima = Expr(prims.POOL, (x,), out.shape, x.dtype, attrs)
    tap = Expr(prims.POOL, (p.detach(x),), out.shape, x.dtype, attrs._replace(kind="argmax"))
    rest, index = p.cast(tap, "int32"), p.const(0, "int32")
    for axis in reversed(range(2, x.rank)):
        taps, stride, before = (each[axis - 2] for each in (kernel_size, strides, window.padding))
        start = starts.get(axis) or p.iota(_along(x, axis, out.shape[axis]), axis) * stride - before
        outer = p.pointwise(prims.QUOTIENT, rest, taps) if axis > 2 else p.const(0, "int32")
        position = p.cast(start, "int32") + rest - outer * taps
        rest, index = outer, index + position * p.size(math.prod(sides[axis - 1 :]), "int32")
    return [p.checked(maxima, (tap < 0) | (tap >= _EXACT_IN_FLOAT32)), index]


@lowers("lp_pool2d", ("float32",))  # Eager computes the powers of float64 in float32.
def lp_pool(
    x: Expr,
    kernel_size: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    ceil_mode: bool,
    data_format: str,
    padding_algorithm: str,
    order: float,
    out: Meta,
) -> Expr:
    p.require(1 < order < math.inf)
    x, shape = channels_first(x, out.shape, data_format)
    window = pool_window(
        x.shape, shape, kernel_size, strides, paddings, padding_algorithm, ceil_mode
    )
    attrs = Pool("sum", tuple(kernel_size), window)
    total = Expr(prims.POOL, (power(x, order, out),), shape, x.dtype, attrs)
    norm = power(total, 1 / order, out)

    def gradient(g: Expr) -> list[Expr]:
        share = g / power(norm, order - 1, out)
        spread = Expr(prims.POOL_GRAD, (p.detach(share), share), x.shape, x.dtype, attrs)
        return [p.where(spread.equals(0), 0, spread * power(x, order - 1, out))]

    # The gradient's two factors are eager's one quotient only if the norm is finite.
    result = p.checked(p.custom(norm, [x], gradient), ~(p.absolute(norm) < math.inf))
    return in_format(result, data_format)


@lowers("unpool unpool3d", FLOATS)
def unpool(x: Expr, indices: Expr, out: Meta) -> Expr:
    """Lower max unpooling. Of elements with one index the last stays, but all get a gradient."""
    rows, plane = (*x.shape[:2], math.prod(x.shape[2:])), math.prod(out.shape[2:])
    x, indices = p.reshape(x, rows), p.cast(p.reshape(indices, rows), "int64")
    zeros = p.const(0, x.dtype, (*rows[:2], plane))
    result = p.index_update(zeros, p.detach(x), indices, 2)
    result = p.custom(result, [x], lambda g: [p.gather(g, indices, 2)])
    return p.checked(result, outside(indices, plane))


def _count(padded: Size, taps: int, stride: int, dilation: int) -> Size:
    return (padded - dilation * (taps - 1) - 1) // stride + 1


@lowers("unfold", FLOATS)
def unfold(
    x: Expr,
    kernel_size: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    out: Meta,
) -> Expr:
    """Lower `unfold` an axis at a time, which takes a copy for each row and column of a window."""
    top, left, bottom, right = paddings
    shape = *x.shape[:2], x.shape[2] + top + bottom, x.shape[3] + left + right
    if any(paddings):
        x = pad(x, [0, 0, 0, 0, top, bottom, left, right], 0, out._replace(shape=shape))
    x = p.reshape(x, (*shape[:2], 1, 1, *shape[2:]))
    for k in 1, 0:
        taps, stride, dilation = kernel_size[k], strides[k], dilations[k]
        count = _count(shape[2 + k], taps, stride, dilation)
        x = p.concat(
            [p.narrow(x, 4 + k, tap * dilation, count, stride) for tap in range(taps)], 2 + k
        )
    return x


@lowers("fold", FLOATS)
def fold(
    x: Expr,
    kernel_size: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    out: Meta,
) -> Expr:
    """Lower `fold`, which adds each element to where `unfold` would take it from."""
    padded = [side + 2 * before for side, before in zip(out.shape[2:], paddings)]
    counts = map(_count, padded, kernel_size, strides, dilations)
    x = p.reshape(x, (*out.shape[:2], *kernel_size, *counts))
    for k in 0, 1:
        shape = p.resized(p.resized(x.shape, 2 + k, 1), 4 + k, padded[k])
        parts = [
            (p.narrow(x, 2 + k, tap, 1), Box.along(6, 4 + k, tap * dilations[k], strides[k]))
            for tap in range(kernel_size[k])
        ]
        total = p.assemble(shape, [(p.const(0, x.dtype, shape), Box.along(6)), *parts], "add")
        x = p.narrow(total, 4 + k, paddings[k], out.shape[2 + k])
    return x
