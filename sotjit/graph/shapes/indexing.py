"""Shapes of slices, gathers and other ops that pick elements."""

from __future__ import annotations

from typing import Any

import numpy as np

from sotjit.graph.ir import Var
from sotjit.graph.shapes.table import (
    Shape,
    Sizes,
    broadcast,
    replaced,
    same,
    shape_of,
    shape_rule,
)


@shape_rule("index_sample")
def index_sample(env: Sizes, x: Var, index: Var) -> Shape:
    return same(env, x.meta.shape[0], index.meta.shape[0]), index.meta.shape[1]


@shape_rule("put_along_axis")
def put_along_axis(env: Sizes, x: Var, index: Var, value: Var, axis: int, **rest: Any) -> Shape:
    broadcast(env, take_along_axis(env, x, index, axis), value.meta.shape)
    return x.meta.shape


def _slice_length(env: Sizes, size: Any, start: Any, stop: Any, step: Any) -> Any:
    step = 1 if step is None else env.specialise(step)
    if step < 0:
        if start is None and stop is None:
            return (size - step - 1) // -step
        return len(
            range(*slice(*map(env.specialise, (start, stop, step))).indices(env.specialise(size)))
        )

    def clamp(end: Any) -> Any:
        if env.holds("lt", end, 0):
            return end + size if env.holds("ge", end + size, 0) else 0
        return end if env.holds("le", end, size) else size

    span = (size if stop is None else clamp(stop)) - (0 if start is None else clamp(start))
    return (span + step - 1) // step if env.holds("gt", span, 0) else 0


def _require_in_range(env: Sizes, index: Any, size: Any) -> None:
    if env.holds("lt", index, 0):
        env.holds("ge", index + size, 0)
    else:
        env.holds("lt", index, size)


@shape_rule("getitem")
def getitem(env: Sizes, x: Var, index: tuple[Any, ...]) -> Shape | None:
    arrays = [key for key in index if isinstance(key, Var | np.ndarray)]
    if any(isinstance(key, bool) for key in index) or any(
        isinstance(key, np.ndarray) and key.dtype.kind != "i" for key in arrays
    ):
        return None
    taken = sum(key is not None and key is not ... for key in index)
    sizes, result, places = list(x.meta.shape), [], []
    for key in index:
        if key is None:
            result.append(1)
        elif key is ...:
            result += [sizes.pop(0) for _ in range(len(x.meta.shape) - taken)]
        elif isinstance(key, slice):
            result.append(_slice_length(env, sizes.pop(0), key.start, key.stop, key.step))
        elif isinstance(key, Var | np.ndarray):
            sizes.pop(0)
            places += [len(result)] if shape_of(key) else []
        else:
            _require_in_range(env, key, sizes.pop(0))
    at = places[0] if len(set(places)) == 1 else 0
    return (*result[:at], *broadcast(env, (), *map(shape_of, arrays)), *result[at:], *sizes)


@shape_rule("setitem")
def setitem(env: Sizes, x: Var, index: tuple[Any, ...], value: Any) -> Shape | None:
    if (part := getitem(env, x, index)) is None:
        return None
    broadcast(env, part, shape_of(value))
    return x.meta.shape


@shape_rule("slice")
def slice_(
    env: Sizes, x: Var, axes: list[int], starts: list[Any], ends: list[Any], **rest: Any
) -> Shape | None:
    result = list(x.meta.shape)
    for axis, start, end in zip(axes, starts, ends):
        result[axis] = _slice_length(env, result[axis], start, end, 1)
    return None if rest["decrease_axis"] else tuple(result)


@shape_rule("gather", "index_select")
def gather(env: Sizes, x: Var, index: Var, axis: int) -> Shape:
    return replaced(x.meta.shape, axis, *index.meta.shape[:1])


@shape_rule("gather_nd")
def gather_nd(env: Sizes, x: Var, index: Var) -> Shape:
    return (*index.meta.shape[:-1], *x.meta.shape[env.specialise(index.meta.shape[-1]) :])


@shape_rule("take_along_axis")
def take_along_axis(env: Sizes, x: Var, index: Var, axis: int) -> Shape:
    for at, (size, wanted) in enumerate(zip(x.meta.shape, index.meta.shape)):
        if at != axis % len(x.meta.shape):
            env.holds("eq", wanted, size) or env.holds("lt", wanted, size)
    return index.meta.shape


@shape_rule("embedding")
def embedding(env: Sizes, x: Var, weight: Var, **rest: Any) -> Shape:
    return (*x.meta.shape, weight.meta.shape[1])


@shape_rule("one_hot")
def one_hot(env: Sizes, x: Var, num_classes: int) -> Shape:
    return (*x.meta.shape, num_classes)


@shape_rule("sequence_mask")
def sequence_mask(env: Sizes, x: Var, maxlen: Any, dtype: Any) -> Shape:
    return (*x.meta.shape, maxlen)


@shape_rule("topk")
def topk(env: Sizes, x: Var, k: int, axis: int, **rest: Any) -> list[Shape]:
    env.holds("ge", x.meta.shape[axis], k)
    return [replaced(x.meta.shape, axis, k)] * 2


@shape_rule("argsort")
def argsort(env: Sizes, x: Var, **rest: Any) -> list[Shape]:
    return [x.meta.shape] * 2
