"""Lowerings of the padded twins of non-maximum suppression (`graph/ops/suppression.py`)."""

from __future__ import annotations

from typing import NamedTuple

from sotjit.graph.dtypes import FLOATS
from sotjit.graph.ir import Meta
from sotjit.paddle_compat import versions
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr
from sotjit.prims.lowerings.registry import lowers
from sotjit.prims.primitives import Kind, Primitive

COLUMNS = 7  # Of a detection: its label, its score, four corners, and the number of its box.


class Greedy(NamedTuple):
    """A box is dropped if it overlaps a kept one by more than `threshold`.

    While that is above a half, each kept box multiplies it by `eta`, if that is below 1.
    """

    threshold: float
    eta: float = 1.0


class Decay(NamedTuple):
    """Matrix NMS: overlaps with better boxes lower a score, which must stay above `least`."""

    least: float
    sigma: float | None  # Of the Gaussian. With None the decay is linear.


class Detection(NamedTuple):
    method: Greedy | Decay
    least_score: float
    per_class: int  # The most candidates. This and the next are negative for no limit.
    per_image: int  # The most detections.
    background: int
    normalized: bool  # Otherwise corners count pixels, and both ends lie inside the box.


# Of boxes [n, 4], best first. It gives the numbers of those kept, zeros, and last how many.
SUPPRESS = Primitive(
    "suppress",
    Kind.COMPOUND,
    1,
    FLOATS,
    Greedy,
    result_dtype="int64",
    shapes_fit=lambda _, out, boxes: out == (boxes[0] + 1,) and boxes[1:] == (4,),
)
# Of boxes [images, 1, n, 4] and scores [images, classes, n]. With each image's count of boxes, all
# images share boxes [1, classes, n, 4] instead. It gives rows of detections, rows of zeros, and
# last a row for each image that starts with its count.
DETECT = Primitive(
    "detect",
    Kind.COMPOUND,
    2,
    FLOATS,
    Detection,
    optional=1,
    result_dtype="float64",
    fixed_dtypes={2: "int32"},
    shapes_fit=lambda _, out, boxes, scores, *counts: (
        out[1:] == (COLUMNS,) and boxes[2:] == (scores[2], 4)
    ),
)


@lowers("padded_nms", ("int64",))
def padded_nms(boxes: Expr, threshold: float) -> list[Expr]:
    p.require(versions.HAS_PLAIN_SUPPRESSION)
    p.require(boxes.dtype in FLOATS)
    length = boxes.shape[0]
    found = Expr(SUPPRESS, (boxes,), (length + 1,), "int64", Greedy(threshold))
    return [p.narrow(found, 0, 0, length), p.narrow(found, 0, length, 1)]


def _detections(args: list[Expr], attrs: Detection, outs: list[Meta]) -> list[Expr]:
    p.require(args[0].dtype == args[1].dtype and attrs.per_class and attrs.per_image)
    rows, images = outs[0].shape[0], outs[2].shape[0]
    found = Expr(DETECT, tuple(args), (rows + images, COLUMNS), "float64", attrs)
    detections = p.narrow(found, 0, 0, rows)
    counts = p.narrow(p.narrow(found, 0, rows, images), 1, 0, 1)
    return [
        p.cast(p.narrow(detections, 1, 0, COLUMNS - 1), args[0].dtype),
        p.cast(p.narrow(detections, 1, COLUMNS - 1, 1), "int32"),
        p.cast(counts, "int32"),
        p.reduce(prims.SUM, p.cast(counts, "int64"), [0]),
    ]


def _for_all_classes(boxes: Expr) -> Expr:
    return p.reshape(boxes, (boxes.shape[0], 1, *boxes.shape[1:]))


@lowers("padded_multiclass_nms3", FLOATS)
def padded_multiclass_nms3(
    boxes: Expr,
    scores: Expr,
    counts: Expr | None,
    least_score: float,
    per_class: int,
    per_image: int,
    threshold: float,
    normalized: bool,
    eta: float,
    background: int,
    outs: list[Meta],
) -> list[Expr]:
    p.require(versions.HAS_PLAIN_SUPPRESSION)
    method = Greedy(threshold, eta)
    attrs = Detection(method, least_score, per_class, per_image, background, normalized)
    if scores.rank == 3:
        return _detections([_for_all_classes(boxes), scores], attrs, outs)
    assert counts
    p.require(counts.dtype == "int32")
    total = p.reduce(prims.SUM, p.cast(counts, "int64"), [0])
    counts = p.checked(counts, (counts < 0) | (p.size(scores.shape[0], "int64") < total))
    by_class = [p.move_axis(x, 1, 0) for x in (boxes, scores)]
    return _detections([*(p.reshape(x, (1, *x.shape)) for x in by_class), counts], attrs, outs)


@lowers("padded_matrix_nms", FLOATS)
def padded_matrix_nms(
    boxes: Expr,
    scores: Expr,
    least_score: float,
    per_class: int,
    per_image: int,
    least_decayed: float,
    gaussian: bool,
    sigma: float,
    background: int,
    normalized: bool,
    outs: list[Meta],
) -> list[Expr]:
    p.require(versions.HAS_PLAIN_SUPPRESSION)
    method = Decay(least_decayed, sigma if gaussian else None)
    attrs = Detection(method, least_score, per_class, per_image, background, normalized)
    return _detections([_for_all_classes(boxes), scores], attrs, outs)
