"""Lowerings of the ops of object detectors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sotjit.graph.dtypes import FLOATS
from sotjit.graph.ir import Meta
from sotjit.graph.ops.detection import distinct_ratios
from sotjit.graph.sizes import Number, Size
from sotjit.prims import autodiff
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr
from sotjit.prims.lowerings.registry import lowers
from sotjit.prims.primitives import Kind, Primitive

_MOST_SAMPLES = 2**15  # Along one side of a bin. A box that needs more is left to eager.
_WHOLE_FLOATS = 2**22  # Whole numbers up to here, and sums of a few, are exact in float32.

# Images and results are channels-last. A row of `regions` has the number of its image, and then as
# (y, x) pairs the box's corner, the size of a bin, and the samples along a bin's sides.
# (images, regions): the mean of the bilinear samples in each bin of each region.
ROI_ALIGN = Primitive(
    "roi_align",
    Kind.COMPOUND,
    2,
    FLOATS,
    shapes_fit=lambda _, out, images, regions: out[::3] == (regions[0], images[3]),
)
# (the result's gradient, regions)
ROI_ALIGN_GRAD = Primitive(
    "roi_align_grad",
    Kind.COMPOUND,
    2,
    FLOATS,
    shapes_fit=lambda _, out, g, regions: g[::3] == (regions[0], out[3]),
)
# (images, bins): for each bin and channel, the number of the pixel with the first maximum, or -1.
# A bin is the number of its image, and then as (y, x) pairs its first pixel and its end.
ROI_ARGMAX = Primitive(
    "roi_argmax",
    Kind.COMPOUND,
    2,
    FLOATS,
    shapes_fit=lambda _, out, images, bins: out == (bins[0], images[3]),
)
autodiff.RULES |= dict.fromkeys((ROI_ALIGN, ROI_ALIGN_GRAD), autodiff.no_second_gradient)


def _constants(numbers: object, like: Expr) -> Expr:
    """Numbers that Paddle holds in float32, in the dtype of `like`."""
    return p.array(np.array(numbers, "float32").astype(like.dtype))


def _size_pair(first: Size, second: Size, like: Expr) -> Expr:
    is_first = p.iota((2,), 0).equals(0)
    return p.where(is_first, p.const(first, like.dtype), p.const(second, like.dtype))


def _pairs(boxes: Expr) -> tuple[Expr, Expr]:
    return p.narrow(boxes, -1, 0, 2), p.narrow(boxes, -1, 2, 2)


def _image_numbers(counts: Expr, boxes: Size) -> tuple[Expr, Expr]:
    """Each box's image, as a column, and where the images' `counts` of boxes are invalid."""
    p.require(counts.dtype == "int32")
    ends = p.scan(p.cast(counts, "int64"), 0)
    passed = p.cast(ends <= p.iota((boxes, *ends.shape), 0), "int64")
    total = p.narrow(ends, 0, ends.shape[0] - 1, 1)
    return p.reduce(prims.SUM, passed, [1]), (counts < 0) | total.differs(boxes)


@lowers("roi_align", FLOATS)
def roi_align(
    x: Expr, boxes: Expr, counts: Expr, scale: float, samples: int, aligned: bool, out: Meta
) -> Expr:
    """Lower `roi_align`. Paddle's gradient widens a box to one pixel even if it is `aligned`."""
    p.require(x.dtype == boxes.dtype)
    count, channels, *bins = out.shape
    numbers, miscounted = _image_numbers(counts, count)
    corners = boxes * p.single(scale, x) - 0.5 * aligned
    low, high = (p.concat([p.narrow(corners, 1, k + n, 1) for n in (1, 0)], 1) for k in (0, 2))

    def regions(least: float) -> tuple[Expr, Expr]:
        size = p.maximum(high - low, least) / _size_pair(bins[0], bins[1], x)
        grid = (
            p.const(samples, x.dtype, size.shape) if samples > 0 else p.pointwise(prims.CEIL, size)
        )
        usable = (grid >= 0) & (grid <= _MOST_SAMPLES) & (p.absolute(low + size) < math.inf)
        columns = p.cast(numbers, x.dtype), low, size, p.where(usable, grid, 0)
        return p.concat(columns, 1), ~usable

    images = p.move_axis(x, 1, -1)
    table, unusable = regions(-math.inf if aligned else 1)
    result = Expr(ROI_ALIGN, (images, table), (count, *bins, channels), x.dtype)
    widened = regions(1)[0] if aligned else table
    gradient = lambda g: [Expr(ROI_ALIGN_GRAD, (g, widened), images.shape, x.dtype)]
    result = p.checked(p.custom(result, [images], gradient), unusable)
    return p.move_axis(p.checked(result, miscounted), -1, 1)


