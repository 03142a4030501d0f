"""Strided layouts and references to arrays, as kernels see them, and their tables of offsets."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import OffsetTable, TableGenerator
from sotjit.backends.native.executable.planning import ceil_div, largest
from sotjit.graph.sizes import Size


class Strided(NamedTuple):
    """The shape of an operand, and its strides in elements."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]

    @classmethod
    def dense(cls, shape: Sequence[Size]) -> Strided:
        return cls(tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    def axes(self, start: int, stop: int | None = None) -> Strided:
        """The layout of the axes from `start` up to `stop` alone."""
        return Strided(self.shape[start:stop], self.strides[start:stop])

    def concat(self, inner: Strided) -> Strided:
        """A layout with this one's axes, followed by those of `inner`."""
        return Strided(self.shape + inner.shape, self.strides + inner.strides)

    def permute(self, *order: int) -> Strided:
        return Strided(tuple(self.shape[i] for i in order), tuple(self.strides[i] for i in order))

    def broadcast(self, shape: Sequence[Size]) -> Strided:
        """This layout stretched to `shape`. New axes, and those of size 1, get the stride 0."""
        kept = tuple(0 if size == 1 else stride for size, stride in zip(*self))
        return Strided(tuple(shape), (0,) * (len(shape) - len(kept)) + kept)

    @property
    def flat_stride(self) -> Size | None:
        """The stride of this layout as one axis, or None if its elements may be spaced unevenly."""
        spacing: Size = 1
        span = None
        for size, stride in zip(self.shape[::-1], self.strides[::-1]):
            if size == 1:
                continue
            if span is None:
                spacing = stride
            elif stride != span:
                return None
            span = size * stride
        return spacing

    def offsets(self, start: Size = 0) -> OffsetTable:
        """A run-time table with the offset of every element, plus `start`, in row-major order."""
        axes = zip(*self) if (spacing := self.flat_stride) is None else [(self.size, spacing)]
        return grid(start, [GridAxis(size, stride, size, size) for size, stride in axes])


class GridAxis(NamedTuple):
    """One axis of a table of offsets, in which each index adds `stride` to the offset.

    The exception is the indices from `flat_start` up to `flat_stop`, which all share one offset.
    """

    size: Size
    stride: Size
    flat_start: Size
    flat_stop: Size


def grid(start: Size, axes: Sequence[GridAxis]) -> OffsetTable:
    """A run-time table with the offset, from `start`, of each combination of indices of `axes`."""
    length = math.prod(axis.size for axis in axes)
    return OffsetTable(
        TableGenerator.GRID, length, (start, len(axes), *(n for axis in axes for n in axis))
    )


def one_axis(size: Size, stride: Size = 1) -> Strided:
    """The layout of a one-dimensional array."""
    return Strided((size,), (stride,))


SCRATCH = -1  # The `operand` of an array that lives in the launch's scratch memory.


class ArrayRef(NamedTuple):
    """An array that a stage reads or writes: `start` elements into an operand or the scratch."""

    operand: int
    start: Size
    layout: Strided
    advance: Size = 0  # How many elements it moves on with each iteration of a plan's loop.

    @property
    def as_dense(self) -> tuple[bool, Strided]:
        """Whether the array is contiguous, and its layout if it were."""
        return self.layout.flat_stride == 1, Strided.dense(self.layout.shape)

    def view(self, layout: Strided, offset: Size = 0) -> ArrayRef:
        return ArrayRef(self.operand, self.start + offset, layout, self.advance)

    def at(self, axis: int, index: Size, advance: int = 0) -> ArrayRef:
        """The array at one index of an axis, without that axis.

        Inside `StagePlan.loop`, the index grows by `advance` with each iteration.
        """
        stride, others = self.layout.strides[axis], self.layout.axes(axis + 1)
        rest = self.view(self.layout.axes(0, axis).concat(others), index * stride)
        return rest._replace(advance=self.advance + advance * stride)

    def part(self, axis: int, start: Size, size: Size) -> ArrayRef:
        """The slice `start:start + size` of an axis."""
        shape, strides = self.layout
        narrowed = Strided((*shape[:axis], size, *shape[axis + 1 :]), strides)
        return self.view(narrowed, start * strides[axis])

    def every(self, axis: int, start: int, spacing: int) -> ArrayRef:
        """The slice `start::spacing` of an axis."""
        count = ceil_div(largest(self.layout.shape[axis] - start, 0), spacing)
        shape, strides = self.part(axis, start, count).layout
        spaced = (*strides[:axis], spacing * strides[axis], *strides[axis + 1 :])
        return self.view(Strided(shape, spaced), start * strides[axis])
