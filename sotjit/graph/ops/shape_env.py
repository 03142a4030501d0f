"""`ShapeEnv`, through which shape rules reason about symbols, and the checks that they share.

A shape rule gets the op's parameters, with a `Meta` for each tensor, and returns the `Meta`s of its
results, nested as the op returns them. The op is not run, and native kernels check nothing. So the
rule must `require` all that makes the call valid for any value of the symbols, and `expect`
whatever else it takes for granted. If either fails, the op is run eagerly, and gives its own result
or error.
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
    """A shape rule rejects a call, which is either invalid or too unusual for the rule."""


def require(condition: object) -> None:
    if not condition:
        raise Declined


class ShapeEnv:
    """The first argument of a shape rule: it compares symbolic sizes and tracks certainty.

    Each comparison is decided by the hints, and becomes an assumption of the graph.
    """

    def __init__(self, assumptions: Assumptions, node: Node) -> None:
        self.holds, self.specialise = assumptions.holds, assumptions.specialise
        self.least_size = assumptions.least_size
        self.op_name = node.target.__name__  # For a rule that several ops share.
        self.by_operator = node.target.__name__.startswith("__")  # As in `x + y`.
        self.grad_enabled = node.grad_enabled
        # A rule sets this to override the schema's `gradient` for its results.
        self.requires_grad: bool | None = None
        self.certain = True

    def expect(self, condition: object) -> None:
        """Mark the rule's answer as uncertain unless the condition holds.

        The op is then run eagerly, and the rule's sizes are kept only if they agree with eager's.
        """
        self.certain = self.certain and bool(condition)

    def expect_alike(self, *tensors: Meta | None) -> None:
        self.expect(len({x.dtype for x in tensors if x}) == 1)

    def expect_index(self, index: Meta) -> None:
        self.expect(index.dtype in INTEGERS)

    def is_one(self, size: Size) -> bool:
        return size == 1 or (self.least_size == 1 and self.holds("eq", size, 1))

    def broadcasts(self, size: Size, other: Size) -> bool:
        """Whether `size` is a 1 that broadcasts against `other`.

        A symbol whose hint is 1 does not broadcast against another 1: the two are assumed equal.
        """
        return size == 1 or (hint(size) == 1 != hint(other) and self.is_one(size))

    def same(self, *sizes: Size) -> Size:
        """Require that the sizes are equal, and return one of them, a constant if possible."""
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
    """Normalise an `axis` argument to distinct non-negative axes. None or [] means all axes."""
    listed = [] if axis is None else [axis] if isinstance(axis, int) else axis
    axes = [axis_of(each, max(rank, 1)) for each in listed]
    require(len(set(axes)) == len(axes))
    return axes or list(range(rank))


def replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """The shape with one axis replaced by any number of sizes."""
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
