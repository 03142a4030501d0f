"""Translates regions from one statement of a frame that CPython is running."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from sotjit.codegen.fragment import Fragment
from sotjit.codegen.resume import Landing, Positions, Resume
from sotjit.config import Options
from sotjit.cpython.control_flow import control_flow
from sotjit.cpython.decode import Listing
from sotjit.cpython.resume_functions import Position
from sotjit.diagnostics import events
from sotjit.diagnostics.events import FragmentInfo, Run
from sotjit.directives.graph_breaks import Resumption
from sotjit.guards.dynamic_shapes import ShapeProfile
from sotjit.interpreter.regions import RegionMemory
from sotjit.runtime import compile_service, gc_pause
from sotjit.runtime.auto import cost_model
from sotjit.runtime.auto.tiers import TieredGraph
from sotjit.runtime.code_cache import why_missed
from sotjit.runtime.policy import State
from sotjit.runtime.translate import translate
from sotjit.semantics.paddle.eager_modes import ModeIsOn

_MOST_TRACES = 10
# How often the guards of one statement may fail before regions leave it out. The first failure
# mostly makes a number symbolic, and tensor work may need a few more for its sizes.
_MOST_FAILURES, _MOST_FAILURES_WITH_WORK = 2, 6
_STAY = Resume(None, None, False)


class Region:
    """A fragment that runs some statements of a frame, and how often it has."""

    runs = 0
    next_review = 0  # The number of runs at which to ask again whether compiling pays.
    earlier_runs = earlier_events = 0  # Of its line, and of its thread, before it was made.

    def __init__(self, fragment: Fragment, graph: TieredGraph) -> None:
        self.fragment, self.graph = fragment, graph
        self.run = events.timed(fragment.run, graph.info, self._stop_timing)

    def _stop_timing(self, _: Run, plain: Run) -> None:
        self.run = plain


class Traced(NamedTuple):
    region: Region | None
    why_closed: str | None  # Set if no further trace should start here.
    seconds: float  # As estimated.


class RegionSite:
    """It is a `tracing.EntryPoint`. The sites of one code object share their `history`."""

    def __init__(
        self,
        listing: Listing,
        index: int,
        options: Options,
        memory: RegionMemory,
        history: ShapeProfile,
    ) -> None:
        self.listing, self.index, self.options, self.history = listing, index, options, history
        self.memory = memory
        self.region_memory: RegionMemory | None = memory
        self.where = listing.code.co_qualname, listing.code.co_filename, listing.lineno(index)
        slots = len(listing.slot_names) + control_flow(listing).stacks[index].depth
        self.positions: Positions = (Position(listing, index, (True,) * slots),)
        self.unit = (listing.instructions[index].offset or 0) // 2
        self.traces = 0
        self._failures = Counter[int]()  # Of guards, by statement.

    def why_excluded(self) -> str | None:
        return self.memory.lessons(self.listing).excluded.get(self.index)

    def trace(self, state: State, missed: Sequence[Region]) -> Traced:
        """Trace a region for a state that the `missed` ones, newest first, do not accept."""
        if missed:
            self._exclude_unsteady_statement(state, missed[0].fragment)
        if (why := self.why_excluded()) is not None:
            return Traced(None, why, 0.0)
        request, before = _Request(self, state, missed), self.memory.instructions
        fragment, info = compile_service.serve(request), request.info
        seconds = cost_model.TRACED_INSTRUCTION * (self.memory.instructions - before)
        self.traces += 1
        if self.traces >= _MOST_TRACES:
            cause = f", as {info.recompile.cause}" if info.recompile else ""
            why = f"it was traced {self.traces} times{cause}"
        if info.is_transient:
            return Traced(None, why, seconds)
        is_tiny = self.memory.needs_tensors and request.graph.cost.saved <= 0
        if not fragment or fragment.is_fallback or is_tiny:
            stop = info.fell_back or info.broke
            return Traced(None, stop.reason if stop else "", seconds)
        return Traced(Region(fragment, request.graph), why, seconds)

    def _exclude_unsteady_statement(self, state: State, fragment: Fragment) -> None:
        """Keep a statement out of regions if its guards keep failing, as a scheduler's may."""
        mismatch = fragment.diagnosis.explain(state)
        if not mismatch or mismatch.held >= len(fragment.needed_by):
            return
        if statement := fragment.needed_by[mismatch.held]:
            self._failures[statement.index] += 1
            limit = _MOST_FAILURES_WITH_WORK if statement.has_work else _MOST_FAILURES
            if self._failures[statement.index] >= limit:
                why = f"the guard `{mismatch.guard.text}` keeps failing"
                self.memory.lessons(self.listing).excluded[statement.index] = why

    def resume_at(self, positions: Positions, hooked: bool, how: Resumption) -> Resume:
        if how is Resumption.REST:
            return _STAY
        start, end = (self.listing.instructions[k] for k in (self.index, positions[0].instruction))
        assert end.offset is not None
        return Resume(Landing(end.offset // 2, end.handler != start.handler), None, False)


class _Request:
    """A cache miss at a region's site. It implements `compile_service.Request`."""

    def __init__(self, site: RegionSite, state: State, missed: Sequence[Region]) -> None:
        self.site, self.state, self.missed, self.options = site, state, missed, site.options
        self.info = FragmentInfo(*site.where)
        self.graph = TieredGraph(self.info)

    def is_full(self, limit: int) -> None:
        """The site has a lower limit of its own, and no warning, as nobody asked for this code."""

    def translate(self) -> Fragment | None:
        info, fragments = self.info, [region.fragment for region in reversed(self.missed)]
        info.recompile = why_missed(self.site, self.state, fragments)
        try:
            with gc_pause.paused():
                fragment = translate(self.site, self.state, info, self.graph.replay)
        except ModeIsOn:  # It may be off again in the next run.
            info.is_transient = True
            return None
        if events.shows_guards():
            info.guards = fragment.diagnosis.statements()
        return fragment

    def eager_fragment(self) -> None:
        return None
