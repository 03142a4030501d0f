"""What `--auto` knows of one code object: its time, and once it is watched, its lines."""

from __future__ import annotations

import weakref
from types import CodeType, FrameType

from sotjit.cpython.control_flow import control_flow
from sotjit.cpython.decode import decode
from sotjit.guards.dynamic_shapes import ShapeProfile
from sotjit.runtime.auto import line_events
from sotjit.runtime.auto.lines import Judge, Line


class Account:
    def __init__(self, code: weakref.ref[CodeType], now: float) -> None:
        self.code, self.since = code, now
        self.seconds = 0.0  # In eager since then, with its callees'.
        self.is_watched = False
        self.lines: dict[int, Line] = {}  # By instruction.
        self.table: list[Line | None] = []  # By code unit, for as long as they need events.
        self.last: Line | None = None  # The open line that CPython has run last.
        self.working: set[Line] = set()  # Those that have been seen to make tensors.

    def watch(self, judge: Judge) -> None:
        code, history = self.code(), ShapeProfile()
        assert code
        listing, self.table = decode(code), [None] * (len(code.co_code) // 2)
        for index in control_flow(listing).statements:
            line = self.lines[index] = Line(judge, listing, index, history)
            self.table[line.unit] = line
        # A region that starts inside a `with` could not leave it, if a generator manages it.
        self.working = {
            self.lines[k] for k in control_flow(listing).with_statements if k is not None
        }
        self.is_watched = True
        line_events.watch(code, self.table)

    def unwatch(self) -> None:
        if self.is_watched and (code := self.code()):
            line_events.unwatch(code)

    def forget(self, line: Line) -> None:
        self.table[line.unit] = None
        if not any(self.table):
            self.unwatch()

    def note_run(self, line: Line) -> Line | None:
        """CPython is about to run an open line. Returns the one that it has run before."""
        before, self.last = self.last, line
        if before and before not in self.working:
            if line.period if before is line else line.started != before.started:
                self.working |= {before, *self.loop_headers(before)}
        return before

    def current_line(self, frame: FrameType) -> Line | None:
        if not self.is_watched:
            return None
        flow = control_flow(decode(frame.f_code))
        index = flow.statement_of(flow.index_at(frame.f_lasti))
        return None if index is None else self.lines[index]

    def charge(self, frame: FrameType, seconds: float, tensors: int) -> None:
        self.seconds += seconds
        if line := self.current_line(frame):
            for each in (line, *self.loop_headers(line)):
                each.seconds, each.tensors = each.seconds + seconds, each.tensors + tensors

    def seconds_per_op(self, first: Line) -> float:
        """The mean time of the ops that a region from this line on may have."""
        loops = control_flow(first.listing).loops_around(first.index)
        later = (
            x for k, x in self.lines.items() if k >= first.index and all(k in y for y in loops)
        )
        lines = [x for x in later if x.tensors and not x.why_closed]
        return sum(x.seconds for x in lines) / max(sum(x.tensors for x in lines), 1)

    def loop_headers(self, line: Line) -> list[Line]:
        """The statements that start the loops around a line."""
        flow = control_flow(line.listing)
        starts = (flow.statement_of(loop.start - 1) for loop in flow.loops_around(line.index))
        return [self.lines[start] for start in starts if start is not None]
