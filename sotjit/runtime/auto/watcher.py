"""Finds hot code from samples of the tensors that a script makes, and decides what to trace when.

    the meter samples a tensor      its op's time goes to each code object on the stack
    a code object is worth it       it is *watched*: each of its statements gets a `Line`
    a line keeps running            it is traced, unless a line before or around it is about to be
    a region keeps its guards       its graph is compiled, if that pays (budget.py)

The third step makes the outermost statement that repeats go first, so its region takes in all that it
calls: the forward pass, the loss, the backward pass and the optimizer.
"""

from __future__ import annotations

import functools
import sys
import weakref
from types import CodeType, FrameType

import paddle

from sotjit.config import Options
from sotjit.diagnostics import events
from sotjit.directives import markers
from sotjit.interpreter.regions import RegionRules
from sotjit.paddle_compat import lbfgs
from sotjit.paddle_compat.framework import in_dygraph_mode
from sotjit.runtime import _hook, replacements
from sotjit.runtime.auto import cost_model, frames
from sotjit.runtime.auto.accounts import Account
from sotjit.runtime.auto.budget import Budget
from sotjit.runtime.auto.lines import CachedRegion, Line
from sotjit.runtime.auto.tiers import UNPAID

_WORTH_WATCHING = 1.0  # The seconds that a code object must be expected to take from now on.
_FIRST_RUNS = 3  # That a line has before its first trace.
_LEAST_RUNS = 4  # That it must be expected to have after a trace.
_STEADY_RUNS = 3  # In which a region's guards must have held, for each trace of its line.
_LONGEST_PERIOD = 20_000  # In tensors. A line that repeats more slowly is too much for one graph.
_FIRST_WAIT = 0.2  # The seconds that a line is given to show that it repeats.


class Watcher:
    """It implements `lines.Judge`."""

    def __init__(self, options: Options, is_long: bool) -> None:
        self.options, self.budget, self.rules = options, Budget(is_long), RegionRules()
        self.accounts: dict[int, Account] = {}  # By the code's id.

    def start(self) -> None:
        _hook.start_meter(paddle.Tensor, self._on_sample)

    def stop(self) -> None:
        _hook.stop_meter()
        while self.accounts:
            self.accounts.popitem()[1].unwatch()

    def account(self, code: CodeType) -> Account:
        if not (account := self.accounts.get(id(code))):
            reference = weakref.ref(code, functools.partial(self.accounts.pop, id(code)))
            account = self.accounts.setdefault(id(code), Account(reference, self.budget.past))
        return account

    def forget(self, line: Line) -> None:
        if account := self.accounts.get(id(line.listing.code)):
            account.forget(line)

    def _on_sample(self, tensor: paddle.Tensor | None, count: int) -> bool:
        try:
            frame = sys._getframe().f_back
            if not (frame and in_dygraph_mode()) or frames.is_left_alone(frame):
                return False
            return self._charge(count * cost_model.of_tensor(tensor), frame)
        except RecursionError:
            return False

    def _charge(self, seconds: float, innermost: FrameType) -> bool:
        """Add eager time to the code on the stack. Returns whether more of it is now watched."""
        budget, running = self.budget, frames.watchable(innermost)
        accounts = dict.fromkeys(self.account(frame.f_code) for frame in running)
        budget.past += seconds
        budget.look_ahead(running)
        is_hot = has_news = False
        for account in accounts:
            account.seconds += seconds
            is_hot |= budget.expected(account.seconds, account.since) >= _WORTH_WATCHING
            if is_hot and not account.is_watched:
                account.watch(self)
                has_news = True
        if is_hot and any(x.f_code is lbfgs.STEP.__code__ for x in frames.stack(innermost)):
            replacements.take_over_lbfgs(self.options)
        if running and events.is_recording():
            self._report(running, seconds)
        return has_news

    def _report(self, running: list[FrameType], seconds: float) -> None:
        """Note eager time for the report, at the innermost line that is not Paddle's own."""
        frame = next((x for x in running if not markers.is_library_file(x.f_code.co_filename)), running[0])
        line, code = self.account(frame.f_code).current_line(frame), frame.f_code
        why = (line and line.why_closed) or UNPAID
        events.note_eager_time(code.co_qualname, code.co_filename, frame.f_lineno, seconds, why)

    def should_trace(self, line: Line, frame: FrameType) -> bool:
        account, budget = self.account(frame.f_code), self.budget
        before = account.note_run(line)
        if line.misses < (2 ** max(line.traces - 2, 1) if line.traces else _FIRST_RUNS):
            return False
        breaking = self.rules.breaking.get(line.listing, {})
        if line.index in breaking or not (line.traces or line in account.working):
            line.close(stop.reason if (stop := breaking.get(line.index)) else "")
            account.last = before
            return False
        if budget.expected(line.misses, line.since) < _LEAST_RUNS or not budget.can_spend(0):
            return False
        if before and before.index < line.index and before.misses and self._is_coming(before):
            return False
        return not (self._is_awaited(line, frame) or frames.is_left_alone(frame))

    def _is_awaited(self, line: Line, frame: FrameType) -> bool:
        """Whether a line around this one, in its frame or in a caller's, is about to be traced."""
        calls_a_layer = False
        for each in frames.stack(frame):
            calls_a_layer |= markers.is_layer_call(each.f_code)
            if not (account := self.accounts.get(id(each.f_code))):
                continue
            if current := account.current_line(each):
                if current is not line and self._is_coming(current, is_patient=calls_a_layer):
                    return True
                if any(map(self._is_coming, account.loop_headers(current))):
                    return True
            calls_a_layer = False
        return False

    def _is_coming(self, line: Line, is_patient: bool = False) -> bool:
        """Whether a line is open and will soon run again, as far as one can tell."""
        age = abs(_hook.tensors_made() - line.started)  # It may be from another thread's clock.
        if line.why_closed or max(age, line.period) > _LONGEST_PERIOD:
            return False
        repeats = line.misses > 1 or line.traces > 0
        return repeats or is_patient or self.budget.past - line.since < _FIRST_WAIT

    def should_compile(self, line: Line, region: CachedRegion, frame: FrameType) -> bool:
        budget, cost = self.budget, region.graph.cost
        if region.runs < _STEADY_RUNS * line.traces or cost.saved <= 0:
            return False
        budget.look_ahead(frames.watchable(frame))
        saved = budget.expected(region.runs * cost.saved, region.since)
        return saved >= cost.compile and budget.can_spend(cost.compile)
