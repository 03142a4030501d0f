"""A line: a statement of watched code, as a point where a region can start.

A line is *open* while it may get another region. It closes for good when a trace from it finds no
work before a graph break, or when it has been traced too often. Its regions go on serving, and in
all other cases CPython runs the statement, so that the lines of its callees get their turn.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

from sotjit.codegen.resume import Landing
from sotjit.codegen.side_effects import RETRY
from sotjit.directives import markers
from sotjit.host import _signals, locks
from sotjit.host.interrupts import is_signalled
from sotjit.runtime._hook import events_seen, tensors_made
from sotjit.runtime.auto.compile_budget import Budget
from sotjit.runtime.auto.frames import is_left_alone
from sotjit.runtime.auto.region_sites import Region, RegionSite
from sotjit.runtime.policy import State

_MOST_VAIN_RUNS = 256  # In a row, after which a closed line drops its regions.


class TieringPolicy(Protocol):
    """Decides when lines are traced and their graphs compiled. It may also close a line."""

    def review_line(self, line: Line, frame: FrameType) -> bool:
        """No region serves this run. Returns whether to trace one."""

    def review_region(self, line: Line, region: Region, frame: FrameType) -> bool:
        """Returns whether to compile its graph now."""

    def forget(self, line: Line) -> None:
        """Stop the events of a closed line that has no regions."""


class Line:
    """regions.c calls `visit` and `run`, while signal handlers wait."""

    def __init__(self, policy: TieringPolicy, budget: Budget, site: RegionSite) -> None:
        self.policy, self.budget, self.site, self.index = policy, budget, site, site.index
        self.regions: tuple[Region, ...] = ()  # The newest comes first, as it is the most general.
        self.why_closed: str | None = None
        self.first_seen = budget.past
        self.runs = 0
        self.misses = 0  # Its eager runs since it was last traced, or since its code has rested.
        self.vain_runs = 0  # Its latest runs that no region has served.
        self.seconds, self.tensors = 0.0, 0  # That samples have charged to it.
        # On the meter's clock: when it last began, and how long after the time before.
        self.started, self.period = tensors_made(), 0
        self._to_review: Region | None = None

    def visit(self) -> bool:
        """CPython is about to run the statement. Returns whether to `run` a region instead."""
        now = tensors_made()
        self.started, self.period, self.runs = now, now - self.started, self.runs + 1
        if not self.regions:
            return self._miss(sys._getframe(1))
        if markers.DISABLED.members and is_left_alone(sys._getframe(1)):
            return False
        if region := self._to_review:
            self._to_review = None
            if self.policy.review_region(self, region, sys._getframe(1)):
                return _interruptibly(lambda: self._compile(region))
        return bool(self.regions)

    def run(self, state: State) -> tuple[Landing, State] | None:
        """Where the frame goes on and with what state, or None to let CPython run the statement."""
        tried = self.regions
        outcome = self._try(tried, state)
        if not outcome and (not tried or self._miss(sys._getframe(1))):
            if _interruptibly(lambda: self._trace(state, tried)):
                outcome = self._try(tuple(x for x in self.regions if x not in tried), state)
        return (outcome[0].run, outcome[1]) if outcome and outcome[0].run else None

    def _try(self, regions: tuple[Region, ...], state: State) -> Any:
        for region in regions:
            while (outcome := region.run(state)) is RETRY:
                pass
            if outcome:
                self.budget.past += region.graph.cost.eager
                region.runs, self.vain_runs = region.runs + 1, 0
                if region.graph.waiting and region.runs >= region.next_review:
                    self._to_review, region.next_review = region, region.runs * 9 // 8 + 1
                return outcome
        return None

    def _miss(self, frame: FrameType) -> bool:
        self.misses, self.vain_runs = self.misses + 1, self.vain_runs + 1
        if self.why_closed and self.vain_runs > _MOST_VAIN_RUNS:
            self.close(self.why_closed, drops_regions=True)
        return not self.why_closed and self.policy.review_line(self, frame)

    def _trace(self, state: State, tried: tuple[Region, ...]) -> None:
        if self.why_closed or self.regions is not tried:  # Another thread has been quicker.
            return
        region, why_closed, seconds = self.site.trace(state, self.regions)
        self.budget.spent, self.misses = self.budget.spent + seconds, 0
        if region:
            region.earlier_runs, region.earlier_events = self.runs - 1, events_seen()
            self.regions = region, *self.regions
        if why_closed is not None:
            self.close(why_closed)

    def _compile(self, region: Region) -> None:
        if region.graph.waiting:
            region.graph.compile()
            self.budget.spent += region.graph.cost.compile

    def missed_share(self) -> float:
        """The share of its runs since the last trace that no region has served."""
        return self.misses / (self.runs - self.regions[0].earlier_runs) if self.regions else 1.0

    def close(self, why: str, drops_regions: bool = False) -> None:
        """`why` is for the report, and is empty if there is no break to tell of."""
        self.why_closed = why or "it has too little tensor work of its own"
        self.regions = () if drops_regions else self.regions
        if not self.regions:
            self.policy.forget(self)


def _interruptibly(work: Callable[[], object]) -> bool:
    """Do slow work under the compile lock, during which Ctrl-C must not wait.

    Returns False if a signal's handler has raised. The statement then raises that in its stead.
    """
    try:
        if (error := _signals.release()) is not None:
            _signals.defer(error)
            return False
        with locks.COMPILE:
            work()
    except BaseException as error:
        if not is_signalled(error):
            raise
        _signals.defer(error.with_traceback(None))  # Our own frames would hide the user's line.
        return False
    finally:
        _signals.hold()
    return True
