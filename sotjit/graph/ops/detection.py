"""The ops of object detectors whose result sizes follow from their operands' sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from sotjit.graph.dtypes import FLOATS
from sotjit.graph.ir import Meta
from sotjit.graph.ops.registry import dynamic_op
from sotjit.graph.ops.shape_env import ShapeEnv, require, shaped
from sotjit.graph.sizes import Number


def _regions(env: ShapeEnv, x: Meta, boxes: Meta, counts: Meta, height: int, width: int) -> Meta:
    require(len(x.shape) == 4 and len(boxes.shape) == 2 and height > 0 and width > 0)
    env.same(boxes.shape[1], 4)
    env.same_shape(counts.shape, x.shape[:1])
    env.expect_alike(x, boxes)
    env.expect(counts.dtype == "int32")
    return shaped(x, (boxes.shape[0], x.shape[1], height, width))


@dynamic_op("roi_align", FLOATS, gradient="x", saves="boxes", fallible=True)
def roi_align(
    env: ShapeEnv,
    x: Meta,
    boxes: Meta,
    counts: Meta,
    height: int,
    width: int,
    scale: float,
    samples: int,
    aligned: bool,
) -> Meta:
    require(scale > 0)
    return _regions(env, x, boxes, counts, height, width)


@dynamic_op("roi_pool", FLOATS, gradient="x", fallible=True)
def roi_pool(
    env: ShapeEnv, x: Meta, boxes: Meta, counts: Meta, height: int, width: int, scale: float
) -> Meta:
    return roi_align(env, x, boxes, counts, height, width, scale, 1, False)


@dynamic_op("psroi_pool", FLOATS, gradient="x", fallible=True)
def psroi_pool(
    env: ShapeEnv,
    x: Meta,
    boxes: Meta,
    counts: Meta,
    height: int,
    width: int,
    channels: int,
    scale: float,
) -> Meta:
    count, given, *_ = roi_pool(env, x, boxes, counts, height, width, scale).shape
    env.same(given, channels * height * width)
    return shaped(x, (count, channels, height, width))


def distinct_ratios(ratios: Sequence[float], flip: bool) -> list[np.float32]:
    """The aspect ratios of `prior_box`: 1, and each new one, with its inverse if `flip`."""
    found = [np.float32(1)]
    for ratio in map(np.float32, ratios):
        if all(abs(ratio - other) >= 1e-6 for other in found):
            found += [ratio, np.float32(1) / ratio][: 1 + flip]
    return found


@dynamic_op("prior_box", FLOATS, gradient="")
def prior_box(
    env: ShapeEnv,
    x: Meta,
    image: Meta,
    min_sizes: list[float],
    max_sizes: list[float],
    ratios: list[float],
    variances: list[float],
    flip: bool,
    clip: bool,
    step_x: float,
    step_y: float,
    offset: float,
    squares_first: bool,
) -> tuple[Meta, Meta]:
    require(len(x.shape) == len(image.shape) == 4 and len(variances) == 4)
    require(min_sizes and len(max_sizes) in (0, len(min_sizes)))
    require(all(n > 0 for n in (*ratios, *min_sizes)))
    require(all(low < high for low, high in zip(min_sizes, max_sizes)))
    env.expect_alike(x, image)
    count = len(distinct_ratios(ratios, flip)) * len(min_sizes) + len(max_sizes)
    boxes = shaped(x, (*x.shape[2:], count, 4))
    return boxes, boxes


@dynamic_op("box_coder", FLOATS, gradient="")
def box_coder(
    env: ShapeEnv,
    priors: Meta,
    prior_variances: Meta | None,
    targets: Meta,
    code: Literal["encode_center_size", "decode_center_size"],
    normalized: bool,
    axis: Literal[0, 1],
    variances: list[float],
) -> Meta:
    encodes = code == "encode_center_size"
    require(len(priors.shape) == 2 and len(targets.shape) == (2 if encodes else 3))
    require(len(variances) in ((0,) if prior_variances else (0, 4)))
    env.expect_alike(priors, prior_variances, targets)
    env.same(priors.shape[1], targets.shape[-1], 4)
    env.same_shape(priors.shape, (prior_variances or priors).shape)
    if encodes:
        return shaped(targets, (targets.shape[0], priors.shape[0], 4))
    env.same(priors.shape[0], targets.shape[1 - axis])
    return targets


@dynamic_op("yolo_box", FLOATS, gradient="")
def yolo_box(
    env: ShapeEnv,
    x: Meta,
    image_sizes: Meta,
    anchors: list[int],
    classes: int,
    threshold: Number,
    stride: int,
    clip: bool,
    scale: float,
    iou_aware: bool,
    iou_share: float,
) -> tuple[Meta, Meta]:
    require(len(x.shape) == 4 and anchors and len(anchors) % 2 == 0 and classes > 0)
    require(stride > 0 and 0 <= iou_share <= 1)
    batch, channels, height, width = x.shape
    env.same(channels, len(anchors) // 2 * (5 + classes + iou_aware))
    env.same_shape(image_sizes.shape, (batch, 2))
    env.expect(image_sizes.dtype == "int32")
    count = len(anchors) // 2 * height * width
    return shaped(x, (batch, count, 4)), shaped(x, (batch, count, classes))


@dynamic_op("yolo_loss", (), fallible=True)
def yolo_loss(
    env: ShapeEnv,
    x: Meta,
    boxes: Meta,
    labels: Meta,
    scores: Meta | None,
    anchors: list[int],
    anchor_mask: list[int],
    classes: int,
    threshold: float,
    stride: int,
    smooth_labels: bool,
    scale: float,
) -> Meta:
    return shaped(x, x.shape[:1])


@dynamic_op("deformable_conv", FLOATS)
def deformable_conv(
    env: ShapeEnv,
    x: Meta,
    offset: Meta,
    weight: Meta,
    mask: Meta | None,
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    offset_groups: int,
    groups: int,
    images_at_once: Literal[1],
) -> Meta:
    require(len(x.shape) == len(weight.shape) == 4)
    require(len(strides) == len(paddings) == len(dilations) == 2 and min(paddings) >= 0)
    require(min(*strides, *dilations, offset_groups, groups) > 0)
    env.expect_alike(x, offset, weight, mask)
    filters, depth, *kernel = map(env.specialise, weight.shape)
    channels = env.same(x.shape[1], depth * groups)
    require(filters % groups == filters % offset_groups == channels % offset_groups == 0)
    window = zip(x.shape[2:], kernel, strides, paddings, dilations)
    sides = [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in window]
    taps = offset_groups * kernel[0] * kernel[1]
    batch, _, *sides = env.same_shape((x.shape[0], 2 * taps, *sides), offset.shape)
    if mask:
        env.same_shape(mask.shape, (batch, taps, *sides))
    return shaped(x, (batch, filters, *sides))
