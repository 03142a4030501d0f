"""Decompositions of the legacy ops whose eager calls depend on their operands' ranks or dtypes.

A `.pdmodel` file need not declare those, so these functions run only once the operands are known.

The dataflow analysis looks a decomposition up by its name, as if it were an eager op. So one that
is named after an eager op, such as `divide`, must take that op's arguments. Any other takes all its
tensors in its first argument, as an integer tensor in a later one would be taken for sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from sotjit.graph.dtypes import INTEGERS
from sotjit.paddle_compat.ops import c_ops
from sotjit.saved.program import OpCaller

_CPU = paddle.CPUPlace()


def _with_ones_after(e: OpCaller, x: Any, count: int) -> Any:
    """Append `count` axes of size 1. A negative count drops that many, which must have size 1."""
    shape = e.spec(x).shape
    if count < 0:
        return e.call(c_ops.reshape, x, list(shape[:count]))
    return e.call(c_ops.unsqueeze, x, [len(shape) + k for k in range(count)]) if count else x


def divide(e: OpCaller, x: Any, y: Any) -> Any:
    """The old division: integers round towards zero, where the eager op would give floats."""
    if e.spec(x).dtype not in INTEGERS:
        return e.call(c_ops.divide, x, y)
    size = e.call(c_ops.floor_divide, e.call(c_ops.abs, x), e.call(c_ops.abs, y))
    sign = e.call(c_ops.multiply, e.call(c_ops.sign, x), e.call(c_ops.sign, y))
    return e.call(c_ops.multiply, size, sign)


def aligned(e: OpCaller, pair: Sequence[Any], op: Callable[..., Any], axis: int) -> Any:
    """Apply a binary op with the old broadcasting, which aligns the lower-rank operand at `axis`.

    For example, [2, 3, 4] + [3] is valid at axis 1.
    """
    ranks = [len(e.spec(x).shape) for x in pair]
    if ranks[0] == ranks[1]:
        return e.call(op, *pair)
    spare = max(ranks) - min(ranks) - axis
    operands = (
        x if n == max(ranks) else _with_ones_after(e, x, spare) for x, n in zip(pair, ranks)
    )
    return e.call(op, *operands)


def scaled_channels(e: OpCaller, tensors: Sequence[Any], layout: str) -> Any:
    x, *factors = tensors
    after = len(e.spec(x).shape) - 2 if layout == "NCHW" else 0
    scale, bias = (_with_ones_after(e, each, after) for each in factors)
    return e.call(c_ops.add, e.call(c_ops.multiply, x, scale), bias)


def _merged_from(e: OpCaller, x: Any, axis: int) -> Any:
    """Flatten a tensor's axes from `axis` on into one."""
    rank = len(e.spec(x).shape)
    if axis == rank:
        return _with_ones_after(e, x, 1)
    return x if axis == rank - 1 else e.call(c_ops.flatten, x, axis, -1)


def as_matrix(e: OpCaller, x: Any, axis: int) -> Any:
    """Reshape a tensor to a matrix whose rows are its axes before `axis`."""
    x = _merged_from(e, x, axis)
    if axis == 0:
        return e.call(c_ops.unsqueeze, x, [0])
    return x if axis == 1 else e.call(c_ops.flatten, x, 0, axis - 1)


def without_axes(e: OpCaller, x: Any, axes: list[int]) -> Any:
    """Squeeze the given axes, but keep at least one, as old programs have no 0-d tensors."""
    if len(axes) == len(e.spec(x).shape):
        return e.call(c_ops.reshape, x, [1])
    return e.call(c_ops.squeeze, x, axes)


def flat_product(e: OpCaller, pair: Sequence[Any], x_axis: int, y_axis: int) -> Any:
    """The old `mul` op: contract the axes of x from `x_axis` on with those of y before `y_axis`."""
    x, y = pair
    rows, columns = e.spec(x).shape[:x_axis], e.spec(y).shape[y_axis:]
    matrices = _merged_from(e, x, x_axis), as_matrix(e, y, y_axis)
    product = e.call(c_ops.matmul, *matrices, False, False)
    return product if len(columns) == 1 else e.call(c_ops.reshape, product, [*rows, *columns])


def filled_like(e: OpCaller, x: Any, value: float) -> Any:
    return e.call(c_ops.full_like, x, value, getattr(paddle, e.spec(x).dtype), _CPU)


def filled_like_batch(
    e: OpCaller, x: Any, shape: Sequence[int], source: int, target: int, value: float, dtype: Any
) -> Any:
    sizes = [e.spec(x).shape[source] if at == target else n for at, n in enumerate(shape)]
    return e.call(c_ops.full, sizes, value, dtype, _CPU)


def arange(e: OpCaller, start: Any, end: Any, step: Any) -> Any:
    return e.call(c_ops.arange, start, end, step, getattr(paddle, e.spec(start).dtype), _CPU)
