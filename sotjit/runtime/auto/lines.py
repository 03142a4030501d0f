"""A statement of watched code, as a point where a region can start (interpreter/regions.py).

A line is *open* while it may get another region. It closes for good when a trace from it finds no
work before a graph break, or when it has been traced too often. Its regions go on serving, and in
all other cases CPython runs the statement, so that the lines of its callees get their turn.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

from sotjit.codegen.fragment import Fragment
from sotjit.codegen.resume import Landing, Positions, Resume
from sotjit.codegen.side_effects import RETRY
from sotjit.config import Options
from sotjit.cpython.control_flow import control_flow
from sotjit.cpython.decode import Listing
from sotjit.cpython.resume_functions import Position
from sotjit.diagnostics import events
from sotjit.diagnostics.events import FragmentInfo, Run
from sotjit.directives import markers
from sotjit.directives.graph_breaks import Resumption
from sotjit.guards.dynamic_shapes import ShapeProfile
from sotjit.host import _signals, locks
from sotjit.interpreter.regions import RegionRules
from sotjit.runtime import compile_service, gc_pause
from sotjit.runtime._hook import tensors_made
from sotjit.runtime.auto import cost_model
from sotjit.runtime.auto.budget import Budget
from sotjit.runtime.auto.frames import is_left_alone
from sotjit.runtime.auto.tiers import TieredGraph
from sotjit.runtime.code_cache import why_missed
from sotjit.runtime.policy import State
from sotjit.runtime.translate import translate
from sotjit.semantics.paddle.eager_modes import ModeIsOn

MOST_TRACES = 10  # Of one line.
# How often the guards of one statement may fail before regions leave it out. The first failure
# mostly makes a number symbolic, and tensor work may need a few more for its sizes.
_MOST_FAILURES = {False: 2, True: 6}
_STAY = Resume(None, None, False)


class CachedRegion:
    """One translation of a line, which has had `earlier_runs` before it."""

    def __init__(self, fragment: Fragment, graph: TieredGraph, earlier_runs: int) -> None:
        self.fragment, self.graph, self.earlier_runs = fragment, graph, earlier_runs
        self.run = events.timed(fragment.run, graph.info, self._stop_timing)
        self.runs = 0
        self.next_review = 0  # The number of runs at which to ask again whether compiling pays.

    def _stop_timing(self, _: Run, plain: Run) -> None:
        self.run = plain


class Judge(Protocol):
    """Decides when lines are traced and their graphs compiled."""

    options: Options
    budget: Budget
    rules: RegionRules

    def should_trace(self, line: Line, frame: FrameType) -> bool: ...

    def should_compile(self, line: Line, region: CachedRegion, frame: FrameType) -> bool: ...

    def forget(self, line: Line) -> None:
        """Stop the events of a closed line that has no regions."""


class Line:
    """regions.c calls `visit` and `run`, while signals wait. It is a `tracing.EntryPoint`."""

    region_rules: RegionRules | None

    def __init__(self, judge: Judge, listing: Listing, index: int, history: ShapeProfile) -> None:
        self.judge, self.listing, self.index, self.history = judge, listing, index, history
        self.options, self.region_rules = judge.options, judge.rules
        self.where = listing.code.co_qualname, listing.code.co_filename, listing.lineno(index)
        slots = len(listing.slot_names) + control_flow(listing).stacks[index].depth
        self.positions: Positions = (Position(listing, index, (True,) * slots),)
        self.unit = (listing.instructions[index].offset or 0) // 2
        self.regions: tuple[CachedRegion, ...] = ()
        self.to_review: CachedRegion | None = None
        self.why_closed: str | None = None
        self.traces = self.runs = 0
        self.failures = Counter[int]()  # Of guards, by statement.
        self.first_seen = judge.budget.past
        self.seconds, self.tensors = 0.0, 0  # That samples have charged to it.
        self.is_served = False  # A region has taken its latest run.
        self.misses = 0  # Its eager runs since it was last traced.
        # On the meter's clock: when it last began, and how long after the time before.
        self.started, self.period = tensors_made(), 0

    def visit(self) -> bool:
        """CPython is about to run the statement. Returns whether to `run` a region instead."""
        now = tensors_made()
        self.started, self.period, self.runs = now, now - self.started, self.runs + 1
        if not self.regions:
            return self._wants_trace(sys._getframe(1))
        if markers.DISABLED.members and is_left_alone(sys._getframe(1)):
            return False
        if region := self.to_review:
            self.to_review = None
            if self.judge.should_compile(self, region, sys._getframe(1)):
                _interruptibly(self._compile, region)
        return True

    def run(self, state: State) -> tuple[Landing, State] | None:
        """Where the frame goes on and with what state, or None to let CPython run the statement."""
        tried = self.regions
        outcome = self._try(tried, state)
        if not outcome and (not tried or self._wants_trace(sys._getframe(1))):
            _interruptibly(self._trace, state)
            outcome = self._try(self.regions[: len(self.regions) - len(tried)], state)
        return (outcome[0].run, outcome[1]) if outcome and outcome[0].run else None

    def _try(self, regions: tuple[CachedRegion, ...], state: State) -> Any:
        for region in regions:
            while (outcome := region.run(state)) is RETRY:
                pass
            if outcome:
                self.judge.budget.past += region.graph.cost.eager
                region.runs, self.is_served = region.runs + 1, True
                if region.graph.waiting and region.runs >= region.next_review:
                    self.to_review, region.next_review = region, region.runs + 1 + region.runs // 8
                return outcome
        return None

    def missed_share(self) -> float:
        """The share of its runs since the last trace that no region has served."""
        return self.misses / (self.runs - (self.regions[0].earlier_runs if self.regions else 0))

    def _wants_trace(self, frame: FrameType) -> bool:
        self.misses, self.is_served = self.misses + 1, False
        return not self.why_closed and self.judge.should_trace(self, frame)

    def _trace(self, state: State) -> None:
        self._exclude_unsteady_statement(state)
        if self.why_closed:
            return
        budget, rules = self.judge.budget, self.judge.rules
        traced = rules.instructions
        request = _LineRequest(self, state)
        fragment, info = compile_service.serve(request), request.info
        budget.spent += cost_model.TRACED_INSTRUCTION * (rules.instructions - traced)
        self.traces, self.misses = self.traces + 1, 0
        is_passing = info.is_transient or request.is_in_mode
        if fragment and not is_passing and request.has_work:
            region = CachedRegion(fragment, request.graph, self.runs - 1)
            self.regions = region, *self.regions  # The newest is the most general.
        elif not is_passing:
            self.close(stop.reason if (stop := info.fell_back or info.broke) else "")
        if self.traces >= MOST_TRACES:
            cause = f", as {info.recompile.cause}" if info.recompile else ""
            self.close(f"it was traced {self.traces} times{cause}")

    def _exclude_unsteady_statement(self, state: State) -> None:
        """Keep a statement out of regions if its guards keep failing, as a scheduler's may."""
        fragment = self.regions[0].fragment if self.regions else None
        mismatch = fragment and fragment.diagnosis.explain(state)
        if not (fragment and mismatch and mismatch.held < len(fragment.needed_by)):
            return
        if statement := fragment.needed_by[mismatch.held]:
            self.failures[statement.index] += 1
            if self.failures[statement.index] >= _MOST_FAILURES[statement.has_work]:
                why = f"the guard `{mismatch.guard.text}` keeps failing"
                self.judge.rules.lessons(self.listing).excluded[statement.index] = why
                if statement.index == self.index:
                    self.close(why)

    def _compile(self, region: CachedRegion) -> None:
        if region.graph.waiting:
            self.judge.budget.spent += region.graph.cost.compile
            region.graph.compile()

    def close(self, why: str) -> None:
        """`why` is for the report, and is empty where there is nothing to tell."""
        self.why_closed = why or "it has too little tensor work of its own"
        if not self.regions:
            self.judge.forget(self)

    def resume_at(self, positions: Positions, hooked: bool, how: Resumption) -> Resume:
        if how is Resumption.REST:
            return _STAY
        start, end = (self.listing.instructions[k] for k in (self.index, positions[0].instruction))
        assert end.offset is not None
        return Resume(Landing(end.offset // 2, end.handler != start.handler), None, False)


def _interruptibly(work: Callable[[Any], None], subject: Any) -> None:
    """Do slow work under the compile lock, during which Ctrl-C must not wait."""
    if (error := _signals.release()) is not None:
        raise error
    try:
        with locks.COMPILE:
            work(subject)
    finally:
        _signals.hold()


class _LineRequest:
    """A cache miss at a line. It implements `compile_service.Request`."""

    def __init__(self, line: Line, state: State) -> None:
        self.line, self.state, self.options = line, state, line.options
        self.info = FragmentInfo(*line.where)
        self.graph = TieredGraph(self.info)
        self.is_in_mode = False  # One of Paddle's modes that cannot be traced is on for now.
        self.has_work = False

    def is_full(self, limit: int) -> None:
        fragments = [region.fragment for region in reversed(self.line.regions)]
        self.info.recompile = why_missed(self.line, self.state, fragments)

    def translate(self) -> Fragment | None:
        try:
            with gc_pause.paused():
                fragment = translate(self.line, self.state, self.info, self.graph.replay)
        except ModeIsOn:
            self.is_in_mode = True
            return None
        if events.shows_guards():
            self.info.guards = fragment.diagnosis.statements()
        is_tiny = self.line.judge.rules.needs_tensors and self.graph.cost.saved <= 0
        self.has_work = not (fragment.is_fallback or is_tiny)
        return fragment

    def eager_fragment(self) -> None:
        return None
