"""Slicing ops that take their bounds as lists, which is how static programs index."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sotjit.graph.dtypes import DTYPES, NUMBERS
from sotjit.graph.ir import Meta
from sotjit.graph.ops.indexing import slice_length
from sotjit.graph.ops.registry import op
from sotjit.graph.ops.shape_env import ShapeEnv, axes_of, require, shaped
from sotjit.graph.schema import View
from sotjit.graph.sizes import Size


def _part(
    env: ShapeEnv,
    x: Meta,
    axes: list[int],
    starts: list[Size],
    ends: list[Size],
    steps: Sequence[int],
    dropped: Sequence[int] = (),
) -> Meta:
    require(axes and len(axes) == len(starts) == len(ends) == len(steps) and min(steps) > 0)
    result = list(x.shape)
    for axis, start, end, step in zip(axes_of(axes, len(result)), starts, ends, steps):
        result[axis] = slice_length(env, result[axis], start, end, step)
    require(
        all(axis in axes and axis >= 0 and env.holds("eq", result[axis], 1) for axis in dropped)
    )
    return shaped(x, (size for axis, size in enumerate(result) if axis not in dropped))


def _sliced(
    x: np.ndarray, axes: list[int], starts: list[int], ends: list[int], **rest: object
) -> np.ndarray:
    keys = {axis % x.ndim: slice(start, end) for axis, start, end in zip(axes, starts, ends)}
    return x[tuple(keys.get(axis, slice(None)) for axis in range(x.ndim))]


@op("slice", DTYPES, view=View.STRIDED, saves="", formula=_sliced)
def slice_(
    env: ShapeEnv,
    x: Meta,
    axes: list[int],
    starts: list[Size],
    ends: list[Size],
    infer_flags: list[int],
    decrease_axis: list[int],
) -> Meta:
    return _part(env, x, axes, starts, ends, [1] * len(axes), decrease_axis)


@op("strided_slice", DTYPES, view=View.MAYBE, saves="")
def strided_slice(
    env: ShapeEnv,
    x: Meta,
    axes: list[int],
    starts: list[Size],
    ends: list[Size],
    strides: list[int],
) -> Meta:
    require(all(axis >= 0 for axis in axes))
    # Paddle has rules of its own for an end before the axis begins.
    require(all(env.holds("ge", n, 0) for n in starts) and all(env.holds("gt", n, 0) for n in ends))
    return _part(env, x, axes, starts, ends, strides)


@op("set_value_with_tensor", NUMBERS, saves="value", static=False, inplace_update="over")
def set_value(
    env: ShapeEnv,
    x: Meta,
    value: Meta,
    starts: list[Size],
    ends: list[Size],
    steps: list[int],
    axes: list[int],
    decrease_axes: list[int],
    none_axes: list[int],
) -> Meta:
    require(not none_axes and all(axis >= 0 for axis in axes))
    is_whole = x.shape and not (axes or starts or ends or steps or decrease_axes)
    part = x if is_whole else _part(env, x, axes, starts, ends, steps, decrease_axes)
    require(0 not in part.shape and len(value.shape) <= len(part.shape))
    env.broadcast_to(value.shape, part.shape)
    env.expect_alike(x, value)
    return x