@lowers("roi_pool", FLOATS)
def roi_pool(x: Expr, boxes: Expr, counts: Expr, scale: float, out: Meta) -> Expr:
    """Lower `roi_pool` as a search for each bin's maximum, and a gather that gives the gradient."""
    count, channels, down, across = out.shape
    pixels, shape = x.shape[2] * x.shape[3], (count, down, across, 1)
    p.require(x.dtype == boxes.dtype)
    numbers, miscounted = _image_numbers(counts, count)
    corners = p.reshape(p.detach(boxes) * p.single(scale, x), (count, 1, 1, 4))
    size = p.cast(p.absolute(corners), "float64")  # Halves are rounded away from zero.
    rounded = p.pointwise(
        prims.COPYSIGN, p.cast(p.pointwise(prims.FLOOR, size + 0.5), x.dtype), corners
    )

    def edges(axis: int) -> list[Expr]:
        low, high = (p.narrow(rounded, 3, k - axis, 1) for k in (2, 4))
        step = p.cast(p.maximum(high - low + 1, 1), "float32") / p.const(shape[axis], "float32")
        at = p.cast(p.iota(shape, axis), "float32")
        ends = p.pointwise(prims.FLOOR, at * step), p.pointwise(prims.CEIL, (at + 1) * step)
        limit = p.const(x.shape[axis + 1], x.dtype)
        return [p.clamp(p.cast(end, x.dtype) + low, 0, limit) for end in ends]

    (top, bottom), (left, right) = edges(1), edges(2)
    numbers = p.broadcast(p.reshape(numbers, (count, 1, 1, 1)), shape)
    table = p.concat([p.cast(numbers, x.dtype), top, left, bottom, right], 3)
    images, bins = p.move_axis(x, 1, -1), count * down * across
    operands = p.detach(images), p.reshape(table, (bins, 5))
    best = Expr(ROI_ARGMAX, operands, (bins, channels), x.dtype)
    index = p.reshape(numbers, (bins, 1)) * p.size(pixels, "int64") + p.cast(best, "int64")
    found = p.gather(p.reshape(images, (x.shape[0] * pixels, channels)), index, 0)
    is_empty = p.reshape((bottom <= top) | (right <= left), (bins, 1))
    least = p.const(float(np.finfo(x.dtype).min), x.dtype)
    result = p.checked(p.where(best < 0, p.where(is_empty, 0, least), found), miscounted)
    is_inexact = ~(size < _WHOLE_FLOATS) | (p.size(pixels, "float64") > _WHOLE_FLOATS)
    return p.move_axis(
        p.reshape(p.checked(result, is_inexact), (count, down, across, channels)), -1, 1
    )


@lowers("prior_box", FLOATS)
def prior_box(
    x: Expr,
    image: Expr,
    min_sizes: Sequence[float],
    max_sizes: Sequence[float],
    ratios: Sequence[float],
    variances: Sequence[float],
    flip: bool,
    clip: bool,
    step_x: float,
    step_y: float,
    offset: float,
    squares_first: bool,
    out: Meta,
) -> list[Expr]:
    shapes = []
    for at, low in enumerate(np.array(min_sizes, "float32")):
        stretched = [(low * root, low / root) for root in np.sqrt(distinct_ratios(ratios, flip))]
        larger = [(np.sqrt(low * np.float32(high)),) * 2 for high in max_sizes[at : at + 1]]
        place = 1 if squares_first else len(stretched)
        shapes += stretched[:place] + larger + stretched[place:]
    reach = _constants([(-w / 2, -h / 2, w / 2, h / 2) for w, h in shapes], x)
    is_x = (p.iota((4,), 0) & 1).equals(0)
    pair = lambda along_x, along_y: p.where(
        is_x, p.cast(along_x, x.dtype), p.cast(along_y, x.dtype)
    )
    extent, cells = (pair(*(p.const(n, x.dtype) for n in t.shape[:1:-1])) for t in (image, x))
    step = pair(p.single(step_x, x), p.single(step_y, x)) if step_x and step_y else extent / cells
    centre = (pair(p.iota(out.shape, 1), p.iota(out.shape, 0)) + p.single(offset, x)) * step
    boxes = (centre + reach) / extent
    return [
        p.clamp(boxes, 0, 1) if clip else boxes,
        p.broadcast(_constants(variances, x), out.shape),
    ]


