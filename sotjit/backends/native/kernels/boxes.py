"""Writes the code that compares a box with a list of others, a vector of them at a time.

Each overlap is computed by the same operations as in Paddle, so it has the same bits, also for
boxes that are empty, inside out or NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors
from sotjit.backends.native.llvm.irbuilder import INT, Pointer, Register, Type
from sotjit.graph.sizes import Size


class Box(NamedTuple):
    """The corners of one box, or of one in each lane."""

    left: Register
    top: Register
    right: Register
    bottom: Register
    area: Register


def plain_box(corners: Pointer, stride: Register) -> Box:
    left, top, right, bottom = (corners[k * stride] for k in range(4))
    return Box(left, top, right, bottom, (right - left) * (bottom - top))


def detected_box(corners: Pointer, stride: Register, normalized: bool) -> Box:
    """A box as the ops with classes see it. One that is inside out has no area."""
    left, top, right, bottom, area = plain_box(corners, stride)
    if not normalized:
        area = (right - left + 1) * (bottom - top + 1)
    return Box(left, top, right, bottom, ((right < left) | (bottom < top)).select(0, area))


def plain_overlap(new: Box, old: Box) -> Register:
    """The intersection over union, as `nms` has it."""
    width = new.right.at_most(old.right) - new.left.at_least(old.left)
    height = new.bottom.at_most(old.bottom) - new.top.at_least(old.top)
    shared = (width > 0).select(width, 0) * (height > 0).select(height, 0)
    return shared / (old.area + new.area - shared)


def detected_overlap(new: Box, old: Box, normalized: bool) -> Register:
    """The intersection over union, as the ops with classes have it."""
    beside = (old.left > new.right) | (old.right < new.left)
    apart = beside | (old.top > new.bottom) | (old.bottom < new.top)
    width = new.right.at_most(old.right) - new.left.at_least(old.left) + int(not normalized)
    height = new.bottom.at_most(old.bottom) - new.top.at_least(old.top) + int(not normalized)
    shared = width * height
    return apart.select(0, shared / (new.area + old.area - shared))


class BoxList:
    """Up to `room` boxes in scratch memory, with an array for each field, and one of `notes`."""

    def __init__(self, f: KernelBuilder, memory: Pointer, room: Register) -> None:
        self.f, self.count = f, f.variable(INT, 0)
        *self.fields, self.notes = (memory + k * room for k in range(len(Box._fields) + 1))

    @staticmethod
    def elements(room: Size, vectors: Vectors) -> Size:
        return (len(Box._fields) + 1) * room + vectors.lanes

    def append(self, box: Box) -> None:
        for field, value in zip(self.fields, box):
            field[self.count] = value
        self.count.set(self.count + 1)

    def vectors(self, goes_on: Register | int = 1) -> Iterator[tuple[Box, Register, Register]]:
        """Write a loop over the list, while `goes_on` holds.

        It yields a vector of boxes, their notes, and a mask of the lanes that are in the list.
        """
        f = self.f
        at = f.variable(INT, 0)
        with f.repeat(lambda: (at < self.count) & goes_on):
            mask = f.first_lanes(self.count - at, f.lanes)
            *box, notes = ((x + at).load(f.lanes, mask) for x in (*self.fields, self.notes))
            yield Box(*box), notes, mask
            at.set(at + f.lanes)

    def has_none(self, clashes: Callable[[Box], Register]) -> Register:
        is_clear = self.f.variable(Type("i1"), 1)
        for others, _, mask in self.vectors(is_clear):
            is_clear.set((clashes(others) & mask).any() ^ 1)
        return is_clear.get()
