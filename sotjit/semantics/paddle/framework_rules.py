"""Rules for Paddle's process-wide state, and for its few functions that are not built on ops."""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from typing import Any

import numpy as np
import paddle
from paddle.amp.auto_cast import amp_global_state
from paddle.base import core, framework, unique_name
from paddle.jit.sot import psdb as paddles_psdb

from sotjit.directives import graph_breaks
from sotjit.graph.eager_probe import CPU_ONLY
from sotjit.graph.ops import OPS, pointwise
from sotjit.guards.sources import Attribute
from sotjit.semantics.paddle import eager_modes
from sotjit.semantics.python import attributes, operators
from sotjit.semantics.python.builtin_rules import always_breaks, fall_back, print_later
from sotjit.semantics.python.constant_folding import fold, read_now
from sotjit.semantics.tracer import Tracer, polyfill, rule
from sotjit.values.base import FALSE, NONE, TRUE, Builder, Constant, Object, Opaque, Value, boolean

_FLAGS = core.globals()

# These set what the rules below read for real.
always_breaks(graph_breaks.CALL, paddle.set_default_dtype, paddle.set_device, paddle.set_flags)
always_breaks(
    graph_breaks.CALL, framework._set_expected_place, type(framework.global_var).__setattr__
)
always_breaks(graph_breaks.CALL, paddle.seed, paddle.save, paddle.load)


def _reads_state(*functions: Any) -> None:
    def read(function: Any, t: Tracer) -> Value:
        return read_now(t, function)

    for function in functions:
        rule(function)(functools.partial(read, function))


_reads_state(framework.in_dygraph_mode, paddle.get_default_dtype, paddle.get_device)
_reads_state(framework._current_expected_place_, paddle.base.dygraph.base.in_to_static_mode)

for _name, _function in vars(core).items():
    if _name.startswith("is_compiled_with") or _name == "get_all_custom_device_type":
        rule(_function)(lambda t, *args, function=_function: fold(t, function, *args))
rule(vars(type(core.Place))["__getattribute__"])(attributes.class_get)  # pybind11's metaclass.
rule(np.isscalar)(lambda t, x: boolean(isinstance(x, Constant) and np.isscalar(x.real)))
rule(core.CPUPlace)(lambda t: Constant(core.CPUPlace()))
# An event for each Layer would break the graph, and the profile would be of other code.
rule(paddle.profiler.utils.in_profiler_mode)(lambda t: FALSE)


@polyfill(framework.in_dynamic_or_pir_mode)
def in_dynamic_or_pir_mode() -> bool:
    return framework.in_dygraph_mode() or framework.global_var._use_pir_api_


@rule(framework.name_struct)
def name_scope(t: Tracer, prefix: Value = NONE) -> Value | None:
    # It does nothing in eager mode, and as a generator it could not stay open across a break.
    eager = operators.truth(t, read_now(t, framework.in_dygraph_mode))
    is_it = eager and prefix.cls is str
    return t.call(t.heap.known(contextlib.nullcontext)) if is_it else None


class NewName(Opaque):
    """A name that is drawn once the graph has run."""

    def __init__(self, t: Tracer, prefix: Value) -> None:
        super().__init__(str, t.origin(), graph_breaks.UNSUPPORTED, "a new unique name")
        self.prefix, self.truth = prefix, True

    def build(self, out: Builder) -> str:
        return out.define(self, "{}({})", unique_name.generate, self.prefix)


@rule(unique_name.generate)
def generate_name(t: Tracer, prefix: Value) -> Value:
    # Optimizers and some ops' wrappers draw a name that only static mode uses.
    t.heap.journal.append(("{}", (name := NewName(t, prefix),)))
    return name


_AMP: Any = sys.modules[amp_global_state.__module__]


