"""What a primitive takes besides tensors. Each record of `primitives` names one of these types."""

from __future__ import annotations

from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar

from sotjit.graph.sizes import Size, Sym
from sotjit.prims.weight_formats import WeightFormat

CellMode: TypeAlias = Literal["LSTM", "GRU", "RNN_TANH", "RNN_RELU"]
Overlap: TypeAlias = Literal["disjoint", "over", "add"]
PoolKind: TypeAlias = Literal["max", "avg", "sum"]
SortMethod: TypeAlias = Literal["sort", "stable", "top", "unsorted_top"]
Body = TypeVar("Body")  # Always `Expr`, which is defined on top of this module.


class FillValue(NamedTuple):
    value: bool | int | float


class Symbolic(NamedTuple):
    """A number that is known only at run time."""

    number: Sym


class Contents(NamedTuple):
    """The elements of an array, in row-major order."""

    data: bytes


class Ramp(NamedTuple):
    """Element i is `start + sum(i * steps)`."""

    start: Size
    steps: tuple[int, ...]


class Permutation(NamedTuple):
    """For each axis of the result, the argument's axis."""

    order: tuple[int, ...]

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(self.order.index(axis) for axis in range(len(self.order)))


class Box(NamedTuple):
    """Where a part lies in a tensor: element i of an axis is at `start + i * step`."""

    starts: tuple[Size, ...]
    steps: tuple[int, ...]

    @classmethod
    def along(cls, rank: int, axis: int = 0, start: Size = 0, step: int = 1) -> Box:
        starts = tuple(start if dim == axis else 0 for dim in range(rank))
        return cls(starts, tuple(step if dim == axis else 1 for dim in range(rank)))


class AxisGroup(NamedTuple):
    """Axes of a reshape's argument, and the axes of its result that hold the same elements."""

    old: tuple[int, ...]
    new: tuple[int, ...]


class Regrouping(NamedTuple):
    """Axes of size 1 are in no group."""

    groups: tuple[AxisGroup, ...]


class Axes(NamedTuple):
    axes: tuple[int, ...]


class Axis(NamedTuple):
    axis: int


class Putting(NamedTuple):
    axis: int
    adds: bool  # Otherwise the last element for a place replaces what is there.


class Parts(NamedTuple):
    """Where each argument lies in the result.

    The parts are "disjoint" and cover it, or else the first is whole, and the others are written
    "over" it or "add" to it.
    """

    boxes: tuple[Box, ...]
    overlap: Overlap


class WindowShape(NamedTuple):
    """One entry for each spatial axis. The padding after the image follows from the shapes."""

    strides: tuple[Size, ...]
    padding: tuple[Size, ...]
    dilations: tuple[int, ...]


class Conv(NamedTuple):
    window: WindowShape
    groups: int


class Pool(NamedTuple):
    """An "avg" is the mean of the elements inside the image."""

    kind: PoolKind
    kernel: tuple[Size, ...]
    window: WindowShape


class Scan(NamedTuple):
    axis: int
    exclusive: bool  # Each sum leaves out the element at its own place.
    reverse: bool


class Ordering(NamedTuple):
    """The method is that of Paddle's `argsort` or `topk`, which decides the order of ties."""

    descending: bool
    method: SortMethod


class Attention(NamedTuple):
    scale: float


class Cell(NamedTuple):
    """A kind of recurrent cell. Its properties count vectors of the hidden size."""

    mode: CellMode

    @property
    def states(self) -> int:
        return 2 if self.mode == "LSTM" else 1

    @property
    def gates(self) -> int:
        return {"LSTM": 4, "GRU": 3}.get(self.mode, 1)

    @property
    def notes(self) -> int:
        """What a step's gradient reads besides the states."""
        return 4 if self.gates > 1 else 0

    @property
    def slopes(self) -> int:
        """The gradients of the gates' terms by the input, and if they differ, by the state."""
        return 2 * self.gates if self.mode == "GRU" else self.gates


class Packed(NamedTuple):
    """A matrix in a format, and its shape as the second factor of a product."""

    format: WeightFormat
    depth: int
    columns: int


class PackedCell(NamedTuple):
    cell: Cell
    packed: Packed


class ResultNumber(NamedTuple):
    """Which of a primitive's `extra_results`, from 0."""

    number: int


class Softmax(NamedTuple):
    axis: int  # From the end, so it is negative.


class Lambda(NamedTuple, Generic[Body]):
    """Values in terms of others. `rewriting.apply` makes them again from any that fit."""

    parameters: tuple[Body, ...]
    results: tuple[Body, ...]


class Composite(NamedTuple, Generic[Body]):
    """The gradient gives one result for each input, or none if no gradient flows.

    It takes the result's gradient, and then the arguments that follow the inputs.
    """

    gradient: Lambda[Body]
    pattern: Softmax | None  # What it computes, where a pass needs to know.
