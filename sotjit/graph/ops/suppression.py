"""Non-maximum suppression, whose results have as many rows as the data lets survive.

Native code must know all sizes before it starts. So each op has a *padded* twin, whose results have
room for all that can survive, and whose last result says how many rows did:

    kept: int64[?] = nms(boxes, 0.5)    ->    room: int64[n], total = padded_nms(boxes, 0.5)
                                              kept = first_rows(room, total)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle

from sotjit.graph import sizes
from sotjit.graph.dtypes import FLOATS
from sotjit.graph.ir import Meta
from sotjit.graph.ops.registry import dynamic_op
from sotjit.graph.ops.shape_env import ShapeEnv, require, shaped
from sotjit.paddle_compat.ops import c_ops

_padded_op = functools.partial(dynamic_op, dtypes=FLOATS, gradient="", saves="", fallible=True)
_selecting_op = functools.partial(_padded_op, sized_by_data=True)


@_selecting_op("nms")
def nms(env: ShapeEnv, boxes: Meta, threshold: float) -> Meta:
    require(len(boxes.shape) == 2)
    env.same(boxes.shape[1], 4)
    return shaped(boxes, (None,), "int64")


def _detections(env: ShapeEnv, boxes: Meta, scores: Meta, counts: Meta | None) -> list[Meta]:
    """Rows of a label, a score and a box; each row's box number; and each image's count of rows.

    Either all classes share an image's boxes, or `counts` divides rows with a box for each class.
    """
    env.expect_alike(boxes, scores)
    if len(scores.shape) == 3:
        images, _, length = scores.shape
        env.same_shape(boxes.shape, (images, length, 4))
    else:
        require(len(scores.shape) == 2 and counts and len(counts.shape) == 1)
        assert counts
        env.same_shape(boxes.shape, (*scores.shape, 4))
        env.expect(counts.dtype == "int32")
        (images,) = counts.shape
    integers = shaped(boxes, (None, 1), "int32"), shaped(boxes, (images,), "int32")
    return [shaped(boxes, (None, 6)), *integers]


@_selecting_op("multiclass_nms3")
def multiclass_nms3(
    env: ShapeEnv,
    boxes: Meta,
    scores: Meta,
    counts: Meta | None,
    least_score: float,
    per_class: int,
    per_image: int,
    threshold: float,
    normalized: bool,
    eta: float,
    background: int,
) -> tuple[Meta, ...]:
    return tuple(_detections(env, boxes, scores, counts))


@_selecting_op("matrix_nms")
def matrix_nms(
    env: ShapeEnv,
    boxes: Meta,
    scores: Meta,
    least_score: float,
    per_class: int,
    per_image: int,
    least_decayed: float,
    gaussian: bool,
    sigma: float,
    background: int,
    normalized: bool,
) -> tuple[Meta, ...]:
    return tuple(_detections(env, boxes, scores, None))


def _most_detections(
    scores: Sequence[Any], images: Any, per_class: int, per_image: int
) -> sizes.Size:
    """A bound on the rows that survive, from the shape of the scores. A negative limit is none."""
    limits = [n for n in (per_class * scores[1], per_image) if sizes.hint(n) > 0]
    smaller = functools.partial(sizes.apply, "min")
    return functools.reduce(smaller, (images * n for n in limits), sizes.product(scores))


def _padded(found: Sequence[paddle.Tensor], rows: Any) -> tuple[paddle.Tensor, ...]:
    """The tensors with zeros appended up to so many `rows`, and then how many they had."""
    total = found[0].shape[0]
    room = [paddle.zeros([rows, *x.shape[1:]], x.dtype) for x in found]
    for target, x in zip(room, found if total else ()):
        target[:total] = x
    return *room, paddle.full([], total, "int64")


def _padded_detections(
    found: Sequence[paddle.Tensor], scores: paddle.Tensor, per_class: int, per_image: int
) -> tuple[paddle.Tensor, ...]:
    *rows, counts = found
    most = _most_detections(scores.shape, counts.shape[0], per_class, per_image)
    *room, total = _padded(rows, most)
    return *room, counts, total


def padded_nms(boxes: paddle.Tensor, threshold: float) -> tuple[paddle.Tensor, ...]:
    return _padded([c_ops.nms(boxes, threshold)], boxes.shape[0])


def padded_multiclass_nms3(*args: Any) -> tuple[paddle.Tensor, ...]:
    return _padded_detections(c_ops.multiclass_nms3(*args), args[1], *args[4:6])


def padded_matrix_nms(*args: Any) -> tuple[paddle.Tensor, ...]:
    return _padded_detections(c_ops.matrix_nms(*args), args[1], *args[3:5])


def first_rows(padded: paddle.Tensor, total: paddle.Tensor) -> paddle.Tensor:
    """The rows of a padded result that count, in memory of their own."""
    if count := int(total):
        return c_ops.assign(c_ops.slice(padded, [0], [0], [count], [], []))
    return c_ops.empty([0, *padded.shape[1:]], padded.dtype, padded.place)


def padded_results(results: Sequence[Meta], params: dict[str, Any]) -> tuple[Meta, ...]:
    """The results of an op's padded twin, given the op's own and the `Meta`s of its operands."""
    rows = params["boxes"].shape[0]
    if "scores" in params:
        limits = params["per_class"], params["per_image"]
        rows = _most_detections(params["scores"].shape, results[2].shape[0], *limits)
    room = [x._replace(shape=(rows, *x.shape[1:])) for x in results[:2]]
    return *room, *results[2:], results[0]._replace(shape=(), dtype="int64")


class Twin(NamedTuple):
    function: Callable[..., tuple[paddle.Tensor, ...]]
    padded: int  # So many of the op's first results are padded.


def _twin(rule: Callable[..., Any], function: Callable[..., Any], padded: int) -> Twin:
    @_padded_op(function.__name__)
    @functools.wraps(rule)
    def padded_rule(env: ShapeEnv, **params: Any) -> tuple[Meta, ...]:
        found = rule(env, **params)
        return padded_results([found] if isinstance(found, Meta) else found, params)

    return Twin(function, padded)


TWINS = {
    "nms": _twin(nms, padded_nms, 1),
    "multiclass_nms3": _twin(multiclass_nms3, padded_multiclass_nms3, 2),
    "matrix_nms": _twin(matrix_nms, padded_matrix_nms, 2),
}
