"""What `--auto` knows of one code object: its time, and once it is watched, its lines."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from types import CodeType, FrameType

from sotjit.cpython.control_flow import ControlFlow, control_flow
from sotjit.cpython.decode import decode
from sotjit.runtime._hook import tensors_made
from sotjit.runtime.auto import cost_model, line_events
from sotjit.runtime.auto.compile_budget import Budget
from sotjit.runtime.auto.lines import Line
from sotjit.runtime.auto.op_census import OpCensus


class CodeProfile:
    flow: ControlFlow  # Once it has lines.

    def __init__(self, code: weakref.ref[CodeType], budget: Budget) -> None:
        self.code, self.budget, self.since = code, budget, budget.past
        self.seconds = 0.0  # In eager since then, with its callees'.
        self.census = OpCensus()
        self.lines: dict[int, Line] = {}  # By instruction.
        self.last: Line | None = None  # The open line that CPython has run last.
        self.may_start: set[Line] = set()  # The lines at which a region could be of use.
        self.rested = 0.0  # The time in which its lines had no events.
        self._table: list[Line | None] = []  # By code unit, for as long as they need events.

    def watch(self, code: CodeType, lines: Iterable[Line]) -> None:
        self.flow, self._table = control_flow(decode(code)), [None] * (len(code.co_code) // 2)
        self.lines = {line.index: line for line in lines}
        for line in self.lines.values():
            self._table[line.site.unit] = line
        # A region that starts inside a `with` could not leave it, if a generator manages it.
        self.may_start = {self.lines[k] for k in self.flow.with_statements if k is not None}
        self.resume(0.0)

    def pause(self) -> None:
        if self.lines and (code := self.code()):
            line_events.unwatch(code)

    def resume(self, rested: float) -> None:
        """Turn the events on. A line must run a few times again before it is traced."""
        self.last, self.rested = None, self.rested + rested
        for line in self.lines.values():
            line.started, line.misses = tensors_made(), 0
        if any(self._table) and (code := self.code()):
            line_events.watch(code, self._table)

    def forget(self, line: Line) -> None:
        self._table[line.site.unit] = None
        if not any(self._table):
            self.pause()

    def has_compiled_code(self) -> bool:
        return any(not x.graph.waiting for line in self.lines.values() for x in line.regions)

    def note_run(self, line: Line) -> Line | None:
        """CPython is about to run an open line. Returns the one that it has run before."""
        before, self.last = self.last, line
        if before and before not in self.may_start:
            has_made_tensors = line.period if before is line else line.started != before.started
            if has_made_tensors:
                self.may_start |= {before, *self.loop_headers(before)}
        return before

    def charge(self, frame: FrameType, seconds: float, tensors: int, op: int | None) -> None:
        self.seconds += seconds
        self.census.add(op)
        if line := self.current_line(frame):
            for each in (line, *self.loop_headers(line)):
                each.seconds, each.tensors = each.seconds + seconds, each.tensors + tensors

    def expected_runs(self, line: Line) -> float:
        span = self.budget.past - line.first_seen
        unseen = self.rested / max(span - self.rested, 1e-9)
        return self.budget.expected(line.runs * (1 + unseen), line.first_seen)

    def runs_to_pay(self, first: Line) -> float:
        """After how many runs a region from this line on would have paid for itself."""
        loops = self.flow.loops_around(first.index)
        later = (x for x in self.lines.values() if x.index >= first.index and not x.why_closed)
        lines = [x for x in later if all(x.index in loop for loop in loops)]
        seconds_per_op = sum(x.seconds for x in lines) / max(sum(x.tensors for x in lines), 1)
        ops = max((x.tensors / max(x.runs, 1) for x in lines), default=0)
        return cost_model.runs_to_pay(seconds_per_op, ops, self.census.distinct)

    def current_line(self, frame: FrameType) -> Line | None:
        if not self.lines:
            return None
        index = self.flow.statement_of(self.flow.index_at(frame.f_lasti))
        return None if index is None else self.lines[index]

    def loops_within(self, line: Line, frame: FrameType) -> bool:
        """Whether the frame is in a loop that is part of its line, such as a comprehension."""
        return any(
            line.index not in x for x in self.flow.loops_around(self.flow.index_at(frame.f_lasti))
        )

    def loop_headers(self, line: Line) -> list[Line]:
        """The lines that start the loops around a line."""
        starts = (self.flow.statement_of(x.start - 1) for x in self.flow.loops_around(line.index))
        return [self.lines[start] for start in starts if start is not None]
