"""Where values lie in memory: buffers, strides, and the index arithmetic of views."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from sotjit.backends.native.kernels.registry import KERNELS
from sotjit.graph.dtypes import ITEM_SIZES
from sotjit.graph.sizes import Size, hint
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Box, Permutation, Regrouping, ResultNumber
from sotjit.prims.build import Expr, ExprShape
from sotjit.prims.primitives import Kind

# For each axis of a value, a constant and a coefficient for each axis of the loop.
Index: TypeAlias = "tuple[tuple[Size, ...], ...]"
AxisOrder: TypeAlias = "tuple[int, ...]"  # The axes longer than 1, from the outermost in memory.


@dataclass(eq=False)
class Buffer:
    """A block of memory that launches read or write, which has no address yet.

    Its `space` is one of:

    - "input" or "output": a tensor of the call.
    - "arena": a temporary.
    - "array" or "scalar": a constant, or a symbolic number.
    - "saved": a residual for the backward pass.
    - "update": the new contents of an input.
    - "packed": a packed copy of a frozen weight.
    """

    space: str
    size: Size  # In elements.
    dtype: str
    contents: Any = None  # The bytes of an array, or the `Sym` of a scalar.
    replaces: Buffer | None = None  # It starts as a copy of this input, and ends up in it.

    @property
    def itemsize(self) -> int:
        return ITEM_SIZES[self.dtype]

    @property
    def nbytes(self) -> Size:
        return self.size * self.itemsize


class Access(NamedTuple):
    """A strided view of a buffer: the element at `index` is at `offset + sum(index * strides)`.

    With no buffer, that number is itself the element, as for an `iota`.
    """

    buffer: Buffer | None
    offset: Size
    strides: tuple[Size, ...]

    def moved(self, replacements: Mapping[Buffer, Buffer]) -> Access:
        return self._replace(buffer=self.buffer and replacements.get(self.buffer, self.buffer))

    def at(self, index: Index, rank: int) -> Access:
        """This view with a stride for each axis of a loop of `rank` that reads it at `index`."""
        offset, *strides = _combine(index, self.strides, rank)
        return Access(self.buffer, self.offset + offset, tuple(strides))


def dense(buffer: Buffer, shape: ExprShape, order: AxisOrder | None = None) -> Access:
    """The contiguous view of a buffer, with its axes in `order` or else in row-major order."""
    strides, spacing = [0] * len(shape), 1
    for axis in reversed(row_major(shape) if order is None else order):
        strides[axis], spacing = spacing, spacing * shape[axis]
    return Access(buffer, 0, tuple(strides))


def row_major(shape: ExprShape) -> AxisOrder:
    return tuple(axis for axis, n in enumerate(shape) if n != 1)


def order_by(strides: Sequence[Size], shape: ExprShape) -> AxisOrder:
    return tuple(sorted(row_major(shape), key=lambda axis: -abs(hint(strides[axis]))))


def identity(shape: ExprShape) -> Index:
    """The index with which a loop over `shape` reads a value of that same shape."""
    axes = range(len(shape))
    return tuple((0, *(int(i == j and shape[i] != 1) for j in axes)) for i in axes)


def _combine(
    rows: Sequence[Sequence[Size]], factors: Sequence[Size], rank: int
) -> tuple[Size, ...]:
    total: list[Size] = [0] * (rank + 1)
    for row, factor in zip(rows, factors):
        if factor != 0:
            for k, term in enumerate(row):
                if term != 0:
                    term = factor if term == 1 else term * factor
                    total[k] = term if total[k] == 0 else total[k] + term
    return tuple(total)


def through(view: Expr, index: Index, rank: int) -> Index:
    """Convert an index into a view, such as a slice, to the same element's in its argument."""
    source, zero = view.args[0], (0,) * (rank + 1)
    if view.prim is prims.EXPAND:
        return tuple(zero if n == 1 else row for n, row in zip(source.shape, index))
    if view.prim is prims.PERMUTE:
        return tuple(index[axis] for axis in view.attrs_as(Permutation).inverse)
    if view.prim is prims.SLICE:
        one, box = (1, *zero[1:]), view.attrs_as(Box)
        axes = zip(index, box.starts, box.steps)
        return tuple(_combine((one, row), (start, spacing), rank) for row, start, spacing in axes)
    rows: list[tuple[Size, ...]] = [zero] * source.rank
    for (old,), new in view.attrs_as(Regrouping).groups:
        spacings = [math.prod(view.shape[axis] for axis in new[k + 1 :]) for k in range(len(new))]
        rows[old] = _combine([index[axis] for axis in new], spacings, rank)
    return tuple(rows)


