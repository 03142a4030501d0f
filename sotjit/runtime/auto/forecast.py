"""Estimates how much longer a script will run, from the loops that are running.

    for epoch in range(10):          8 turns are left
        for x in batches:            30 are left, and the last 20 have taken 1 s

A turn of the inner loop thus takes 0.05 s, and all that is left 1.5 s + 8 * 2.5 s. The seconds are
the cost model's. Looking at a loop runs none of the program's code.
"""

from __future__ import annotations

import gc
import operator
import sys
import threading
import weakref
from collections.abc import Hashable, Iterator
from types import FrameType, GeneratorType
from typing import Any, NamedTuple

from sotjit.cpython._objects import MISSING, instance_dict
from sotjit.cpython.control_flow import control_flow
from sotjit.cpython.decode import Listing, decode
from sotjit.runtime._hook import frame_slot
from sotjit.runtime.auto import frames
from sotjit.values.iterators import PEEKABLE

_MOST_WRAPPERS = 4  # Such as `enumerate` and generators, around the iterator that knows its length.


class _Sighting(NamedTuple):
    """What is known of one run of a loop."""

    first_left: int  # The turns left when it was first seen,
    since: float  # and the script's time then.
    left: int


class Forecast(threading.local):
    def __init__(self) -> None:
        self.running: dict[Hashable, _Sighting] = {}

    def seconds_covered(self, now: float) -> float:
        """How much of the past lies in a running loop that has been seen to count down."""
        return max(
            (now - x.since for x in self.running.values() if x.left < x.first_left), default=0
        )

    def seconds_left(self, frame: FrameType, now: float) -> float:
        """What the loops on a frame's stack will take after the time `now`."""
        loops = [loop for each in frames.watchable(frame) for loop in _loops(each)]
        running, is_same_turn = {}, True  # Of all the loops further out.
        for key, left in reversed(loops):
            seen = self.running.get(key)
            if not (seen and is_same_turn and left <= seen.left):
                seen = _Sighting(left, now, left)
            running[key], is_same_turn = (
                seen._replace(left=left),
                is_same_turn and left == seen.left,
            )
        self.running, future = running, 0.0
        for first_left, since, left in reversed(running.values()):
            future += left * (now - since + future) / (first_left - left + 1)
        return future


def can_read_loops(frame: FrameType) -> bool:
    """False in a finalizer or a generator's cleanup, whose caller's stack may be half freed."""
    codes = (each.f_code for each in frames.stack(frame))
    is_final = any(x.co_name == "__del__" or x.co_filename == weakref.__file__ for x in codes)
    return not is_final and sys.exception() is None


def _loops(frame: FrameType, wrappers: int = 0) -> Iterator[tuple[Hashable, int]]:
    """A name and the turns left for each of a frame's running loops that tells, innermost first."""
    listing = decode(frame.f_code)
    flow = control_flow(listing)
    if (index := flow.index_at(frame.f_lasti)) not in flow.stacks:
        return
    for loop in reversed(flow.loops_around(index)):
        name, slot = (id(frame.f_code), loop.start), flow.stacks[loop.start].depth - 1
        if listing.instructions[loop.start].op != "FOR_ITER":
            if (left := _left_of_while(frame, listing, loop)) is not None:
                yield name, left
        elif slot in flow.stacks[index].iterators or index == loop.start:
            iterator = frame_slot(frame, len(listing.slot_names) + slot)
            yield from _of_iterator(name, iterator, wrappers)


def _of_iterator(name: Hashable, iterator: Any, wrappers: int) -> Iterator[tuple[Hashable, int]]:
    kind = type(iterator)
    if wrappers > _MOST_WRAPPERS:
        return
    if kind is GeneratorType and iterator.gi_suspended:
        yield from _loops(iterator.gi_frame, wrappers + 1)
    elif kind is enumerate or kind is zip:
        inner = iterator.__reduce__()[1] if kind is zip else gc.get_referents(iterator)[:1]
        yield from _of_iterator(name, next(iter(inner), None), wrappers + 1)
    elif type(kind) is type and kind in PEEKABLE:
        yield name, operator.length_hint(iterator)


def _left_of_while(frame: FrameType, listing: Listing, loop: range) -> int | None:
    """For a loop such as `while step < self.steps`, the difference of the two numbers."""
    operands: list[Any] = []
    test = control_flow(listing).statement_of(loop.stop - 1) or loop.start
    for each in listing.instructions[test : loop.stop]:
        if each.op == "LOAD_CONST":
            operands.append(each.arg)
        elif each.op == "LOAD_FAST":
            operands.append(frame_slot(frame, each.arg))
        elif each.op in ("LOAD_NAME", "LOAD_GLOBAL"):
            operands.append(dict.get(frame.f_globals, each.arg))
        elif each.op == "LOAD_ATTR" and operands and type(operands[-1]).__dictoffset__:
            operands[-1] = instance_dict(operands[-1]).get(each.arg, MISSING)
        elif each.op == "COMPARE_OP" and each.arg in ("<", "<="):
            return (
                max(operands[1] - operands[0], 0) if [*map(type, operands)] == [int, int] else None
            )
        else:
            break
    return None
