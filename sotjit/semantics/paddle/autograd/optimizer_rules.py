"""Rules that let the tracer through the Python code of Paddle's optimizers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence as Listed
from typing import Any

import paddle

from sotjit.backends.native.runtime import frozen
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.paddle_compat import traced
from sotjit.paddle_compat.ops import c_ops
from sotjit.semantics.python import attributes
from sotjit.semantics.tracer import Tracer, polyfill, rule
from sotjit.values.base import FALSE, NONE, Constant, Opaque, Value
from sotjit.values.containers import Sequence


@rule(*traced.STATE_CREATORS)
def create_state(t: Tracer, /, *args: Value, **kwargs: Value) -> None:
    raise Break(graph_breaks.FIRST_STEP)


@rule(paddle.optimizer.lr.LRScheduler.__call__)
def current_rate(t: Tracer, schedule: Value) -> Value:
    """Read a scheduler's learning rate as a symbol from the first trace on, as it will change."""
    rate = attributes.get_attribute(t, schedule, "last_lr")
    if isinstance(rate, Constant) and rate.source and t.options.dynamic is not False:
        rate.computed = True
    return rate


polyfill(traced.get_all_grads)(traced.get_all_grads_polyfill)
polyfill(traced.get_grads_types)(traced.get_grads_types_polyfill)


@rule(paddle.static.program_guard)
def program_guard(t: Tracer, main: Value, startup: Value) -> Value | None:
    """Trace `program_guard` as a no-op if it is given the default programs, as optimizers do."""
    defaults = paddle.static.default_main_program, paddle.static.default_startup_program
    if [main, startup] != [t.call(t.heap.known(function)) for function in defaults]:
        return None
    return t.call(t.heap.known(contextlib.nullcontext))


@rule(traced.dygraph_guard_if_declarative)
def eager_guard(t: Tracer) -> Value | None:
    """Trace this context manager as a no-op in eager mode. Its generator would add many guards."""
    if t.call(t.heap.known(traced.in_to_static_mode)).python():
        return None
    return t.call(t.heap.known(contextlib.nullcontext))


@rule(traced.lr_schedule_guard)
def role_guard(t: Tracer, program: Value, is_with_opt: Value = NONE) -> Value:
    """Trace `_lr_schedule_guard` as a no-op, since it only marks the ops of a static program."""
    return t.call(t.heap.known(contextlib.nullcontext))


def _one_by_one(t: Tracer, kernel: Any, args: Listed[Value], returns: int) -> Value | None:
    """Trace a multi-tensor update as a call of `kernel` for each item of its list arguments."""
    lists: dict[Value, list[Value]] = {
        arg: arg.forced() for arg in args if isinstance(arg, Sequence)
    }
    if len({len(items) for items in lists.values()}) != 1:
        return None
    for number in range(len(lists[args[0]])):
        t.recorder.record(kernel, tuple(lists[x][number] if x in lists else x for x in args), {})
    unknown = Opaque(list, t.origin(), graph_breaks.UNSUPPORTED, "a result of an optimizer's op")
    return Sequence(t.heap, tuple, [unknown] * returns)


@rule(c_ops.merged_adam_)
def merged_adam(t: Tracer, /, *args: Value) -> Value | None:
    *tensors, beta1, beta2, epsilon, mixed, shared_powers, amsgrad = args
    options = beta1, beta2, epsilon, FALSE, Constant(0), mixed, shared_powers, amsgrad
    return _one_by_one(t, c_ops.adam_, [*tensors, NONE, *options], returns=7)


@rule(c_ops.merged_momentum_)
def merged_momentum(t: Tracer, /, *args: Value) -> Value | None:
    return _one_by_one(t, c_ops.momentum_, args, returns=3)


def _call_later(function: Any, t: Tracer, argument: Value) -> Value:
    t.heap.journal.append(("{}({})", (function, argument)))
    return NONE


for _function in (traced.set_warmup, frozen.forget):
    rule(_function)(functools.partial(_call_later, _function))
