"""Decides which line is traced when, and which region is compiled.

A line is traced once that may pay, unless a line before or around it is about to be. So the
outermost statement that repeats goes first, and its region takes in all that it calls: the forward
pass, the loss, the backward pass and the optimizer.
"""

from __future__ import annotations

import itertools
from types import FrameType

from sotjit.directives import markers
from sotjit.runtime._hook import events_seen, tensors_made
from sotjit.runtime.auto import cost_model, frames
from sotjit.runtime.auto.code_profiles import CodeProfile
from sotjit.runtime.auto.lines import Line
from sotjit.runtime.auto.region_sites import Region

WORTH_TRACING = 1.0  # The seconds that a code object must be expected to take from now on.
_FIRST_RUNS = 3  # That a line has before its first trace.
_STEADY_RUNS = 3  # In which a region's guards must have held, for each trace of its line.
_REVIEWS = 8  # A line that has long been waiting is looked at in one of this many runs.
_LONGEST_PERIOD = 20_000  # In tensors. A line that repeats more slowly is too much for one graph.
# How long a line is given to show that it repeats: by default, and with `now`.
_FIRST_SECONDS, _FIRST_TENSORS = 0.2, 128
# Inner lines run more often, and so seem to pay sooner. They wait for a line in its first few runs,
# and for some more if it falls short of paying by less than a factor.
_FEW_RUNS, _SOME_RUNS, _SHORTFALL = 8, 64, 8


class CostPolicy:
    """It implements `lines.TieringPolicy`."""

    def __init__(self, profiles: dict[int, CodeProfile]) -> None:
        self.profiles = profiles  # By the code's id.

    def forget(self, line: Line) -> None:
        if profile := self.profiles.get(id(line.site.listing.code)):
            profile.forget(line)

    def review_line(self, line: Line, frame: FrameType) -> bool:
        if not (profile := self.profiles.get(id(frame.f_code))):
            return False
        before, traces = profile.note_run(line), line.site.traces
        patience = 2 ** max(traces - 2, 1) if traces else _FIRST_RUNS
        if line.misses < patience or (line.misses > _SOME_RUNS and line.misses % _REVIEWS):
            return False
        if (why := line.site.why_excluded()) is not None or not (
            traces or line in profile.may_start
        ):
            line.close(why or "")
            profile.last = before  # The next line must wait for that one.
            return False
        if before and before.index < line.index and _is_coming(profile, before, may_repeat=False):
            return False
        if not _may_pay(profile, line):
            return False
        return not (frames.is_left_alone(frame) or self._is_awaited(line, frame))

    def _is_awaited(self, line: Line, frame: FrameType) -> bool:
        """Whether a line around this one, in its frame or in a caller's, is about to be traced.

        One that has not repeated yet gets some time to, if it is in a loop. One that calls a Layer
        gets until it ends, as the lines inside repeat within a single call.
        """
        running = [*frames.stack(frame)][::-1]
        is_in_loop = False
        for each, callee in itertools.zip_longest(running, running[1:]):
            profile = self.profiles.get(id(each.f_code))
            if not (profile and (current := profile.current_line(each))):
                continue
            for header in profile.loop_headers(current):
                if _is_coming(profile, header, is_in_loop and _is_new(header)):
                    return True
                is_in_loop = True
            loops = profile.loops_within(current, each)
            calls_a_layer = bool(callee) and markers.is_layer_call(callee.f_code) and not loops
            may_repeat = calls_a_layer or (is_in_loop and _is_new(current))
            if current is not line and _is_coming(profile, current, may_repeat):
                return True
            is_in_loop |= loops
        return False

    def review_region(self, line: Line, region: Region, frame: FrameType) -> bool:
        profile, cost = self.profiles.get(id(frame.f_code)), region.graph.cost
        if not profile or region.runs < _STEADY_RUNS * line.site.traces:
            return False
        runs = line.runs - region.earlier_runs
        # Python's other work is slower while it is watched, and that goes on for a region's sake.
        watching = cost_model.EVENT * max(events_seen() - region.earlier_events, 0) / runs
        saved = cost.saved * region.runs / runs - watching
        line.budget.look_ahead(frame)
        pays = saved > 0 and saved * profile.expected_runs(line) >= cost.compile
        return line.budget.now or (pays and line.budget.can_spend(cost.compile))


def _may_pay(profile: CodeProfile, line: Line, shortfall: float = 1) -> bool:
    budget = line.budget
    seconds = budget.expected(profile.seconds, profile.since)
    if seconds * shortfall < WORTH_TRACING and not line.site.traces:
        return False
    runs = line.missed_share() * profile.expected_runs(line)
    return runs * shortfall >= profile.runs_to_pay(line) and budget.can_spend(0)


def _is_new(line: Line) -> bool:
    if line.budget.now:
        return _age(line) < _FIRST_TENSORS
    return line.budget.past - line.first_seen < _FIRST_SECONDS


def _is_coming(profile: CodeProfile, line: Line, may_repeat: bool) -> bool:
    """Whether a line is running in eager, and will soon run again and be traced."""
    is_served = line.regions and not line.vain_runs
    if line.why_closed or is_served or max(_age(line), line.period) > _LONGEST_PERIOD:
        return False
    if line.runs <= 1:
        return may_repeat
    shortfall = _SHORTFALL if line.misses <= _SOME_RUNS else 1
    return line.misses <= _FEW_RUNS or _may_pay(profile, line, shortfall)


def _age(line: Line) -> int:
    return abs(tensors_made() - line.started)  # Another thread may have run it last.
