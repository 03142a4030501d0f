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
import inspect
import sys
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType

import paddle

from sotjit.config import Options
from sotjit.cpython.control_flow import control_flow
from sotjit.cpython.decode import decode
from sotjit.cpython.resume_functions import is_resume_function
from sotjit.diagnostics import events
from sotjit.directives import markers
from sotjit.interpreter.regions import RegionRules
from sotjit.paddle_compat import lbfgs
from sotjit.paddle_compat.framework import in_dygraph_mode
from sotjit.runtime import _hook, replacements
from sotjit.runtime.auto import cost_model, line_events
from sotjit.runtime.auto.budget import Budget
from sotjit.runtime.auto.lines import CachedRegion, Line

_WORTH_WATCHING = 1.0  # The seconds that a code object must be expected to take from now on.
_LEAST_RUNS = 4  # That a line must be expected to have.
_STEADY_RUNS = 3  # In which a region's guards must have held, for each trace of its line.
_LONGEST_PERIOD = 20_000  # In tensors. A line that repeats more slowly is too much for one graph.
_FIRST_WAIT = 0.2  # The seconds that a line is given to show that it repeats.
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Account:
    """The eager time of one code object, with its callees', and its lines once it is watched."""

    def __init__(self, code: weakref.ref[CodeType], now: float) -> None:
        self.code, self.since, self.seconds = code, now, 0.0
        self.lines: dict[int, Line] | None = None  # By instruction.
        self.table: list[Line | None] = []  # By code unit, for as long as they need events.
        self.last: Line | None = None  # The open line that CPython has run last.
        self.working: set[Line] = set()  # Those that have been seen to make tensors.


