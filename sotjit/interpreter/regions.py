"""Decides where a region ends: a trace from a statement of a frame that CPython is running.

    for x, y in loader:             CPython
        loss = f(model(x), y)       the region starts here
        loss.backward()
        optimizer.step()            and ends here, after its last tensor work
        if step % 100 == 0: ...     CPython, which then goes on to the next turn

Unlike a site, a region suspends no frame. So a graph break in a callee ends it before the call,
which CPython makes, and the callee's frame gets regions of its own. A region stays within one turn
of the loop that it starts in, and within one `try` block. A loop that it meets is in it whole, or
not at all.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from sotjit.cpython.control_flow import control_flow
from sotjit.cpython.decode import Listing
from sotjit.directives import graph_breaks, markers
from sotjit.directives.graph_breaks import Break, BreakInfo
from sotjit.graph import tapes
from sotjit.guards.checks import Guard
from sotjit.interpreter.frame import Frame
from sotjit.interpreter.try_blocks import innermost_try
from sotjit.semantics.tracer import Tracer

_LAST_OPS = ("RETURN_VALUE", "YIELD_VALUE", "GET_YIELD_FROM_ITER")
# These depend on what the trace has done before, or on this one call, and not on the callee alone.
_CIRCUMSTANTIAL = (
    graph_breaks.GRAPH_SIZE,
    graph_breaks.IRREVERSIBLE,
    graph_breaks.RAISES,
    graph_breaks.TOO_LONG,
)
_EPILOGUE = 300  # The most instructions that are traced after the last tensor work, for a `return`.


@dataclass
class Lessons:
    """What traces have found out about one code object. The numbers are of instructions."""

    # The statements that no region may have, each with the reason if that is worth reporting.
    excluded: dict[int, str] = field(default_factory=dict)
    ends: set[tuple[int, int]] = field(default_factory=set)  # The start and the end of each region.


class RegionMemory:
    """What all regions of a process share."""

    needs_tensors = True  # False makes regions of any code, to check them on it.
    instructions = 0  # How many have been traced so far.

    def lessons(self, listing: Listing) -> Lessons:
        return listing.analyses.setdefault(self, Lessons())


@dataclass
class StatementRun:
    """One run of a statement of the region's frame."""

    index: int
    has_work: bool = False


class _Mark(NamedTuple):
    """A point before an instruction of the region's frame, at which CPython could take over."""

    instruction_count: int
    instruction: int
    progress: tuple[int, int]  # It changes with each piece of tensor work.


