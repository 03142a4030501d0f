"""What a rule works with, and the checks that many rules share.

A rule gets the op's parameters, with a `Meta` for each tensor, and returns the `Meta`s of its
results as the op nests them. The op is not run, and native kernels check nothing. So the rule must
`require` all that makes the call valid for any value of the symbols, and `expect` whatever else
it takes for granted. If either fails, eager is asked, and so gives its own result or error.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import paddle

from sotjit.graph.assumptions import Assumptions
from sotjit.graph.dtypes import INTEGERS, STORED
from sotjit.graph.ir import Meta, Node
from sotjit.graph.sizes import Shape, Size, Sym, hint
from sotjit.paddle_compat.framework import DATA_TYPES, DataType, Place, VarType

MAX_RANK = 6  # Many of Paddle's kernels take no more.


class Declined(Exception):
    """The call is invalid, or too unusual for its rule."""


def require(condition: object) -> None:
    if not condition:
        raise Declined


class ShapeEnv:
    def __init__(self, assumptions: Assumptions, node: Node) -> None:
        self.holds, self.specialise = assumptions.holds, assumptions.specialise
        self.least_size = assumptions.least_size
        self.by_operator = node.target.__name__.startswith("__")  # As in `x + y`.
        self.grad_enabled = node.grad_enabled
        self.requires_grad: bool | None = None  # Of the results, if not by the record's `gradient`.
        self.certain = True

    def expect(self, condition: object) -> None:
        """If this fails, the rule's sizes still stand where they agree with eager's."""
        self.certain = self.certain and bool(condition)

    def expect_alike(self, *tensors: Meta | None) -> None:
        self.expect(len({x.dtype for x in tensors if x}) == 1)

    def expect_index(self, index: Meta) -> None:
        self.expect(index.dtype in INTEGERS)

    def is_one(self, size: Size) -> bool:
        return size == 1 or (self.least_size == 1 and self.holds("eq", size, 1))

    def broadcasts(self, size: Size, other: Size) -> bool:
        """Whether it is a 1 that broadcasts. Two that are 1 only by chance count as equal."""
        return size == 1 or (hint(size) == 1 != hint(other) and self.is_one(size))

    def same(self, *sizes: Size) -> Size:
        require(all(self.holds("eq", size, sizes[0]) for size in sizes[1:]))
        return next((size for size in sizes if not isinstance(size, Sym)), sizes[-1])

    def same_shape(self, *shapes: Shape) -> Shape:
        require(len(set(map(len, shapes))) == 1)
        return tuple(self.same(*sizes) for sizes in zip(*shapes))

    def broadcast(self, *shapes: Shape) -> Shape:
        result: list[Size] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, size in enumerate(shape, len(result) - len(shape)):
                if not self.broadcasts(size, before := result[axis]):
                    result[axis] = (
                        size if self.broadcasts(before, size) else self.same(before, size)
                    )
        return tuple(result)

    def broadcast_to(self, shape: Shape, whole: Shape) -> None:
        self.same_shape(self.broadcast(shape, whole), whole)

    def new(self, shape: Sequence[Size], dtype: object, place: object) -> Meta:
        require(all(self.holds("ge", size, 0) for size in shape))
        return Meta(tuple(shape), dtype_name(dtype), True, device_name(place))


def shaped(x: Meta, shape: Iterable[Size | None], dtype: str | None = None) -> Meta:
    return Meta(tuple(shape), dtype or x.dtype, x.stop_gradient, x.device)


def shape_of(operand: object) -> Shape:
    return operand.shape if isinstance(operand, Meta) else ()


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank)
    return axis % rank


def axes_of(axis: int | Sequence[int] | None, rank: int) -> list[int]:
    """Paddle's ways to name distinct axes. None of them means all."""
    listed = [] if axis is None else [axis] if isinstance(axis, int) else axis
    axes = [axis_of(each, max(rank, 1)) for each in listed]
    require(len(set(axes)) == len(axes))
    return axes or list(range(rank))


def replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    axis = axis_of(axis, len(shape))
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def dtype_name(dtype: object) -> str:
    if isinstance(dtype, VarType):
        dtype = DATA_TYPES.get(dtype)
    elif isinstance(dtype, type) and issubclass(dtype, np.generic):
        dtype = np.dtype(dtype)
    name = dtype.name.lower() if isinstance(dtype, DataType | np.dtype) else dtype
    if not (isinstance(name, str) and name in (*STORED, "complex64", "complex128")):
        raise Declined
    return name


def device_name(place: Any) -> str:
    if isinstance(place, paddle.CPUPlace) or (type(place) is str and place == "cpu"):
        return "cpu"
    name = str(place).removeprefix("Place(").removesuffix(")")
    require(isinstance(place, Place) and not name.startswith("undefined"))
    return name