class Watcher:
    """It implements `lines.Judge`."""

    def __init__(self, options: Options, is_long: bool) -> None:
        self.options, self.budget, self.rules = options, Budget(is_long), RegionRules()
        self.accounts: dict[int, Account] = {}  # By the code's id.

    def start(self) -> None:
        _hook.start_meter(paddle.Tensor, self._on_sample)

    def stop(self) -> None:
        _hook.stop_meter()
        accounts, self.accounts = self.accounts, {}
        for account in accounts.values():
            if account.lines is not None and (code := account.code()):
                line_events.unwatch(code)

    def _on_sample(self, tensor: paddle.Tensor | None, count: int) -> bool:
        try:
            return self._charge(count * cost_model.of_tensor(tensor), sys._getframe().f_back)
        except RecursionError:
            return False

    def _charge(self, seconds: float, innermost: FrameType | None) -> bool:
        """Add eager time to the code on the stack. Returns whether more of it is now watched."""
        if not (innermost and in_dygraph_mode()) or self.is_left_alone(innermost):
            return False
        frames = [x for x in _stack(innermost) if _is_watchable(x.f_code)]
        codes = {id(frame.f_code): frame.f_code for frame in frames}.values()
        accounts = [self._account(code) for code in codes]
        self.budget.past += seconds
        self.budget.look_ahead(frames)
        is_hot = has_news = False
        for code, account in zip(codes, accounts):
            account.seconds += seconds
            is_hot |= self.budget.expected(account.seconds, account.since) >= _WORTH_WATCHING
            if is_hot and account.lines is None:
                self.watch(code)
                has_news = True
        if is_hot and any(frame.f_code is lbfgs.STEP.__code__ for frame in _stack(innermost)):
            replacements.take_over_lbfgs(self.options)
        if frames and events.is_recording():
            self._report(frames, seconds)
        return has_news

    def _account(self, code: CodeType) -> Account:
        if not (account := self.accounts.get(id(code))):
            reference = weakref.ref(code, functools.partial(self.accounts.pop, id(code)))
            account = self.accounts[id(code)] = Account(reference, self.budget.past)
        return account

    def watch(self, code: CodeType) -> None:
        listing, account = decode(code), self._account(code)
        history, account.lines = {}, {}  # type: ignore[var-annotated]
        account.table = [None] * (len(code.co_code) // 2)
        for index in control_flow(listing).statements:
            line = account.lines[index] = Line(self, listing, index, history)
            account.table[_unit(line)] = line
        line_events.watch(code, account.table)

    def forget(self, line: Line) -> None:
        if account := self.accounts.get(id(line.listing.code)):
            account.table[_unit(line)] = None
            if not any(account.table):
                line_events.unwatch(line.listing.code)

    def is_left_alone(self, frame: FrameType) -> bool:
        """Whether the frame runs for a disabled function, a data loader or a finalizer."""
        return any(_stops_watching(each) for each in _stack(frame))

    def should_trace(self, line: Line, frame: FrameType) -> bool:
        if not (account := self.accounts.get(id(frame.f_code))):
            return False
        before, account.last = account.last, line
        if before and before not in account.working and (before.period if before is line else line.started - before.started):
            account.working |= {before, *_openers(account, before.index)}
        if line.misses < 2 ** max(line.traces - 2, 1) + (not line.traces):
            return False
        if line not in account.working and not line.traces:
            line.close("")
            return False
        if line.index in (breaking := self.rules.breaking.get(line.listing, {})):
            line.close(stop.reason if (stop := breaking[line.index]) else "")
            return False
        if self.budget.expected(line.misses, line.since) < _LEAST_RUNS or not self.budget.can_spend(0):
            return False
        if before and before.index < line.index and before.misses and self._is_coming(before):
            return False
        return not (self._is_awaited(line, frame) or self.is_left_alone(frame))

    def _is_awaited(self, line: Line, frame: FrameType) -> bool:
        """Whether a line around this one, in its frame or in a caller's, is about to be traced."""
        calls_a_layer = False
        for each in _stack(frame):
            calls_a_layer |= markers.is_layer_call(each.f_code)
            account = self.accounts.get(id(each.f_code))
            if account and (current := _current_line(account, each)):
                around = [current, *_openers(account, current.index)]
                if any(x is not line and self._is_coming(x, calls_a_layer and x is current) for x in around):
                    return True
            if _is_watchable(each.f_code):
                calls_a_layer = False
        return False

    def _is_coming(self, line: Line, is_patient: bool = False) -> bool:
        """Whether a line is open and will soon run again, as far as one can tell."""
        age = abs(_hook.tensors_made() - line.started)
        if line.why_closed or max(age, line.period) > _LONGEST_PERIOD:
            return False
        repeats = line.misses > 1 or line.traces > 0
        return repeats or is_patient or self.budget.past - line.since < _FIRST_WAIT

    def should_compile(self, line: Line, region: CachedRegion, frame: FrameType) -> bool:
        budget, cost = self.budget, region.graph.cost
        if region.runs < _STEADY_RUNS * line.traces or cost.saved <= 0:
            return False
        budget.look_ahead([x for x in _stack(frame) if _is_watchable(x.f_code)])
        saved = budget.expected(region.runs * cost.saved, region.since)
        return saved >= cost.compile and budget.can_spend(cost.compile)

    def _report(self, frames: list[FrameType], seconds: float) -> None:
        """Note eager time for the report, at the outermost statement outside a Layer's own code."""
        frame = next((x for x in frames if not markers.is_library_file(x.f_code.co_filename)), frames[0])
        line = _current_line(self.accounts[id(frame.f_code)], frame)
        why = (line and line.why_closed) or "compiling it would take longer than it saves in the rest of the run"
        events.note_eager_time(frame.f_code.co_qualname, frame.f_code.co_filename, frame.f_lineno, seconds, why)


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _is_watchable(code: CodeType) -> bool:
    is_users = not markers.is_library(code) or markers.is_trainer(code)
    return is_users and not (code.co_flags & _ASYNC or is_resume_function(code))


def _stops_watching(frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_name == "__del__" or markers.is_data_loader(code) or code in markers.DISABLED


def _unit(line: Line) -> int:
    return (line.listing.instructions[line.index].offset or 0) // 2


def _current_line(account: Account, frame: FrameType) -> Line | None:
    if not account.lines:
        return None
    flow = control_flow(decode(frame.f_code))
    index = flow.statement_of(flow.index_at(frame.f_lasti))
    return None if index is None else account.lines[index]


def _openers(account: Account, index: int) -> list[Line]:
    """The statements that start the loops around an instruction."""
    lines = account.lines or {}
    flow = control_flow(lines[index].listing)
    starts = (flow.statement_of(loop.start - 1) for loop in flow.loops_around(index))
    return [lines[start] for start in starts if start is not None]
