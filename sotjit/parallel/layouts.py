"""Layouts: how a tensor is sharded across the devices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple


class Split(NamedTuple):
    """A division of one dimension into `ways` equal parts, assigned to ranks in turn.

    Each run of `stride` consecutive ranks holds the same part.
    """

    ways: int = 1
    stride: int = 1

    def part(self, rank: int) -> int:
        return rank // self.stride % self.ways


WHOLE = Split()


class Layout(NamedTuple):
    """How a tensor is sharded across the ranks, as one `Split` for each dimension.

    Ranks that differ in a `summed` split hold partial sums, which add up to the real value.
    """

    dims: tuple[Split, ...]
    summed: tuple[Split, ...] = ()

    @property
    def splits(self) -> tuple[int, ...]:
        return tuple(split.ways for split in self.dims)

    @property
    def pieces(self) -> int:
        """The number of distinct shards of the tensor across all ranks."""
        return math.prod(split.ways for split in (*self.dims, *self.summed))

    def piece(self, rank: int) -> tuple[int, ...]:
        return tuple(split.part(rank) for split in (*self.dims, *self.summed))

    def local_shape(self, shape: Sequence[int]) -> list[int]:
        return [size // split.ways for size, split in zip(shape, self.dims)]

    def whole_shape(self, local: Sequence[int]) -> list[int]:
        return [size * split.ways for size, split in zip(local, self.dims)]

    def contains(self, other: Layout) -> bool:
        """Whether each rank can slice its shard in the layout `other` from its own."""
        return not self.summed and all(a in (WHOLE, b) for a, b in zip(self.dims, other.dims))


def whole(rank: int) -> Layout:
    return Layout((WHOLE,) * rank)


def by_rows(shape: Sequence[int | None], devices: int) -> Layout:
    """The layout that splits dimension 0 evenly across the devices, or else replicates."""
    if not shape or not shape[0] or shape[0] % devices:
        return whole(len(shape))
    return Layout((Split(devices), *whole(len(shape) - 1).dims))