class InertAutoCast(contextlib.ContextDecorator):
    """What `auto_cast` comes to on a CPU. As a class, it can stay open across a break."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings  # What `amp_state()` gives inside.
        self.outer: list[object] = []

    def __enter__(self) -> None:
        self.outer.append(_AMP._g_amp_state_)
        _AMP._g_amp_state_ = self.settings
        amp_global_state().amp_dtype = self.settings["dtype"]
        if self.settings["enable"]:
            warnings.warn(
                "amp_guard can only be enabled on CUDAPlace, XPUPlace, and CustomPlace, "
                "current place is Place(cpu), so it makes no effect.",
                stacklevel=1,
            )

    def __exit__(self, *exception: object) -> None:
        _AMP._g_amp_state_ = self.outer.pop()


@rule(paddle.amp.amp_guard)
def auto_cast(t: Tracer, /, *args: Value, **kwargs: Value) -> Value | None:
    names = "enable", "custom_white_list", "custom_black_list", "level", "dtype", "use_promote"
    given = dict(zip(names, args)) | kwargs
    defaults = dict(zip(names, map(Constant, (True, None, None, "O1", "float16", True))))
    settings = {name: given.get(name, default).force() for name, default in defaults.items()}
    _, white, black, level, dtype, _ = (value.python() for value in settings.values())
    valid = (
        level in ("O0", "O1", "O2") and dtype in ("float16", "bfloat16") and not (white and black)
    )
    state = t.call(t.heap.known(amp_global_state))
    hooks = operators.truth(t, attributes.get_attribute(t, state, "use_master_grad"))
    if not CPU_ONLY or not valid or hooks or given.keys() - names:
        return None
    return t.call(t.heap.known(InertAutoCast), t.heap.mapping(settings))


@rule(core._has_grad)
def has_grad(t: Tracer) -> Value:
    return boolean(t.recorder.grad_enabled)


@rule(core._set_has_grad)
def set_has_grad(t: Tracer, enabled: Value) -> Value | None:
    if enabled.cls is not bool:
        return None
    t.recorder.grad_override = enabled.python()
    return NONE


@rule(paddle.get_flags)
def get_flags(t: Tracer, flags: Value) -> Value | None:
    given = flags.python()
    names = [given] if type(given) is str else given
    if not all(type(name) is str and _FLAGS.is_public(name) for name in names):
        return None
    return t.heap.mapping({name: read_now(t, _read_flag, name) for name in names})


def _read_flag(name: str) -> Any:
    return _FLAGS[name]


@rule(vars(type(_FLAGS))["__getitem__"])
def flag(t: Tracer, flags: Value, name: Value) -> Value | None:
    return read_now(t, _read_flag, name.python()) if name.python() in _FLAGS else None


def _read_attribute(name: str, t: Tracer, owner: Object) -> Value:
    assert owner.source
    return t.heap.wrap(Attribute(owner.source, name), getattr(owner.real, name))


for _class, _name in ((paddle.pir.Program, "random_seed"), (core.BlockDesc, "id")):
    rule(vars(_class)[_name].fget)(functools.partial(_read_attribute, _name))


@polyfill(core.broadcast_shape)
def broadcast_shape(left: list[int], right: list[int], /) -> list[int]:
    rank, result = max(len(left), len(right)), []
    for a, b in zip([1] * (rank - len(left)) + list(left), [1] * (rank - len(right)) + list(right)):
        if a < 0 or b < 0 or not (a == 1 or b == 1 or a == b):
            raise ValueError
        result.append(b if a == 1 else a)
    return result


def _legacy_unary(name: str, t: Tracer, x: Value) -> Value:
    return t.recorder.record(getattr(paddle._C_ops, name), (x,), {})


_LEGACY_ATTRIBUTES = ("hardswish", "relu6", "swish")  # Their legacy forms take more arguments.
for _op, _record in OPS.items():
    is_unary = _record.rule in (pointwise.unary, pointwise.test) and _op not in _LEGACY_ATTRIBUTES
    if is_unary and hasattr(paddle._legacy_C_ops, _op):
        rule(getattr(paddle._legacy_C_ops, _op))(functools.partial(_legacy_unary, _op))


def rnn(*args: Any) -> Any:
    """Paddle's op, with an empty tensor of its own for the dropout state that a CPU never keeps."""
    state = core.eager.Tensor(paddle.uint8, [], "", core.VarDesc.VarType.DENSE_TENSOR, False)
    return paddle._C_ops.rnn(*args[:4], state, *args[5:])


@rule(paddle._C_ops.rnn)
def recurrent(t: Tracer, *args: Value) -> Value | None:
    return t.recorder.record(rnn, (*args[:4], NONE, *args[5:]), {}) if CPU_ONLY else None


def require_plain_eager(t: Tracer) -> None:
    """Guard the state that changes what every op does."""
    if not operators.truth(t, read_now(t, framework.in_dygraph_mode)):
        raise graph_breaks.Break(graph_breaks.UNSUPPORTED, "static mode")
    if not CPU_ONLY:  # Automatic casts do nothing on a CPU.
        read_now(t, amp_level).python()
    eager_modes.require_off(t, checks_for_nan, graph_breaks.NAN_CHECKS)


def amp_level() -> int:
    return int(core._get_amp_attrs()._amp_level)


checks_for_nan = functools.partial(_FLAGS.__getitem__, "FLAGS_check_nan_inf")


always_breaks(graph_breaks.REQUESTED, paddles_psdb.breakgraph)
rule(paddles_psdb.fallback)(fall_back)
rule(paddles_psdb.in_sot)(lambda t: TRUE)
rule(paddles_psdb.print)(lambda t, /, *a, **k: print_later(t, Constant("[Dygraph]"), *a, **k))