def locate(value: Expr, storage: Mapping[Expr, Access]) -> Access:
    """The buffer, offset and strides of a stored value, or of any chain of views of one."""
    rank, index = value.rank, identity(value.shape)
    while value not in storage:
        value, index = value.args[0], through(value, index, rank)
    return storage[value].at(index, rank)


def merged(merge: Expr, source: Access) -> Access | None:
    """The view of `source` that a `merge` gives, or None if joining its axes would need a copy."""
    shape = merge.args[0].shape
    strides: list[Size] = [0] * merge.rank
    for old, new in merge.attrs_as(Regrouping).groups:
        if any(source.strides[a] != source.strides[b] * shape[b] for a, b in zip(old, old[1:])):
            return None
        spacing = source.strides[old[-1]] if old else 0
        for axis in reversed(new):
            strides[axis], spacing = spacing, spacing * merge.shape[axis]
    return source._replace(strides=tuple(strides))


def unmerged(merge: Expr, place: Access) -> Access:
    """The view of a `merge`'s `place` that has the shape of its argument.

    The new axes of each group must be contiguous with each other.
    """
    shape = merge.args[0].shape
    strides: list[Size] = [0] * len(shape)
    for old, new in merge.attrs_as(Regrouping).groups:
        spacing = place.strides[new[-1]] if new else 0
        for axis in reversed(old):
            strides[axis], spacing = spacing, spacing * shape[axis]
    return place._replace(strides=tuple(strides))


def preferred_order(value: Expr, orders: Mapping[Expr, AxisOrder]) -> AxisOrder:
    """The order of axes in memory that is cheapest for `value`, given its arguments' `orders`."""
    plain = row_major(value.shape)
    if value.prim.gives_image:  # Channels last.
        return tuple(sorted(plain, key=lambda axis: axis == 1))
    if value.prim is prims.PERMUTE:
        inverse = value.attrs_as(Permutation).inverse
        return tuple(inverse[axis] for axis in orders[value.args[0]])
    if value.prim is prims.SPLIT:
        parts = {old: new for (old,), new in value.attrs_as(Regrouping).groups}
        return tuple(axis for old in orders[value.args[0]] for axis in parts[old])
    if like := _laid_out_like(value):
        order = orders[like]
        if value.kind is Kind.COMPOUND and KERNELS[value.prim].any_order:
            return (*(axis for axis in plain if axis not in order), *filter(plain.count, order))
        return order if sorted(order) == list(plain) and order[-1:] == plain[-1:] else plain
    if value.kind not in (Kind.COMPOUND, Kind.MERGE, Kind.CHECK):
        for arg in value.args:
            if arg.prim is prims.MATMUL:  # Its rows are what the next product or a softmax reads.
                break
            order = tuple(axis for axis in orders[arg] if value.shape[axis] != 1)
            if value.prim is prims.ASSEMBLE and order != tuple(sorted(order)):
                order = _with_stacked_axis(order, plain)
            if len(order) == len(plain) and order != plain:
                return order
    return plain


def _with_stacked_axis(order: AxisOrder, axes: AxisOrder) -> AxisOrder:
    """The order of a stack's parts, with the stack's new axis just outside the one that follows."""
    for new, following in itertools.pairwise(axes):
        if len(order) + 1 == len(axes) and new not in order:
            at = order.index(following)
            return (*order[:at], new, *order[at:])
    return order


def _laid_out_like(value: Expr) -> Expr | None:
    """The argument whose axis order a kernel wants for this result, if it names one."""
    if value.kind is Kind.EXTRA_RESULT:
        maker = value.args[0]
        return maker.args[maker.prim.extra_results[value.attrs_as(ResultNumber).number]]
    position = KERNELS[value.prim].result_like if value.kind is Kind.COMPOUND else None
    return None if position is None else value.args[position]
