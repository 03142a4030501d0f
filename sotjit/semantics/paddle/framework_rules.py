"""Rules for Paddle's process-wide state, and for its few functions that are not built on ops."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np
import paddle

from sotjit.directives import graph_breaks
from sotjit.graph.ops import OPS, pointwise, quantization, suppression
from sotjit.guards.sources import Attribute
from sotjit.paddle_compat import framework, lbfgs, traced
from sotjit.paddle_compat.framework import CPU_ONLY, FLAGS, Place
from sotjit.paddle_compat.ops import c_ops, legacy_c_ops, rnn
from sotjit.semantics.paddle import eager_modes
from sotjit.semantics.python import attributes, operators
from sotjit.semantics.python.builtin_rules import always_breaks, fall_back, in_sot, print_later
from sotjit.semantics.python.constant_folding import fold, read_now
from sotjit.semantics.tracer import PSDB_RULES, Tracer, polyfill, rule
from sotjit.values.base import FALSE, NONE, Constant, Emitter, Object, Opaque, Value, boolean

# These set what the rules below read for real.
always_breaks(graph_breaks.CALL, paddle.set_default_dtype, paddle.set_device, paddle.set_flags)
always_breaks(graph_breaks.CALL, *traced.STATE_SETTERS)
always_breaks(graph_breaks.CALL, paddle.seed, paddle.save, paddle.load)

always_breaks(graph_breaks.LINE_SEARCH, lbfgs.STEP)


def _reads_state(*functions: Any) -> None:
    def read(function: Any, t: Tracer) -> Value:
        return read_now(t, function)

    for function in functions:
        rule(function)(functools.partial(read, function))


_reads_state(framework.in_dygraph_mode, paddle.get_default_dtype, paddle.get_device)
_reads_state(framework.current_place, traced.in_to_static_mode)

for _function in traced.BUILD_QUERIES:
    rule(_function)(lambda t, *args, function=_function: fold(t, function, *args))
rule(vars(type(Place))["__getattribute__"])(attributes.class_get)  # pybind11's metaclass.
rule(np.isscalar)(lambda t, x: boolean(isinstance(x, Constant) and np.isscalar(x.real)))
rule(paddle.CPUPlace)(lambda t: Constant(paddle.CPUPlace()))
# An event for each Layer would break the graph, and the profile would be of other code.
rule(traced.in_profiler_mode)(lambda t: FALSE)


polyfill(traced.in_dynamic_or_pir_mode)(traced.in_dynamic_or_pir_mode_polyfill)


@rule(traced.name_scope)
def name_scope(t: Tracer, prefix: Value = NONE) -> Value | None:
    # It does nothing in eager mode, and as a generator it could not stay open across a break.
    eager = operators.truth(t, read_now(t, framework.in_dygraph_mode))
    is_it = eager and prefix.cls is str
    return t.call(t.heap.known(contextlib.nullcontext)) if is_it else None


class NewName(Opaque):
    """A symbolic result of Paddle's unique name generator.

    The real name is drawn after the graph.
    """

    def __init__(self, t: Tracer, prefix: Value) -> None:
        super().__init__(str, t.origin(), graph_breaks.UNSUPPORTED, "a new unique name")
        self.prefix, self.truth = prefix, True

    def reconstruct(self, out: Emitter) -> str:
        return out.define(self, "{}({})", traced.generate_name, self.prefix)


@rule(traced.generate_name)
def generate_name(t: Tracer, prefix: Value) -> Value:
    # Optimizers and some ops' wrappers draw a name that only static mode uses.
    t.heap.journal.append(("{}", (name := NewName(t, prefix),)))
    return name


@rule(traced.auto_cast)
def auto_cast(t: Tracer, /, *args: Value, **kwargs: Value) -> Value | None:
    names = "enable", "custom_white_list", "custom_black_list", "level", "dtype", "use_promote"
    given = dict(zip(names, args)) | kwargs
    defaults = dict(zip(names, map(Constant, (True, None, None, "O1", "float16", True))))
    settings = {name: given.get(name, default).force() for name, default in defaults.items()}
    _, white, black, level, dtype, _ = (value.python() for value in settings.values())
    valid = (
        level in ("O0", "O1", "O2") and dtype in ("float16", "bfloat16") and not (white and black)
    )
    state = t.call(t.heap.known(traced.amp_state))
    hooks = operators.truth(t, attributes.get_attribute(t, state, "use_master_grad"))
    if not CPU_ONLY or not valid or hooks or given.keys() - names:
        return None
    return t.call(t.heap.known(traced.InertAutoCast), t.heap.mapping(settings))


@rule(framework.is_grad_enabled)
def has_grad(t: Tracer) -> Value:
    t.grad_mode_uses += 1
    return boolean(t.recorder.grad_enabled)


rule(traced.tracer_has_grad)(lambda t, tracer: has_grad(t))


@rule(framework.set_grad_enabled)
def set_has_grad(t: Tracer, enabled: Value) -> Value | None:
    if enabled.cls is not bool:
        return None
    t.grad_mode_uses += 1
    t.recorder.grad_override = enabled.python()
    return NONE


@rule(paddle.get_flags)
def get_flags(t: Tracer, flags: Value) -> Value | None:
    given = flags.python()
    names = [given] if type(given) is str else given
    if not all(type(name) is str and FLAGS.is_public(name) for name in names):
        return None
    return t.heap.mapping({name: read_now(t, _read_flag, name) for name in names})


def _read_flag(name: str) -> Any:
    return FLAGS[name]


@rule(vars(type(FLAGS))["__getitem__"])
def flag(t: Tracer, flags: Value, name: Value) -> Value | None:
    return read_now(t, _read_flag, name.python()) if name.python() in FLAGS else None


def _read_attribute(name: str, t: Tracer, owner: Object) -> Value:
    assert owner.source
    return t.heap.wrap(Attribute(owner.source, name), getattr(owner.real, name))


for _name, _getter in traced.PLAIN_PROPERTIES.items():
    rule(_getter)(functools.partial(_read_attribute, _name))


@polyfill(traced.broadcast_shape)
def broadcast_shape(left: list[int], right: list[int], /) -> list[int]:
    rank, result = max(len(left), len(right)), []
    for a, b in zip([1] * (rank - len(left)) + list(left), [1] * (rank - len(right)) + list(right)):
        if a < 0 or b < 0 or not (a == 1 or b == 1 or a == b):
            raise ValueError
        result.append(b if a == 1 else a)
    return result


def _legacy_unary(name: str, t: Tracer, x: Value) -> Value:
    return t.recorder.record(getattr(c_ops, name), (x,), {})


_LEGACY_ATTRIBUTES = ("hardswish", "relu6", "swish")  # Their legacy forms take more arguments.
for _op, _schema in OPS.items():
    is_unary = (
        _schema.rule in (pointwise.unary, pointwise.predicate) and _op not in _LEGACY_ATTRIBUTES
    )
    if is_unary and hasattr(legacy_c_ops, _op):
        rule(getattr(legacy_c_ops, _op))(functools.partial(_legacy_unary, _op))


@rule(c_ops.rnn)
def recurrent(t: Tracer, *args: Value) -> Value | None:
    return t.recorder.record(rnn, (*args[:4], NONE, *args[5:]), {}) if CPU_ONLY else None


for _function in (*quantization.EAGER_FUNCTIONS, *(x.function for x in suppression.TWINS.values())):
    rule(_function)(lambda t, *args, function=_function: t.recorder.record(function, args, {}))


def require_plain_eager(t: Tracer) -> None:
    """Guard the Paddle modes that affect every op: static mode, autocast and NaN checks."""
    if not operators.truth(t, read_now(t, framework.in_dygraph_mode)):
        raise graph_breaks.Break(graph_breaks.UNSUPPORTED, "static mode")
    if not CPU_ONLY:  # Automatic casts do nothing on a CPU.
        read_now(t, framework.amp_level).python()
    eager_modes.require_off(t, checks_for_nan, graph_breaks.NAN_CHECKS)


checks_for_nan = functools.partial(FLAGS.__getitem__, "FLAGS_check_nan_inf")


def _break_graph(t: Tracer) -> None:
    raise graph_breaks.Break(graph_breaks.REQUESTED, "breakgraph")


PSDB_RULES["breakgraph"] = _break_graph
PSDB_RULES["fallback"] = fall_back
PSDB_RULES["in_sot"] = in_sot
PSDB_RULES["print"] = lambda t, /, *a, **k: print_later(t, Constant("[Dygraph]"), *a, **k)
