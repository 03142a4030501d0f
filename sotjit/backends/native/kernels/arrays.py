"""Strided arrays, and the tables of offsets through which kernels walk them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Filled, Filler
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
        return Strided(self.shape[start:stop], self.strides[start:stop])

    def times(self, inner: Strided) -> Strided:
        return Strided(self.shape + inner.shape, self.strides + inner.strides)

    def permute(self, *order: int) -> Strided:
        return Strided(tuple(self.shape[i] for i in order), tuple(self.strides[i] for i in order))

    def broadcast(self, shape: Sequence[Size]) -> Strided:
        kept = tuple(0 if size == 1 else stride for size, stride in zip(*self))
        return Strided(tuple(shape), (0,) * (len(shape) - len(kept)) + kept)

    @property
    def step(self) -> Size | None:
        """The distance from each element to the next, if that is surely always the same."""
        step: Size = 1
        span = None
        for size, stride in zip(self.shape[::-1], self.strides[::-1]):
            if size == 1:
                continue
            if span is None:
                step = stride
            elif stride != span:
                return None
            span = size * stride
        return step

    def offsets(self, start: Size = 0) -> Filled:
        """A table of the offset of every element."""
        axes = zip(*self) if (step := self.step) is None else [(self.size, step)]
        return grid(start, [GridAxis(size, stride, size, size) for size, stride in axes])


class GridAxis(NamedTuple):
    """The indices from `flat_start` up to `flat_stop` all have the same offset."""

    size: Size
    stride: Size
    flat_start: Size
    flat_stop: Size


def grid(start: Size, axes: Sequence[GridAxis]) -> Filled:
    length = math.prod(axis.size for axis in axes)
    return Filled(Filler.GRID, length, (start, len(axes), *(n for axis in axes for n in axis)))


def line(size: Size, stride: Size = 1) -> Strided:
    return Strided((size,), (stride,))


SCRATCH = -1  # Stands for the operand of an array that lives in none of the step's.


class ArrayRef(NamedTuple):
    """A place in memory at run time: `start` elements into an operand, with a layout."""

    operand: int
    start: Size
    layout: Strided
    advance: Size = 0  # How many elements it moves on with each turn of a plan's loop.

    def view(self, layout: Strided, offset: Size = 0) -> ArrayRef:
        return ArrayRef(self.operand, self.start + offset, layout, self.advance)

    def at(self, axis: int, index: Size, step: int = 0) -> ArrayRef:
        """Without an axis, which is taken at an index that each turn of a loop adds `step` to."""
        stride, others = self.layout.strides[axis], self.layout.axes(axis + 1)
        rest = self.view(self.layout.axes(0, axis).times(others), index * stride)
        return rest._replace(advance=self.advance + step * stride)

    def part(self, axis: int, start: Size, size: Size) -> ArrayRef:
        shape, strides = self.layout
        narrowed = Strided((*shape[:axis], size, *shape[axis + 1 :]), strides)
        return self.view(narrowed, start * strides[axis])

    def every(self, axis: int, start: int, step: int) -> ArrayRef:
        """The slice `start::step` of an axis."""
        count = ceil_div(largest(self.layout.shape[axis] - start, 0), step)
        shape, strides = self.part(axis, start, count).layout
        spaced = (*strides[:axis], step * strides[axis], *strides[axis + 1 :])
        return self.view(Strided(shape, spaced), start * strides[axis])
