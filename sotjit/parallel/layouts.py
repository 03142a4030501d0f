"""How a tensor is spread over the devices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple


class Split(NamedTuple):
    """A division into equal parts. The part that a rank has changes every `stride` ranks."""

    ways: int = 1
    stride: int = 1

    def part(self, rank: int) -> int:
        return rank // self.stride % self.ways


WHOLE = Split()


class Layout(NamedTuple):
    """One split for each dimension. The ranks that differ in a `summed` split hold addends."""

    dims: tuple[Split, ...]
    summed: tuple[Split, ...] = ()

    @property
    def splits(self) -> tuple[int, ...]:
        return tuple(split.ways for split in self.dims)

    @property
    def pieces(self) -> int:
        """How many different tensors the ranks hold."""
        return math.prod(split.ways for split in (*self.dims, *self.summed))

    def piece(self, rank: int) -> tuple[int, ...]:
        return tuple(split.part(rank) for split in (*self.dims, *self.summed))

    def local_shape(self, shape: Sequence[int]) -> list[int]:
        return [size // split.ways for size, split in zip(shape, self.dims)]

    def whole_shape(self, local: Sequence[int]) -> list[int]:
        return [size * split.ways for size, split in zip(local, self.dims)]

    def contains(self, other: Layout) -> bool:
        """Whether each rank can cut its part of `other` from what it holds."""
        return not self.summed and all(a in (WHOLE, b) for a, b in zip(self.dims, other.dims))


def whole(rank: int) -> Layout:
    return Layout((WHOLE,) * rank)


def by_rows(shape: Sequence[int | None], devices: int) -> Layout:
    """Split on dimension 0 if that divides, and otherwise whole."""
    if not shape or not shape[0] or shape[0] % devices:
        return whole(len(shape))
    return Layout((Split(devices), *whole(len(shape) - 1).dims))
