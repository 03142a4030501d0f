"""Decides at the head of a `for` loop whether to roll it, and remembers the loops that cannot be.

    for t in range(n):            h = cell(x[0], h)                  peeled
        h = cell(x[t], h)   ->    h = loop([h, x], n - 2)            turns.py
                                  h = cell(x[n - 1], h)              peeled

The first turn is traced as usual, as state such as `h = None` settles there. So is the last, which
gives every tensor that outlives the loop its own history and aliases. A loop too short for that is
unrolled, under a guard on its length.

If the turns are not alike, tracing starts again with one more turn peeled, and in the end with the
loop unrolled. The shape profile keeps that outcome for later translations.
"""

from __future__ import annotations

import inspect
from collections.abc import Hashable

from sotjit.graph import sizes
from sotjit.graph.ir import Var
from sotjit.graph.loop_tapes import uneven_loops
from sotjit.graph.loops import Loop
from sotjit.guards.dynamic_shapes import ShapeProfile
from sotjit.interpreter.frame import Frame
from sotjit.interpreter.loops.snapshots import snapshot
from sotjit.interpreter.loops.turns import Earlier, Tracing, Turn
from sotjit.semantics.python.iteration import counted_parts
from sotjit.values.base import Value
from sotjit.values.invocations import Generator
from sotjit.values.symbolic_lists import Unroll

_MOST_PEELED = 3  # Turns before the rolled ones.
_NEVER = _MOST_PEELED + 1


def note_failure(profile: ShapeProfile, failure: Unroll) -> None:
    """Make later traces peel one more turn of the failed loops, or unroll them."""
    peeled = max(profile.get(site, 1) for site in failure.sites)
    assert any(profile.get(site, 1) <= _MOST_PEELED for site in failure.sites), "no progress"
    profile.update(dict.fromkeys(failure.sites, peeled + 1 if failure.may_settle else _NEVER))


class LoopRoller:
    """Rolls the loops of one trace."""

    def __init__(self, interpreter: Tracing) -> None:
        self.interpreter, self.heap = interpreter, interpreter.recorder.heap
        self.open: list[tuple[Value, Turn]] = []  # With the loop's iterator, outermost first.
        self.earlier: dict[Value, Earlier] = {}
        self.rolled: list[Hashable] = []  # The sites of the loops that have been opened.
        self.closed: dict[Loop, list[Hashable]] = {}  # With the sites of each.

    def site(self) -> Hashable | None:
        """A name for the current instruction, or None if what it iterates is to be unrolled."""
        frames = self.interpreter.frames
        if not (frames and self.interpreter.recorder.t.options.captures_training):
            return None
        code, origin = frames[-1].listing.code, self.interpreter.recorder.t.origin()
        site = "loop", code.co_filename, code.co_firstlineno, frames[-1].index, origin.lineno
        return site if self.heap.shapes.profile.get(site, 1) <= _MOST_PEELED else None

    def at_head(self, iterator: Value) -> None:
        """Open or close a rolled turn, before a loop takes the next item from `iterator`."""
        if self.open and self.open[-1][0] is iterator:
            if not _has_visible_consumers(self.interpreter.frames):
                self.require_closed()
            if not self.closed:
                self.interpreter.recorder.history.checks.append(self._require_even)
            turn = self.open[-1][1]
            self.closed[turn.close()] = turn.sites
            self.open.pop()
            return
        frames, shapes = self.interpreter.frames, self.heap.shapes
        if not (counted := counted_parts(iterator)):
            return
        if not _has_visible_consumers(frames):
            return
        peeled = max(shapes.profile.get(each.site, 1) for each in counted)
        taken = {each.taken for each in counted}
        if taken == {peeled - 1}:
            self.earlier[iterator] = Earlier(snapshot(self.heap, frames, {}))
        elif taken == {peeled} and (earlier := self.earlier.pop(iterator, None)):
            length = min((each.length() for each in counted), key=sizes.hint)
            count = shapes.simplify(length - peeled - 1)
            is_long = isinstance(count, sizes.Sym) and count.hint >= shapes.least_size
            if is_long and shapes.holds("ge", count, shapes.least_size):
                index = sizes.symbol(f"i{len(self.rolled)}", 0, low=0)
                self.rolled += (each.site for each in counted)
                self.open.append((iterator, Turn(self.interpreter, counted, index, count, earlier)))

    def _require_even(self, outputs: list[Var]) -> None:
        """Unroll the loops whose turns a backward pass would not all go through alike."""
        if uneven := uneven_loops(self.interpreter.recorder.nodes, outputs, self.heap.shapes):
            raise Unroll(site for loop in uneven for site in self.closed[loop])

    def require_closed(self) -> None:
        """Unroll if the trace has ended, or has broken, within a rolled turn."""
        if self.open:
            raise Unroll(self.open[-1][1].sites, may_settle=True)

    def require_none(self) -> None:
        if self.rolled:
            raise Unroll(self.rolled)


def _has_visible_consumers(frames: list[Frame]) -> bool:
    """Whether a traced `for` loop takes the items of the last frame, if that is a generator.

    A rule that takes them, such as that of `list`, has state that no snapshot sees.
    """
    *callers, frame = frames
    if not frame.listing.code.co_flags & inspect.CO_GENERATOR:
        return True
    if not callers or callers[-1].instructions[callers[-1].index].op != "FOR_ITER":
        return False
    source = callers[-1].stack[-1]
    is_direct = isinstance(source, Generator) and source.frame is frame
    return is_direct and _has_visible_consumers(callers)
