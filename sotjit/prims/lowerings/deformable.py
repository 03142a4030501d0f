"""The lowering of deformable convolution, whose taps read the image between its pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from sotjit.graph.dtypes import FLOATS
from sotjit.graph.ir import Meta
from sotjit.prims import autodiff
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import ResultNumber
from sotjit.prims.build import Expr
from sotjit.prims.lowerings.registry import lowers
from sotjit.prims.primitives import Kind, Primitive

# (images, taps, weight). The images are channels-last. The taps have the axes image, place in the
# result, place in the window, and group of channels, and then hold y, x and a factor. The weight's
# rows are the places in the window times the channels. The result's axes are image, place, filter.
DEFORM = Primitive(
    "deform",
    Kind.COMPOUND,
    3,
    FLOATS,
    shapes_fit=lambda _, out, images, taps, weight: out == (*taps[:2], weight[1]),
)
# (images, taps, weight, the result's gradient): the gradients of the first three.
DEFORM_GRAD = Primitive(
    "deform_grad",
    Kind.COMPOUND,
    4,
    FLOATS,
    extra_results=(1, 2),
    shapes_fit=lambda _, out, images, *others: out == images,
)


def _gradient(g: Expr, out: Expr, images: Expr, *others: Expr) -> list[Expr]:
    first = Expr(DEFORM_GRAD, (images, *others, g), images.shape, g.dtype)
    extra = lambda k, x: Expr(prims.EXTRA_RESULT, (first,), x.shape, x.dtype, ResultNumber(k))
    return [first, *(extra(k, x) for k, x in enumerate(others))]


autodiff.RULES |= {DEFORM: _gradient, DEFORM_GRAD: autodiff.no_second_gradient}


@lowers("deformable_conv", FLOATS)
def deformable_conv(
    x: Expr,
    offset: Expr,
    weight: Expr,
    mask: Expr | None,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    offset_groups: int,
    groups: int,
    out: Meta,
) -> Expr:
    p.require(groups == 1 and x.dtype == offset.dtype == weight.dtype)
    (batch, filters, *sides), (_, channels, *window) = out.shape, weight.shape
    shape = (batch, *sides, *window, offset_groups, 1)

    def by_tap(values: Expr, entries: int) -> Expr:
        values = p.reshape(values, (batch, offset_groups, *window, entries, *sides))
        return p.permute(values, (0, 5, 6, 2, 3, 1, 4))

    def position(k: int) -> Expr:
        plain = p.iota(shape, 1 + k) * strides[k] + p.iota(shape, 3 + k) * dilations[k]
        return p.cast(plain - paddings[k], x.dtype) + p.narrow(by_tap(offset, 2), -1, k, 1)

    factors = by_tap(mask, 1) if mask else p.const(1, x.dtype, shape)
    taps = p.concat([position(0), position(1), factors], -1)
    taps = p.reshape(taps, (batch, math.prod(sides), math.prod(window), offset_groups, 3))
    rows = p.reshape(p.permute(weight, (2, 3, 1, 0)), (math.prod(window) * channels, filters))
    result = Expr(DEFORM, (p.move_axis(x, 1, -1), taps, rows), (*taps.shape[:2], filters), x.dtype)
    return p.move_axis(p.reshape(result, (batch, *sides, filters)), -1, 1)