@lowers("box_coder", FLOATS)
def box_coder(
    priors: Expr,
    prior_variances: Expr | None,
    targets: Expr,
    code: str,
    normalized: bool,
    axis: int,
    variances: Sequence[float],
) -> Expr:
    encodes, extra = code == "encode_center_size", int(not normalized)
    spread = prior_variances or _constants(variances or [1] * 4, targets)
    if not encodes and axis == 1:
        priors, spread = (p.reshape(x, (*x.shape[:-1], 1, 4)) for x in (priors, spread))
    low, high = _pairs(priors)
    size = high - low + extra
    centre = low + size / 2
    if encodes:
        low, high = _pairs(p.reshape(targets, (targets.shape[0], 1, 4)))
        shift, growth = ((high + low) / 2 - centre) / size, (high - low + extra) / size
        return p.concat([shift, p.log(p.absolute(growth))], -1) / spread
    shift, growth = _pairs(spread * targets)
    centre, half = shift * size + centre, p.exp(growth) * size / 2
    return p.concat([centre - half, centre + half - extra], -1)


@lowers("yolo_box", FLOATS)
def yolo_box(
    x: Expr,
    image_sizes: Expr,
    anchors: Sequence[int],
    classes: int,
    threshold: Number,
    stride: int,
    clip: bool,
    scale: float,
    iou_aware: bool,
    iou_share: float,
) -> list[Expr]:
    (batch, _, height, width), count = x.shape, len(anchors) // 2

    def by_anchor(first: int, entries: int) -> Expr:
        channels = p.narrow(x, 1, first, count * entries)
        return p.move_axis(p.reshape(channels, (batch, count, entries, height, width)), 2, -1)

    cells = by_anchor(count * iou_aware, 5 + classes)
    confidence = p.sigmoid(p.narrow(cells, -1, 4, 1))
    if iou_aware:
        share, overlap = p.single(iou_share, x), p.sigmoid(by_anchor(0, 1))
        confidence = p.pointwise(prims.POW, confidence, 1 - share)
        confidence *= p.pointwise(prims.POW, overlap, share)
    dropped, corners = confidence < p.single(threshold, x), dict[int, Expr]()
    for k, side in enumerate((width, height)):
        extent = p.reshape(p.cast(p.narrow(image_sizes, 1, 1 - k, 1), x.dtype), (batch, 1, 1, 1, 1))
        within = p.sigmoid(p.narrow(cells, -1, k, 1)) * p.single(scale, x)
        cell = p.cast(p.iota((height, width, 1), 1 - k), x.dtype)
        centre = (cell + within - (p.single(scale, x) - 1) / 2) * extent / side
        anchor = p.reshape(_constants(anchors[k::2], x), (count, 1, 1, 1))
        half = p.exp(p.narrow(cells, -1, 2 + k, 1)) * anchor * extent / (stride * side) / 2
        low, high = centre - half, centre + half
        if clip:
            low, high = p.where(low > 0, low, 0), p.where(high < extent - 1, high, extent - 1)
        corners |= {k: low, k + 2: high}
    boxes = p.concat([p.where(dropped, 0, corners[k]) for k in range(4)], -1)
    return [boxes, p.where(dropped, 0, confidence * p.sigmoid(p.narrow(cells, -1, 5, classes)))]
