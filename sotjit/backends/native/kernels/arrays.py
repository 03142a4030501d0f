"""Strided arrays, and the tables of offsets through which kernels walk them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sotjit.backends.native.kernels.kernel import Table


class Strided(NamedTuple):
    """The shape of an operand, and its strides in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def dense(cls, shape: Sequence[int]) -> Strided:
        return cls(tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def axes(self, start: int, stop: int | None = None) -> Strided:
        return Strided(self.shape[start:stop], self.strides[start:stop])

    def times(self, inner: Strided) -> Strided:
        return Strided(self.shape + inner.shape, self.strides + inner.strides)

    def permute(self, *order: int) -> Strided:
        return Strided(tuple(self.shape[i] for i in order), tuple(self.strides[i] for i in order))

    def broadcast(self, shape: Sequence[int]) -> Strided:
        kept = tuple(0 if size == 1 else stride for size, stride in zip(*self))
        return Strided(tuple(shape), (0,) * (len(shape) - len(kept)) + kept)

    @property
    def step(self) -> int | None:
        """The distance from each element to the next, if that is always the same."""
        step, span = 1, None
        for size, stride in zip(self.shape[::-1], self.strides[::-1]):
            if size == 1:
                continue
            if span is None:
                step = stride
            elif stride != span:
                return None
            span = size * stride
        return step

    def grid(self) -> np.ndarray:
        """The offset of every element."""
        ramps = (np.arange(size) * stride for size, stride in zip(*self))
        return np.ravel(functools.reduce(np.add.outer, ramps))

    def offsets(self) -> Table:
        """`grid` for a kernel. The table may be longer, so that growing sizes share it."""
        if (step := self.step) is None:
            return _grid(self)
        return _ramp(1 << (self.size - 1).bit_length(), step)


def line(size: int, stride: int = 1) -> Strided:
    return Strided((size,), (stride,))


@functools.lru_cache(128)
def _ramp(size: int, step: int) -> Table:
    return Table(np.arange(size) * step)


@functools.lru_cache(64)
def _grid(layout: Strided) -> Table:
    return Table(layout.grid())


# Where an array lives, if not in one of the step's operands.
SCRATCH, ABSOLUTE = -1, -2


class Array(NamedTuple):
    """A place in memory at run time: `start` elements into an operand, with a layout."""

    operand: int
    start: int
    layout: Strided

    def view(self, layout: Strided, offset: int = 0) -> Array:
        return Array(self.operand, self.start + offset, layout)

    def part(self, axis: int, start: int, size: int) -> Array:
        shape, strides = self.layout
        narrowed = Strided((*shape[:axis], size, *shape[axis + 1 :]), strides)
        return self.view(narrowed, start * strides[axis])

    def every(self, axis: int, start: int, step: int) -> Array:
        """The slice `start::step` of an axis."""
        count = len(range(start, self.layout.shape[axis], step))
        shape, strides = self.part(axis, start, count).layout
        spaced = (*strides[:axis], step * strides[axis], *strides[axis + 1 :])
        return self.view(Strided(shape, spaced), start * strides[axis])
