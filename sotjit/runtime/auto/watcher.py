"""Finds hot code from samples of the tensors that a script makes, and decides what to trace when.

    the meter samples a tensor      its op's time goes to each code object on the stack
    a code object is worth it       it is *watched*: each of its statements gets a `Line`
    a line keeps running            it is traced, unless a line before or around it is about to be
    a region keeps its guards       its graph is compiled, if that pays (budget.py)

The third step makes the outermost statement that repeats go first, so its region takes in all that
it calls: the forward pass, the loss, the backward pass and the optimizer.
"""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from types import CodeType, FrameType

import paddle

from sotjit.config import Options
from sotjit.diagnostics import events
from sotjit.directives import markers
from sotjit.directives.graph_breaks import SourceLine
from sotjit.interpreter.regions import RegionRules
from sotjit.paddle_compat import lbfgs
from sotjit.paddle_compat.framework import in_dygraph_mode
from sotjit.runtime import _hook, replacements
from sotjit.runtime.auto import cost_model, frames
from sotjit.runtime.auto.accounts import Account
from sotjit.runtime.auto.budget import Budget
from sotjit.runtime.auto.lines import CachedRegion, Line
from sotjit.runtime.auto.tiers import UNPAID

# The seconds that a code object must be expected to take from now on.
_WORTH_WATCHING, _WORTH_TRACING = 0.1, 1.0
_FIRST_RUNS = 3  # That a line has before its first trace.
_REVIEWS = 8  # A line that has long been waiting is looked at in one of this many runs.
_STEADY_RUNS = 3  # In which a region's guards must have held, for each trace of its line.
_LONGEST_PERIOD = 20_000  # In tensors. A line that repeats more slowly is too much for one graph.
_LONGEST_WAIT = 64  # The eager runs of a line after which those inside it stop waiting for it.
# How long a line is given to show that it repeats: by default, and with `now`.
_FIRST_SECONDS, _FIRST_TENSORS = 0.2, 300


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
            return self._charge(count * cost_model.of_tensor(tensor), count, frame)
        except RecursionError:
            return False

    def _charge(self, seconds: float, tensors: int, innermost: FrameType) -> bool:
        """Add eager time to the code on the stack. Returns whether more of it is now watched."""
        budget, running = self.budget, frames.watchable(innermost)
        accounts = {self.account(frame.f_code): frame for frame in running}
        budget.past += seconds
        budget.look_ahead(running)
        is_hot = has_news = False
        for account, frame in accounts.items():
            account.charge(frame, seconds, tensors)
            is_hot |= budget.expected(account.seconds, account.since) >= _WORTH_WATCHING
            if is_hot and not account.is_watched:
                account.watch(self)
                has_news = True
        is_long = budget.expected(budget.past, 0) >= _WORTH_TRACING
        if is_long and any(x.f_code is lbfgs.STEP.__code__ for x in frames.stack(innermost)):
            replacements.take_over_lbfgs(self.options)
        if running and events.is_recording():
            self._report(running, seconds)
        return has_news

    def _report(self, running: list[FrameType], seconds: float) -> None:
        """Note eager time for the report, at the innermost line that is not Paddle's own."""
        frame = next(
            (x for x in running if not markers.is_library_file(x.f_code.co_filename)), running[0]
        )
        line, code = self.account(frame.f_code).current_line(frame), frame.f_code
        why = line.why_closed if line else None
        hot = events.HotLine(code.co_qualname, seconds, why or UNPAID, is_closed=bool(why))
        events.note_eager_time(SourceLine(code.co_filename, frame.f_lineno), hot)

    def should_trace(self, line: Line, frame: FrameType) -> bool:
        account = self.account(frame.f_code)
        before = account.note_run(line)
        if line.misses < (2 ** max(line.traces - 2, 1) if line.traces else _FIRST_RUNS):
            return False
        excluded = self.rules.lessons(line.listing).excluded
        if line.index in excluded or not (line.traces or line in account.working):
            line.close(excluded.get(line.index, ""))
            account.last = before
            return False
        if line.misses > _FIRST_RUNS * _REVIEWS and line.misses % _REVIEWS:
            return False
        if before and before.index < line.index and self._is_coming(before, may_repeat=False):
            return False
        if not self._may_pay(line, account):
            return False
        return not (self._is_awaited(line, frame) or frames.is_left_alone(frame))

    def _may_pay(self, line: Line, account: Account) -> bool:
        budget = self.budget
        if budget.expected(account.seconds, account.since) < _WORTH_TRACING and not line.traces:
            return False
        runs = budget.expected(line.missed_share() * line.runs, line.first_seen)
        return runs >= cost_model.runs_to_pay(account.seconds_per_op(line)) and budget.can_spend(0)

    def _is_awaited(self, line: Line, frame: FrameType) -> bool:
        """Whether a line around this one, in its frame or in a caller's, is about to be traced.

        One that has not repeated yet gets some time to, if it is in a loop. One that calls a Layer
        gets until it ends, as the lines inside repeat within a single call.
        """
        running = [*frames.stack(frame)][::-1]
        is_in_loop = False
        for each, callee in itertools.zip_longest(running, running[1:]):
            account = self.accounts.get(id(each.f_code))
            if not (account and (current := account.current_line(each))):
                continue
            for header in account.loop_headers(current):
                if self._is_coming(header, is_in_loop and self._is_new(header)):
                    return True
                is_in_loop = True
            calls_a_layer = bool(callee) and markers.is_layer_call(callee.f_code)
            may_repeat = calls_a_layer or (is_in_loop and self._is_new(current))
            if current is not line and self._is_coming(current, may_repeat):
                return True
        return False

    def _is_new(self, line: Line) -> bool:
        if self.budget.is_long:
            return abs(_hook.tensors_made() - line.started) < _FIRST_TENSORS
        return self.budget.past - line.first_seen < _FIRST_SECONDS

    def _is_coming(self, line: Line, may_repeat: bool) -> bool:
        """Whether a line is running in eager, and will soon run again and be traced."""
        age = abs(_hook.tensors_made() - line.started)  # It may be from another thread's clock.
        if line.why_closed or line.is_served or max(age, line.period) > _LONGEST_PERIOD:
            return False
        return (line.runs > 1 or may_repeat) and line.misses <= _LONGEST_WAIT

    def should_compile(self, line: Line, region: CachedRegion, frame: FrameType) -> bool:
        budget, cost = self.budget, region.graph.cost
        if region.runs < _STEADY_RUNS * line.traces or cost.saved <= 0:
            return False
        budget.look_ahead(frames.watchable(frame))
        share = region.runs / (line.runs - region.earlier_runs)
        saved = budget.expected(share * line.runs * cost.saved, line.first_seen)
        return saved >= cost.compile and budget.can_spend(cost.compile)
