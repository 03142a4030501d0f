"""Upsampling fusion: fuses the pointwise ops after an upsampling into the copy that it ends with.

Upsampling by a whole factor repeats pixels, or is a transposed convolution whose windows do not
overlap, which this pass turns into a 1x1 convolution. Either ends in a `merge` of axes, which is a
copy. Moving pointwise ops in front of the `merge` makes them part of that copy:

    before:  y = merge(expand(x)) + skip
    after:   y = merge(expand(x) + split(skip))

The pass applies only with frozen weights.
"""

from __future__ import annotations

from collections.abc import Sequence

from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import AxisGroup, Conv, Permutation, Regrouping, WindowShape
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.primitives import Kind
from sotjit.prims.traversal import reachable

_ONE_PIXEL = Conv(WindowShape((1, 1), (0, 0), (1, 1)), 1)


def fuse_upsampling(computation: Computation) -> Computation:
    if not computation.frozen:
        return computation
    uses, copies = computation.uses(), set[Expr]()
    values = reachable(computation.results)
    needed_whole = {arg for x in values if x.kind is not Kind.POINTWISE for arg in x.args}

    def rule(value: Expr, args: Sequence[Expr]) -> Expr | None:
        if value.prim is prims.CONV_INPUT_GRAD:
            result = _as_product(value, *args)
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


def _as_product(value: Expr, x: Expr, weight: Expr) -> Expr | None:
    """Rewrite a transposed convolution as a 1x1 convolution and a pixel shuffle.

    Returns None unless its windows tile the result with no overlap or gap.
    """
    window, groups = value.attrs_as(Conv)
    images, channels, height, width = x.shape
    outputs, down, across = weight.shape[1:]
    tiles = (groups, *window) == (1, (down, across), (0, 0), (1, 1))
    if not tiles or value.shape[2:] != (height * down, width * across):
        return None
    by_tap = p.reshape(p.permute(weight, (2, 3, 1, 0)), (down * across * outputs, channels, 1, 1))
    shape = images, by_tap.shape[0], height, width
    taps = p.move_axis(Expr(prims.CONV, (x, by_tap), shape, x.dtype, _ONE_PIXEL), 1, -1)
    spread = p.move_axis(p.reshape(taps, (images, height, width, down, across, outputs)), 3, 2)
    return p.move_axis(p.reshape(spread, (images, *value.shape[2:], outputs)), -1, 1)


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

    result = Expr(value.prim, map(apart, args), shape, value.dtype, value.attrs)
    return p.permute(p.reshape(result.marked_like(value), merge.shape), order.order)
