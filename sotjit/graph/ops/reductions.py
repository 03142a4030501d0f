"""Ops that combine, order or normalise the elements along axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

from sotjit.graph import sizes
from sotjit.graph.dtypes import DTYPES, FLOATS, INTEGERS, NUMBERS
from sotjit.graph.ir import Meta, Var
from sotjit.graph.ops.registry import op
from sotjit.graph.ops.shape_env import (
    ShapeEnv,
    axes_of,
    axis_of,
    dtype_name,
    replaced,
    require,
    shaped,
)
from sotjit.graph.schema import Params, Splits
from sotjit.graph.sizes import Number, Size, product

AxesArgument: TypeAlias = int | list[int] | None

reduction = functools.partial(op, splits=Splits.REDUCTION)
_DIM = "dim=axis"


def _of_sizes(operation: str) -> Callable[[Params], dict[str, Any]]:
    """Make the schema override that gives a formula to a reduction of one axis of integers.

    None may be negative, so that no partial sum is larger than the result.
    """

    def formula(x: np.ndarray, **rest: object) -> Size:
        require(all(sizes.bounds(size)[0] >= 0 for size in x))
        return functools.reduce(functools.partial(sizes.apply, operation), x)

    def overrides(p: Params) -> dict[str, Any]:
        x = p["x"]
        applies = isinstance(x, Var) and x.meta.dtype in INTEGERS and len(x.meta.shape) == 1
        return {"formula": formula} if applies else {}

    return overrides


@reduction("mean", FLOATS, saves="", reduce_kind="mean")
@reduction("max", NUMBERS, saves="inputs output", overrides=_of_sizes("max"))
@reduction("min", NUMBERS, saves="inputs output", overrides=_of_sizes("min"))
def reduced(env: ShapeEnv, x: Meta, axis: AxesArgument, keepdim: bool) -> Meta:
    axes = axes_of(axis, len(x.shape))
    kept = (1 if at in axes else size for at, size in enumerate(x.shape))
    return shaped(x, (size for at, size in enumerate(kept) if keepdim or at not in axes))


@reduction("amax amin", NUMBERS, keywords=_DIM, saves="inputs output")
def extremum(env: ShapeEnv, x: Meta, axis: AxesArgument = None, keepdim: bool = False) -> Meta:
    return reduced(env, x, axis, keepdim)


@reduction("logsumexp", FLOATS, keywords=_DIM, saves="inputs output")
def logsumexp(env: ShapeEnv, x: Meta, axis: AxesArgument = None, keepdim: bool = False) -> Meta:
    env.expect(len(x.shape) <= 4)
    return reduced(env, x, axis, keepdim)


@reduction("all any", DTYPES, keywords=_DIM, gradient="", formula=lambda x, **rest: x)
def quantifier(env: ShapeEnv, x: Meta, axis: AxesArgument = None, keepdim: bool = False) -> Meta:
    return reduced(env, x, axis, keepdim)._replace(dtype="bool")


@reduction("sum", DTYPES, keywords=_DIM, saves="", reduce_kind="sum", overrides=_of_sizes("add"))
def total(
    env: ShapeEnv, x: Meta, axis: AxesArgument = None, dtype: object = None, keepdim: bool = False
) -> Meta:
    if type(dtype) is bool and not keepdim:  # As in `sum(x, axis, keepdim)`.
        return total(env, x, axis, None, dtype)
    own = x.dtype if x.dtype in FLOATS else "int64"
    result = reduced(env, x, axis, keepdim)._replace(
        dtype=own if dtype is None else dtype_name(dtype)
    )
    env.expect(result.dtype in NUMBERS)
    return result


@reduction("prod", NUMBERS, saves="inputs output", overrides=_of_sizes("mul"))
def prod(env: ShapeEnv, x: Meta, axis: AxesArgument, keepdim: bool, reduce_all: bool) -> Meta:
    axes_of(axis, len(x.shape))
    return reduced(env, x, None if reduce_all else axis, keepdim)


@reduction("mean_all", FLOATS, saves="", reduce_kind="mean")
def mean_all(env: ShapeEnv, x: Meta) -> Meta:
    return shaped(x, ())


@op("squared_l2_norm", FLOATS)
def squared_l2_norm(env: ShapeEnv, x: Meta) -> Meta:
    return shaped(x, (1,))


@op("clip_by_norm", ("float32",), gradient="", saves="")
def clip_by_norm(env: ShapeEnv, x: Meta, limit: Number) -> Meta:
    require(env.holds("gt", limit, 0))
    return x


def _loss_reduction(p: Params) -> dict[str, Any]:
    if p["reduction"] == 2:
        return {"splits": Splits.POINTWISE}
    return {"reduce_kind": "mean" if p["reduction"] == 1 else "sum"}


@reduction("identity_loss", FLOATS, overrides=_loss_reduction)
def identity_loss(env: ShapeEnv, x: Meta, reduction: Literal[0, 1, 2]) -> Meta:
    return x if reduction == 2 else shaped(x, ())


@reduction("argmax argmin", NUMBERS, keywords=f"{_DIM} keepdims=keepdim", gradient="")
def position(
    env: ShapeEnv, x: Meta, axis: int | None = None, keepdim: bool = False, dtype: object = "int64"
) -> Meta:
    require(x.shape and dtype_name(dtype) in INTEGERS)
    return reduced(env, x, axis, keepdim)._replace(dtype=dtype_name(dtype))


def of_extremes(p: Params) -> dict[str, bool]:
    """Mark an infinity norm as fallible, since native code leaves data with a NaN to eager."""
    return {"fallible": isinstance(p["order"], float) and math.isinf(p["order"])}


@op("p_norm", FLOATS, saves="inputs output", overrides=of_extremes)
def p_norm(
    env: ShapeEnv,
    x: Meta,
    order: Number,
    axis: int,
    epsilon: Number,
    keepdim: bool,
    as_vector: bool,
) -> Meta:
    axis_of(axis, len(x.shape))
    return reduced(env, x, None if as_vector else axis, keepdim)


@op("softmax log_softmax", FLOATS, saves="output", splits=Splits.SOFTMAX)
def softmax(env: ShapeEnv, x: Meta, axis: int) -> Meta:
    axis_of(axis, max(len(x.shape), 1))
    return x


@op("cumsum", (*FLOATS, "int64"))
@op("logcumsumexp", FLOATS, saves="inputs output")
def scan(env: ShapeEnv, x: Meta, axis: int, flatten: bool, exclusive: bool, reverse: bool) -> Meta:
    result = shaped(x, (product(x.shape),)) if flatten else x
    axis_of(axis, len(result.shape))
    return result


@op("cumprod", NUMBERS, saves="inputs output")
def cumprod(env: ShapeEnv, x: Meta, axis: int, exclusive: bool, reverse: bool) -> Meta:
    return scan(env, x, axis, False, exclusive, reverse)


@op("cummax cummin", NUMBERS, saves="inputs outputs", static=False)
def running_extremum(env: ShapeEnv, x: Meta, axis: int, dtype: object) -> tuple[Meta, Meta]:
    axis_of(axis, len(x.shape))
    require(dtype_name(dtype) in INTEGERS)
    return x, x._replace(dtype=dtype_name(dtype))


@op("argsort", NUMBERS)
def argsort(env: ShapeEnv, x: Meta, axis: int, descending: bool, stable: bool) -> tuple[Meta, Meta]:
    axis_of(axis, len(x.shape))
    return x, x._replace(dtype="int64")


@op("searchsorted", NUMBERS, gradient="", saves="")
def searchsorted(env: ShapeEnv, sequence: Meta, values: Meta, out_int32: bool, right: bool) -> Meta:
    require(sequence.shape)
    if len(sequence.shape) > 1:
        env.same_shape(sequence.shape[:-1], values.shape[:-1])
    env.expect(values.dtype in NUMBERS)
    return shaped(values, values.shape, "int32" if out_int32 else "int64")


@op("topk", NUMBERS)
def topk(
    env: ShapeEnv, x: Meta, k: Size, axis: int, largest: bool, sorted: bool
) -> tuple[Meta, Meta]:
    shape = replaced(x.shape, axis, k)
    require(env.holds("ge", k, 1) and env.holds("ge", x.shape[axis], k))
    return shaped(x, shape), shaped(x, shape, "int64")
