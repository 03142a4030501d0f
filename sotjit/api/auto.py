"""`--auto`: compiles the outermost calls of Layers and the steps of optimizers, undecorated."""

from __future__ import annotations

import functools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from types import FunctionType
from typing import Any

from paddle.optimizer import Optimizer

from sotjit.config import Options
from sotjit.directives import markers
from sotjit.paddle_compat import patches
from sotjit.paddle_compat.framework import in_dygraph_mode
from sotjit.runtime.auto import cost_model
from sotjit.runtime.auto.compile_budget import Account, Budget
from sotjit.runtime.entries import Translated
from sotjit.runtime.policy import DynamicAxes, Policy, State
from sotjit.semantics import wrapper_rules
from sotjit.semantics.tracer import rule


class _Thread(threading.local):
    is_inside = False  # An outermost call is running.
    meter: cost_model.Meter | None = None  # It runs eagerly, and its cost is not known yet.
    kind: Hashable = None  # Of the call that `meter` measures.
    is_paid = False  # It has paid for a translation, which covers the code after its breaks.
    is_missed = False  # It runs eagerly, or the code after one of its breaks does.


class _Watched(Policy):
    """The policy for one method of one Layer or optimizer: translate once the budget allows it.

    It does not keep that object alive.
    """

    def __init__(self, method: FunctionType) -> None:
        self.method, self.account = method, Account(_budget)
        self.entry: Translated | None = None

    def choose(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The callable for this call: the plain method until compiling can pay, then a compiled
        one.

        Many Layers live for one call, so the compiled one is not made earlier.
        """
        if self.entry is None and self.account.can_pay():
            trains = isinstance(owner, Optimizer)
            options = replace(_options, freeze=False, weights=None) if trains else _options
            stands_for = self.method if trains else owner
            self.entry = Translated(self.method, options, stands_for, (owner, self), policy=self)
        if self.entry is None:
            self.note_eager_call((owner, *args), kwargs)
        return self.entry or self.method

    def dynamic_axes(self, state: State) -> DynamicAxes:
        return self.account.varying_axes(*state[1:])

    def should_translate(self, state: State, is_resumed: bool) -> bool:
        """Allow a translation if this call has paid for one, or can now.

        Misses after a break must pay too, as they may recur in each call, as in a loop over a
        tensor's value.
        """
        if not _thread.is_paid and self.account.can_pay():
            self.account.pay()
            _thread.is_paid = True
        if is_resumed:
            _thread.is_missed = not _thread.is_paid
        elif _thread.is_paid:
            self.account.kind_of(*state[1:])
        else:
            self.note_eager_call(*state[1:])
        return _thread.is_paid

    def note_eager_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        account = self.account
        _thread.kind = kind = account.kind_of(args, kwargs)
        _thread.is_missed = True
        if kind in account.costs:
            account.cost = account.costs[kind]
        elif isinstance(args[0], Optimizer):
            account.learn(kind, cost_model.of_step(args[0]))
        else:
            _thread.meter = cost_model.Meter()

    def settle(self, owner: Any, args: tuple[Any, ...], result: Any) -> None:
        account = self.account
        if meter := _thread.meter:
            meter.add(owner, args, result)
            account.learn(_thread.kind, meter.cost())
        if _thread.is_missed:
            account.missed += account.cost.eager
        account.budget.eager += account.cost.eager


_thread, _options, _budget = _Thread(), Options(), Budget()
_watched: dict[tuple[int, FunctionType], tuple[_Watched, weakref.ref[Any]]] = {}


def watch(options: Options) -> None:
    """Starts to watch the calls of Layers and the steps of optimizers, with a fresh budget."""
    global _options, _budget
    _options, _budget = options, Budget()
    _watched.clear()
    patches.wrap_layers_and_optimizers(_watching)


@functools.cache
def _watching(method: FunctionType) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        thread = _thread
        if thread.is_inside:
            result = method(self, *args, **kwargs)
            if thread.meter:
                thread.meter.add(self, args, result)
            return result
        is_on = patches.is_applied(patches.PatchGroup.AUTO) and in_dygraph_mode()
        if not is_on or (markers.DISABLED.members and _is_in_disabled_code()):
            return method(self, *args, **kwargs)
        watched = (_watched.get((id(self), method)) or _watch(self, method))[0]
        thread.is_inside = True
        try:
            result = watched.choose(self, args, kwargs)(self, *args, **kwargs)
            watched.settle(self, args, result)
            return result
        finally:
            thread.is_inside, thread.meter = False, None
            thread.is_paid = thread.is_missed = False

    rule(call)(functools.partial(wrapper_rules.call_wrapped, method))
    return call


def _watch(owner: Any, method: FunctionType) -> tuple[_Watched, weakref.ref[Any]]:
    key = id(owner), method
    _watched[key] = found = _Watched(method), weakref.ref(owner, lambda _: _watched.pop(key, None))
    return found


def _is_in_disabled_code() -> bool:
    return any(
        frame.f_code in markers.DISABLED for frame, _ in traceback.walk_stack(sys._getframe())
    )
