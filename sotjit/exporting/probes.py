"""Probes: the sizes of inputs on which a model is explored.

A trace holds for all sizes that meet its conditions, and most models have only one. So probes
limit nothing. They are there to find the other traces, as for a batch of 1 that broadcasts.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import paddle

from sotjit.saved.program import Slot, Spec

_LENGTHS = 640, 224, 128, 64, 32, 16, 8, 4, 3, 2, 1
_BATCHES = 2, 1, *range(3, 18), 32, 33, 64
_SMALL, _TINY = 64, 8
_MOST_COMBINED = 6  # Axes.


class Abstract(NamedTuple):
    """A tensor's type, and its elements if they are few and known."""

    dtype: str
    shape: tuple[int, ...]
    contents: tuple[int, ...] | None = None

    def stand_in(self) -> paddle.Tensor:
        """A tensor to trace on. Ones are valid as lengths and divisors, and mostly as indices."""
        if self.contents is None:
            return paddle.full(self.shape, 1, self.dtype).cpu()
        return paddle.to_tensor(np.reshape(self.contents, self.shape), self.dtype, "cpu")


Probe: TypeAlias = dict[Slot, Abstract]
_Axis: TypeAlias = tuple[Slot, int]


class Probes:
    """The probes for some inputs. An open first axis of a matrix or more is taken for a batch."""

    def __init__(self, specs: Mapping[Slot, Spec]) -> None:
        self.specs = specs
        axes = [(x, k) for x in specs for k, n in enumerate(specs[x].shape) if n is None]
        self.batch = [(x, k) for x, k in axes if k == 0 and len(specs[x].shape) > 1]
        self.lengths = [axis for axis in axes if axis not in self.batch]
        self.batch_sizes = [1, 2]  # Lengths are varied at each of these.

    def bases(self) -> Iterator[Probe]:
        """Usual sizes, in the order to try them. Code is tuned for the first that works."""
        ranks = {len(self.specs[slot].shape) for slot, _ in self.lengths}
        lengths = _LENGTHS[0 if max(ranks) == 4 else 3 :] if ranks else [1]
        declared = {slot: Abstract(*spec) for slot, spec in self.specs.items()}  # type: ignore[arg-type]
        for batch in (1, 2) if self.batch else [1]:
            for length in lengths:
                yield _resized(_resized(declared, self.batch, batch), self.lengths, length)
        for length in lengths if self.batch else ():
            yield _resized(declared, self.batch + self.lengths, length)

    def batches(self, base: Probe) -> dict[int, Probe]:
        """The base with other batch sizes."""
        return {n: _resized(base, self.batch, n) for n in _BATCHES if self.batch}

    def usual(self, base: Probe) -> Iterator[Probe]:
        """The base with other usual lengths, which all inputs take on together."""
        for group in _together(self.lengths):
            yield from self._nearby(base, group)

    def unusual(self, base: Probe) -> Iterator[Probe]:
        """The base with inputs that disagree, and with lengths that a window may not fit in."""
        axes = self.batch + self.lengths
        for count in range(1, len(axes) + 1) if len(axes) <= _MOST_COMBINED else ():
            for ones in itertools.combinations(axes, count):  # These may broadcast.
                yield _resized(_resized(base, self.batch, 2), ones, 1)
        for axis in self.batch:
            others = [x for x in self.batch if x != axis]
            yield from (_resized(base, group, n) for group in ([axis], others) for n in _BATCHES)
        for axis in self.lengths:
            yield from self._nearby(base, [axis])
        for group in dict.fromkeys([*_together(self.lengths), *((x,) for x in self.lengths)]):
            yield from self._in_batches(base, group, range(_SMALL, 0, -1))

    def is_tiny(self, probe: Probe) -> bool:
        """Whether it has an image that is too small for its speed to matter."""
        return any(n < _TINY for n in self._sides(probe))

    def is_degenerate(self, probe: Probe) -> bool:
        """Whether the only image has a side of 1, which fits a detector just by broadcasting."""
        return len({slot for slot, _ in self.lengths}) == 1 and 1 in self._sides(probe)

    def _sides(self, probe: Probe) -> list[int]:
        return [probe[x].shape[axis] for x, axis in self.lengths if len(probe[x].shape) >= 4]

    def _nearby(self, base: Probe, group: Sequence[_Axis]) -> Iterator[Probe]:
        """Some of the lengths are multiples of 32, as many models need that."""
        slot, axis = group[0]
        n = base[slot].shape[axis]
        others = n // 2, 2 * n, *(n + k for k in (32, -32, 96, 16, 8, 4, 2, 1, 3, -1))
        return self._in_batches(base, group, [x for x in others if x > 1])

    def _in_batches(
        self, base: Probe, group: Collection[_Axis], lengths: Collection[int]
    ) -> Iterator[Probe]:
        for batch in self.batch_sizes if self.batch else [1]:
            yield from (_resized(_resized(base, self.batch, batch), group, n) for n in lengths)


def _together(axes: list[_Axis]) -> list[tuple[_Axis, ...]]:
    """The sets of axes to vary together: those at one position of all inputs, and then all."""
    by_position = (tuple(x for x in axes if x[1] == position) for _, position in axes)
    return [*filter(None, dict.fromkeys([*by_position, (*axes,)]))]


def _resized(probe: Probe, axes: Collection[_Axis], size: int) -> Probe:
    def resized(slot: Slot, x: Abstract) -> Abstract:
        shape = tuple(size if (slot, k) in axes else n for k, n in enumerate(x.shape))
        return x if shape == x.shape else Abstract(x.dtype, shape)

    return {slot: resized(slot, x) for slot, x in probe.items()}
