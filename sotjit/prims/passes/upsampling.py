"""Upsampling fusion: moves the ops after an upsampling in front of the copy that it ends with.

Upsampling by a whole factor repeats pixels, or is a transposed convolution whose windows do not
overlap, which this pass turns into a 1x1 convolution and a pixel shuffle. Either ends in a `merge`
of axes, which is a copy. Pointwise ops in front of the `merge` are part of that copy:

    before:  y = merge(expand(x)) + skip
    after:   y = merge(expand(x) + split(skip))

Ops that treat all pixels alike move further. In front of a shuffle, a bias and an activation are
the convolution's epilogue, and a 1x1 convolution may leave fewer channels to shuffle. In front of a
repeat, a 1x1 convolution has fewer pixels to compute, also if it reads a concatenation:

    before:  y = conv(concat(repeat(a), b), w)
    after:   y = repeat(conv(a, w[:, :n])) + conv(b, w[:, n:])

The pass applies only with frozen weights.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from sotjit.graph.sizes import Size, hint
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import (
    AxisGroup,
    Box,
    Conv,
    Parts,
    Permutation,
    Regrouping,
    WindowShape,
)
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.primitives import Kind
from sotjit.prims.traversal import reachable

_ONE_PIXEL = Conv(WindowShape((1, 1), (0, 0), (1, 1)), 1)
_FROM_CHANNELS_LAST = Permutation((0, 3, 1, 2))
_WORTH_SPLITTING = 64  # Repeated channels. With fewer, adding the parts costs what they save.


class _Shuffle(NamedTuple):
    """An image before its pixel shuffle.

    With channels last, the elements of the image `taps` are in the order of `axes`: batch, rows and
    columns of blocks of pixels, rows and columns within a block, and channels.
    """

    taps: Expr
    axes: p.ExprShape

    def value(self) -> Expr:
        images, height, width, down, across, channels = self.axes
        spread = p.move_axis(p.reshape(p.move_axis(self.taps, 1, -1), self.axes), 3, 2)
        return _image(spread, images, height * down, width * across, channels)

    def convolved(self, weight: Expr) -> _Shuffle:
        images, height, *row, channels = self.axes
        pixels = _image(p.move_axis(self.taps, 1, -1), images, height, math.prod(row), channels)
        return _Shuffle(_conv(pixels, weight), p.resized(self.axes, -1, weight.shape[0]))

    def operand(self, x: Expr) -> Expr | None:
        """`x` in the shape of `taps`, or None unless it is the same for all pixels."""
        source, length = x.args[0] if x.prim is prims.EXPAND else x, self.taps.shape[1]
        if x.prim is prims.CONST:
            return p.const(x.number, x.dtype, self.taps.shape)
        if math.prod(source.shape) != source.shape[1]:
            return None
        rows = p.broadcast(p.reshape(source, source.shape[1:2]), (length // x.shape[1], x.shape[1]))
        return p.broadcast(p.reshape(rows, (length, 1, 1)), self.taps.shape)


def fuse_upsampling(computation: Computation) -> Computation:
    if not computation.frozen:
        return computation
    uses, copies, shuffles = computation.uses(), set[Expr](), dict[Expr, _Shuffle]()
    values = reachable(computation.results)
    needed_whole = {arg for x in values if x.kind is not Kind.POINTWISE for arg in x.args}

    def convolved(value: Expr, x: Expr, weight: Expr) -> _Shuffle | None:
        """The 1x1 convolution of a shuffled image, unless that leaves more to shuffle."""
        pays = x in shuffles and uses[value.args[0]] == 1 and weight.count <= hint(x.shape[1]) ** 2
        return shuffles[x].convolved(weight) if pays else None

    def shuffled(value: Expr, args: Sequence[Expr]) -> _Shuffle | None:
        if value.prim is prims.CONV_INPUT_GRAD and (weight := _by_tap(value, *args)):
            earlier = convolved(value, args[0], weight)
            taps = earlier.value() if earlier else _conv(args[0], weight)
            images, _, *sides = taps.shape
            return _Shuffle(taps, (images, *sides, *args[1].shape[2:], value.shape[1]))
        if _is_one_pixel(value):
            return convolved(value, *args)
        if value.kind is not Kind.POINTWISE:
            return None
        found = [shuffles[x] for x in args if x in shuffles]
        are_alike = len({(x.taps.shape, x.axes) for x in found}) == 1
        if not (are_alike and needed_whole.isdisjoint(value.args)):
            return None
        operands = [shuffles[x].taps if x in shuffles else found[0].operand(x) for x in args]
        if None in operands:
            return None
        return found[0]._replace(taps=_pointwise(value, [*filter(None, operands)]))

    def rule(value: Expr, args: Sequence[Expr]) -> Expr | None:
        result: Expr | None
        if shuffle := shuffled(value, args):
            shuffles[result := shuffle.value()] = shuffle
        elif _is_one_pixel(value):
            result = _before_repeats(*args)
        elif value.prim is prims.PERMUTE and args[0].prim is prims.MERGE:
            repeats = args[0].args[0].prim is prims.EXPAND and uses[value.args[0]] == 1
            result = value.with_args(args) if repeats else None
        elif value.kind is Kind.POINTWISE:
            copy = next((new for new in args if new in copies), None)
            result = copy and _before_merge(copy, value, args)
        else:
            return None
        if result and value not in needed_whole and result.args[0].prim is prims.MERGE:
            copies.add(result)
        return result

    return computation.rewritten(rule)


def _image(channels_last: Expr, *shape: Size) -> Expr:
    """The image whose elements, with channels last, are those given. `shape` is in that order."""
    return p.move_axis(p.reshape(channels_last, shape), -1, 1)


def _conv(x: Expr, weight: Expr) -> Expr:
    return Expr(
        prims.CONV, (x, weight), p.resized(x.shape, 1, weight.shape[0]), x.dtype, _ONE_PIXEL
    )


def _pointwise(like: Expr, args: Sequence[Expr]) -> Expr:
    return Expr(like.prim, args, args[0].shape, like.dtype, like.attrs).marked_like(like)


def _is_one_pixel(value: Expr) -> bool:
    if value.prim is not prims.CONV or value.attrs != _ONE_PIXEL:
        return False
    x, weight = value.args
    return weight.shape[2:] == (1, 1) and x.shape[2:] == value.shape[2:]


def _by_tap(value: Expr, x: Expr, weight: Expr) -> Expr | None:
    """The weight of the 1x1 convolution that, with a pixel shuffle, is a transposed convolution.

    Returns None unless its windows tile the result with no overlap or gap.
    """
    window, groups = value.attrs_as(Conv)
    if x.rank != 4:
        return None
    channels, outputs, down, across = weight.shape
    tiles = (groups, *window) == (1, (down, across), (0, 0), (1, 1))
    if not tiles or value.shape[2:] != (x.shape[2] * down, x.shape[3] * across):
        return None
    return p.reshape(p.permute(weight, (2, 3, 1, 0)), (down * across * outputs, channels, 1, 1))


def _before_repeats(x: Expr, weight: Expr) -> Expr | None:
    """The 1x1 convolution of `x`, with any part that repeats pixels convolved before that."""
    if _repeats_pixels(x):
        return _convolved_repeat(x, weight)
    if x.prim is not prims.ASSEMBLE or len(x.args) != 2:
        return None
    boxes, overlap = x.attrs_as(Parts)
    if overlap != "disjoint" or boxes[1] != Box.along(4, 1, x.args[0].shape[1]):
        return None
    weights = [p.narrow(weight, 1, box.starts[1], y.shape[1]) for y, box in zip(x.args, boxes)]
    for k, (part, other) in enumerate((x.args, x.args[::-1])):
        if _repeats_pixels(part) and hint(part.shape[1]) >= _WORTH_SPLITTING:
            first, second = _convolved_repeat(part, weights[k]), _conv(other, weights[1 - k])
            return _before_merge(first, first + second, (first, second))
    return None


def _repeats_pixels(x: Expr) -> bool:
    """Whether `x` is an image as nearest-neighbour upsampling by whole factors is lowered."""
    if x.attrs != _FROM_CHANNELS_LAST or x.args[0].prim is not prims.MERGE:
        return False
    spread = x.args[0].args[0]
    if spread.prim is not prims.EXPAND or spread.rank != 8:
        return False
    pairs = zip(spread.shape[::2], spread.shape[1::2])
    is_spaced = spread.args[0].shape == tuple(n for side in spread.shape[::2] for n in (side, 1))
    keeps_channels = spread.shape[-1] == 1
    return is_spaced and keeps_channels and x.args[0].shape == tuple(a * b for a, b in pairs)


def _convolved_repeat(x: Expr, weight: Expr) -> Expr:
    spread, outputs = x.args[0].args[0], weight.shape[0]
    small = p.move_axis(_conv(_image(spread.args[0], *spread.shape[::2]), weight), 1, -1)
    spaced = p.reshape(small, p.resized(spread.args[0].shape, -2, outputs))
    again = p.broadcast(spaced, p.resized(spread.shape, -2, outputs))
    return _image(again, *p.resized(x.args[0].shape, -1, outputs))


def _before_merge(copy: Expr, value: Expr, args: Sequence[Expr]) -> Expr:
    """Move the pointwise `value` in front of the `merge` under `copy`, one of its arguments."""
    order, merge = copy.attrs_as(Permutation), copy.args[0]
    shape = merge.args[0].shape
    # `reshape` would not see that sizes agree which are different expressions.
    parts = Regrouping(tuple(AxisGroup(new, old) for old, new in merge.attrs_as(Regrouping).groups))

    def apart(arg: Expr) -> Expr:
        arg = p.permute(arg, order.inverse)
        if arg.prim is prims.CONST or arg.prim.reshapes:
            return p.reshape(arg, shape)
        return Expr(prims.SPLIT, (arg,), shape, arg.dtype, parts)

    result = _pointwise(value, [*map(apart, args)])
    return p.permute(p.reshape(result, merge.shape), order.order)
