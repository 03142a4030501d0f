"""Finds hot code from samples of the tensors that a script makes, and watches it.

    the meter samples a tensor      its op's time goes to each code object on the stack
    a code object is worth it       it is *watched*: each of its statements gets a `Line`
    a line keeps running            it is traced (tiering_policy.py)
    a region keeps its guards       its graph is compiled, if that pays (compile_budget.py)

Watching costs time too. So while it leads to nothing, all code that has nothing compiled *rests*.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import paddle

from sotjit import errors
from sotjit.config import Options
from sotjit.cpython.control_flow import control_flow
from sotjit.cpython.decode import decode
from sotjit.diagnostics import events
from sotjit.directives import markers
from sotjit.directives.graph_breaks import SourceLine
from sotjit.guards.dynamic_shapes import ShapeProfile
from sotjit.interpreter.regions import RegionMemory
from sotjit.paddle_compat import lbfgs
from sotjit.paddle_compat.framework import in_dygraph_mode
from sotjit.runtime import _hook, replacements
from sotjit.runtime.auto import cost_model, frames, op_census
from sotjit.runtime.auto.backoff import Backoff
from sotjit.runtime.auto.code_profiles import CodeProfile
from sotjit.runtime.auto.compile_budget import Budget
from sotjit.runtime.auto.lines import Line, TieringPolicy
from sotjit.runtime.auto.region_sites import Region, RegionSite
from sotjit.runtime.auto.tiering_policy import WORTH_TRACING, CostPolicy
from sotjit.runtime.auto.tiers import UNPAID

_WORTH_WATCHING = 0.1  # The seconds that a code object must be expected to take from now on.


class Watcher:
    """It passes on what lines ask of `policy`, so that a fault there harms no program."""

    def __init__(self, options: Options, now: bool) -> None:
        self.options, self.now, self.memory = options, now, RegionMemory()
        self.profiles: dict[int, CodeProfile] = {}  # By the code's id.
        self.policy: TieringPolicy = CostPolicy(self.profiles)
        self._backoffs = [Backoff(Budget(now)) for _ in ("other threads", "main thread")]

    def start(self) -> None:
        _hook.start_meter(paddle.Tensor, self._on_sample)

    def stop(self) -> None:
        _hook.stop_meter()
        while self.profiles:
            self.profiles.popitem()[1].pause()

    def review_line(self, line: Line, frame: FrameType) -> bool:
        return self._safely(self.policy.review_line, line, frame)

    def review_region(self, line: Line, region: Region, frame: FrameType) -> bool:
        if self._own_backoff().review(self.profiles):  # Replayed graphs give no samples.
            _hook.watch_thread()
        return self._safely(self.policy.review_region, line, region, frame)

    def forget(self, line: Line) -> None:
        self.policy.forget(line)

    def _on_sample(self, tensor: paddle.Tensor | None, count: int) -> bool:
        return self._safely(self._charge, tensor, count, sys._getframe().f_back)

    def _safely(self, decide: Callable[..., bool], *args: Any) -> bool:
        try:
            return decide(*args)
        except RecursionError:
            return False
        except Exception as error:
            self.stop()
            errors.report_internal(error, "the search for hot code")
            return False

    def _own_backoff(self) -> Backoff:
        return self._backoffs[threading.get_ident() == threading.main_thread().ident]

    def profile(self, code: CodeType) -> CodeProfile:
        if not (profile := self.profiles.get(id(code))):
            reference = weakref.ref(code, functools.partial(self.profiles.pop, id(code)))
            profile = self.profiles.setdefault(
                id(code), CodeProfile(reference, self._own_backoff().budget)
            )
        return profile

    def watch(self, code: CodeType) -> None:
        profile, listing, history = self.profile(code), decode(code), ShapeProfile()
        indices = control_flow(listing).statements
        sites = (RegionSite(listing, k, self.options, self.memory, history) for k in indices)
        lines = [Line(self, profile.budget, site) for site in sites]
        if not profile.lines:  # Another thread may have been quicker.
            profile.watch(code, lines)

    def _charge(
        self, tensor: paddle.Tensor | None, count: int, innermost: FrameType | None
    ) -> bool:
        """Add eager time to the code on the stack. Returns whether more of it is now watched."""
        if not (innermost and in_dygraph_mode()) or frames.is_left_alone(innermost):
            return False
        backoff, running = self._own_backoff(), frames.watchable(innermost)
        each = cost_model.of_tensor(tensor) + cost_model.of_product(frames.arguments(innermost))
        budget, seconds = backoff.budget, count * each
        profiles = {self.profile(frame.f_code): frame for frame in running}
        op = op_census.call_site_key(tensor, frames.stack(innermost))
        budget.past += seconds
        budget.look_ahead(innermost)
        is_hot, has_news = False, backoff.review(self.profiles)
        for profile, frame in profiles.items():
            profile.charge(frame, seconds, count, op)
            is_hot |= profile.budget.expected(profile.seconds, profile.since) >= _WORTH_WATCHING
            if is_hot and not (profile.lines or backoff.is_resting):
                self.watch(frame.f_code)
                has_news = True
        if budget.expected(budget.past, 0) >= WORTH_TRACING:
            if any(frame.f_code is lbfgs.STEP.__code__ for frame in frames.stack(innermost)):
                replacements.take_over_lbfgs(self.options)
        if running and events.is_recording():
            self._report(running, seconds)
        return has_news

    def _report(self, running: list[FrameType], seconds: float) -> None:
        """Note eager time for the report, at the innermost line that is not Paddle's own."""
        users = (x for x in running if not markers.is_library_file(x.f_code.co_filename))
        frame = next(users, running[0])
        line, code = self.profile(frame.f_code).current_line(frame), frame.f_code
        why = line.why_closed if line else None
        hot = events.HotLine(code.co_qualname, seconds, why or UNPAID, is_closed=bool(why))
        events.note_eager_time(SourceLine(code.co_filename, frame.f_lineno), hot)
