"""The attributes of primitives: their arguments other than tensors.

Each `Primitive` names one of these types as its `attrs`.
"""

from __future__ import annotations

from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar

from sotjit.graph.sizes import Size, Sym
from sotjit.prims.weight_formats import WeightFormat

CellMode: TypeAlias = Literal["LSTM", "GRU", "RNN_TANH", "RNN_RELU"]
Combine: TypeAlias = Literal["add", "mul", "maximum", "minimum"]
Overlap: TypeAlias = Literal["disjoint", "over", "add"]
PoolKind: TypeAlias = Literal["max", "argmax", "avg", "sum"]
SortMethod: TypeAlias = Literal["sort", "stable", "top", "unsorted_top"]
Body = TypeVar("Body")  # Always `Expr`, which is defined on top of this module.


class FillValue(NamedTuple):
    """The attribute of `const`: the value of every element."""

    value: bool | int | float


class Symbolic(NamedTuple):
    """The attribute of `scalar`: a number that is known only at run time."""

    number: Sym


class Contents(NamedTuple):
    """The attribute of `array`: its elements as bytes, in row-major order."""

    data: bytes


class Ramp(NamedTuple):
    """The attributes of `iota`, whose element at index i is `start + sum(i * steps)`."""

    start: Size
    steps: tuple[int, ...]


class Permutation(NamedTuple):
    """The attribute of `permute`: axis k of the result is axis `order[k]` of the argument."""

    order: tuple[int, ...]

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(self.order.index(axis) for axis in range(len(self.order)))


class Box(NamedTuple):
    """Where a slice lies in a tensor: along each axis, its element i is at `start + i * step`."""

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
    """The attribute of a reshape: which axes are split or merged. Axes of size 1 are left out."""

    groups: tuple[AxisGroup, ...]


class Axes(NamedTuple):
    """The attribute of a reduction: the axes that it reduces."""

    axes: tuple[int, ...]


class Axis(NamedTuple):
    """The attribute of `gather` and `scatter`: the axis that the indices run along."""

    axis: int


class IndexUpdate(NamedTuple):
    """The attributes of `index_update`, which writes elements at indices along `axis`."""

    axis: int
    combine: Combine | None  # How each joins the old element. With None, the last write wins.


class Parts(NamedTuple):
    """The attributes of `assemble`: where each argument lies in the result, and how they overlap.

    "disjoint" parts tile the result. Otherwise the first part is the whole tensor, and the others
    are written "over" it or "add" to it.
    """

    boxes: tuple[Box, ...]
    overlap: Overlap


class WindowShape(NamedTuple):
    """How a convolution's or pooling's window slides, with one entry for each spatial axis.

    `padding` is that before the image. The padding after it follows from the shapes.
    """

    strides: tuple[Size, ...]
    padding: tuple[Size, ...]
    dilations: tuple[int, ...]


class Conv(NamedTuple):
    """The attributes of a convolution and of its two gradients."""

    window: WindowShape
    groups: int


class Pool(NamedTuple):
    """The attributes of a pooling. An "avg" leaves padding out of its divisor.

    An "argmax" gives the number of the first tap that has the maximum, as a float. It is -1 if the
    window has a NaN, or nothing above the lowest float32.
    """

    kind: PoolKind
    kernel: tuple[Size, ...]
    window: WindowShape


class Scan(NamedTuple):
    """The attributes of a cumulative sum, product or extremum."""

    axis: int
    exclusive: bool  # Each result leaves out the element at its own position.
    reverse: bool
    combine: Combine | Literal["logaddexp"] = "add"


class Ordering(NamedTuple):
    """The attributes of a sort. `method` names the Paddle kernel whose order of ties it matches."""

    descending: bool
    method: SortMethod


class Transform(NamedTuple):
    """The attributes of a Fourier transform: `sum(x[j] * exp(sign * 2j * pi * j * k / length))`."""

    axis: int
    length: Size
    sign: int
    power: float  # The result is divided by this power of the length: 0, 0.5 or 1.
    # The complex side is half of a real signal's spectrum, so its inner bins count twice.
    mirrored: bool = False


class Attention(NamedTuple):
    """The attributes of `attention`: the factor of the scores, and how the mask applies."""

    scale: float
    fills: bool = False  # The mask is not added. Where it is not 0, it replaces the score.


class CachedAttention(NamedTuple):
    """The attributes of `cached_attention`: those of attention, and how it views each cache.

    For each axis of the keys, `axes` has the cache's axis and the step along it. A broadcast has no
    axis.
    """

    scores: Attention
    axes: tuple[tuple[int | None, Size], ...]

    @property
    def length_axis(self) -> int:
        axis, _ = self.axes[-2]
        assert axis is not None
        return axis


class Cell(NamedTuple):
    """A kind of recurrent cell. Its properties are counts of vectors of the hidden size."""

    mode: CellMode

    @property
    def states(self) -> int:
        return 2 if self.mode == "LSTM" else 1

    @property
    def gates(self) -> int:
        return {"LSTM": 4, "GRU": 3}.get(self.mode, 1)

    @property
    def residuals(self) -> int:
        """How many vectors a time step saves for the backward pass, besides the states."""
        return 4 if self.gates > 1 else 0

    @property
    def gate_gradients(self) -> int:
        """How many vectors of gate gradients the backward pass computes for a time step.

        A GRU has separate ones for the gates' input terms and state terms.
        """
        return 2 * self.gates if self.mode == "GRU" else self.gates


class Packed(NamedTuple):
    """Describes a packed weight matrix: its storage format, and its shape `depth` by `columns`."""

    format: WeightFormat
    depth: int
    columns: int


class PackedCell(NamedTuple):
    """The attributes of a recurrence whose weight matrix is packed."""

    cell: Cell
    packed: Packed


class ResultNumber(NamedTuple):
    """The attribute of `extra_result`: an index into its argument's `extra_results`."""

    number: int


class Softmax(NamedTuple):
    """Tags a composite as a softmax, so that attention fusion can recognise it."""

    axis: int  # From the end, so it is negative.


class Lambda(NamedTuple, Generic[Body]):
    """A function as primitives: `results` computed from `parameters`.

    `rewriting.apply` inlines it on other arguments.
    """

    parameters: tuple[Body, ...]
    results: tuple[Body, ...]


class Composite(NamedTuple, Generic[Body]):
    """The attributes of `custom`: a group of primitives with a gradient rule of its own.

    `gradient` takes the result's gradient and then the saved values that follow the inputs among
    the arguments. It returns one gradient for each input, or none if no gradient flows.
    """

    gradient: Lambda[Body]
    pattern: Softmax | None  # What it computes, where a pass needs to know.