class RegionLimits:
    """The limits of one trace of a region."""

    def __init__(self, t: Tracer, frame: Frame, memory: RegionMemory) -> None:
        self.t, self.frame, self.memory, self.start = t, frame, memory, frame.index
        self.flow = control_flow(frame.listing)
        self.outer_loops = self.flow.loops_around(self.start)
        self.block = innermost_try(frame.listing, self.start)
        self.lessons = memory.lessons(frame.listing)
        self.marks: list[_Mark] = []
        self.statement, self.statement_of_guard = (
            StatementRun(self.start),
            dict[Guard, StatementRun](),
        )
        self.guards_seen = 0
        # For each loop, the progress when its first turn ended, and when its last one did.
        self.turns: dict[tuple[int, int], tuple[tuple[int, int], tuple[int, int]]] = {}

    def _progress(self) -> tuple[int, int]:
        return len(self.t.heap.builder.nodes), self.t.gradient_changes

    def step(self, instruction_count: int) -> None:
        """Note the frame's next instruction, and end the trace if that is not in the region."""
        index, listing = self.frame.index, self.frame.listing
        instruction = listing.instructions[index]
        self._attribute_guards(index)
        is_inside = (
            (index > self.start or not self.marks)
            and index in self.flow.stacks
            and index not in self.lessons.excluded
            and all(index in loop for loop in self.outer_loops)
            and innermost_try(listing, index) == self.block
        )
        if is_inside and instruction.offset is not None and not instruction.is_joined:
            progress = self._progress() if self.memory.needs_tensors else (instruction_count, 0)
            self.marks.append(_Mark(instruction_count, index, progress))
        repeats = instruction.op == "JUMP" and (instruction.target or 0) <= self.start
        is_last = repeats or instruction.op in _LAST_OPS or (self.start, index) in self.lessons.ends
        if is_last or not is_inside:
            raise Break(graph_breaks.REGION_END)

    def _attribute_guards(self, index: int) -> None:
        checks = self.t.heap.guards.checks
        self.statement_of_guard |= dict.fromkeys(checks[self.guards_seen :], self.statement)
        self.statement.has_work |= bool(self.marks) and self.marks[-1].progress != self._progress()
        self.guards_seen = len(checks)
        if index in self.flow.statements:
            self.statement = StatementRun(index)

    def needed_by(self) -> list[StatementRun | None]:
        """For each guard of the finished trace, the statement that has added it."""
        return [*map(self.statement_of_guard.get, self.t.heap.guards.checks)]

    def note_turn(self, frames: list[Frame]) -> None:
        """Break the graph at a backward jump if the loop's body is better compiled on its own.

        That holds for a training loop, and for a long loop that drives a model, as a sampler does.
        """
        key, now = (frames[-1].serial, frames[-1].next), self._progress()
        first, last = self.turns.get(key, (now, now))
        self.turns[key], nodes = (first, now), self.t.heap.builder.nodes
        trains = now[1] != last[1] and any(map(tapes.is_gradients, nodes[last[0] :]))
        if trains or (now[0] - first[0] > graph_breaks.DRIVER_NODES and self._drives(frames)):
            raise Break(graph_breaks.DRIVER_LOOP)
        if now[0] > graph_breaks.SPLIT_NODES and now[0] > last[0]:
            raise Break(graph_breaks.GRAPH_SIZE)

    def _drives(self, frames: list[Frame]) -> bool:
        codes = [frame.listing.code for frame in frames]
        is_in_layer = codes[0].co_name == "forward" or any(map(markers.is_layer_call, codes))
        return not (is_in_layer or self.t.recorder.grad_enabled)

    def stop_for(self, cause: Break, info: BreakInfo, limit: int, frames: list[Frame]) -> int:
        """The instruction count at which the region ends for a break at `limit`. 0 if it is empty.

        Later traces stop there at once, and those of callees skip the calls that led to the break.
        """
        self.memory.instructions += self.t.instruction_count
        landing = self._landing(limit)
        if not (
            cause.reason.is_transient
            or cause.reason.is_cut
            and cause.origin
            or cause.reason in _CIRCUMSTANTIAL
        ):
            if landing and landing.instruction_count < self.t.instruction_count:
                self.lessons.ends.add((self.start, landing.instruction))
            callers = (
                []
                if cause.origin
                else [x for x in frames[1:] if markers.may_have_regions(x.listing.code)][:-1]
            )
            for frame in callers:
                if (statement := control_flow(frame.listing).statement_of(frame.index)) is not None:
                    reason = "" if cause.reason.is_silent else info.reason
                    self.memory.lessons(frame.listing).excluded[statement] = reason
        return landing.instruction_count if landing else 0

    def _landing(self, limit: int) -> _Mark | None:
        """The end of the last statement with tensor work, if there is one.

        What follows would gain nothing, and add guards on such things as a step counter.
        """
        marks = [mark for mark in self.marks if mark.instruction_count <= limit]
        while marks and (loop := self._inner_loop(marks[-1])):
            while marks and marks[-1].instruction in loop:
                marks.pop()
        if not marks or marks[-1].progress == marks[0].progress:
            return None
        is_idle = lambda mark: mark.progress == marks[-1].progress
        idle = [*itertools.takewhile(is_idle, reversed(marks))][::-1]
        if self._returns_at_once(idle):  # Then the frame's variables need not leave the graph.
            return idle[-1]
        for mark, after in itertools.pairwise(idle):
            if after.instruction in self.flow.statements and not self._inner_loop(after):
                return after if self._inner_loop(mark) else mark
        return idle[-1]

    def _inner_loop(self, mark: _Mark) -> range | None:
        loops = self.flow.loops_around(mark.instruction)
        return next((loop for loop in loops if self.start not in loop), None)

    def _returns_at_once(self, idle: list[_Mark]) -> bool:
        *before, last = (self.frame.instructions[mark.instruction] for mark in idle)
        is_short = idle[-1].instruction_count - idle[0].instruction_count < _EPILOGUE
        return last.op == "RETURN_VALUE" and is_short and not any("JUMP_IF" in x.op for x in before)
