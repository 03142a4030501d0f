"""Rules for calls of sotjit's own wrappers. The modules that define those register these rules."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from sotjit.config import Options
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.guards.checks import Is
from sotjit.guards.source_names import SELF
from sotjit.guards.sources import Attribute
from sotjit.paddle_compat import jit
from sotjit.semantics import calls
from sotjit.semantics.python import attributes, operators
from sotjit.semantics.tracer import Tracer
from sotjit.values.base import Object, Value, is_none


def call_translated(t: Tracer, function: Object, /, *args: Value, **kwargs: Value) -> Any:
    """Inline a call of a decorated function. It breaks the graph if that has other options."""
    options = function.real._site.options
    if options not in (t.options, Options()):
        raise Break(graph_breaks.CALL, "a function that is decorated with other options")
    assert function.source
    t.heap.guards.require(Is(Attribute(Attribute(function.source, "_site"), "options"), options))
    return calls.resolve(t, function.field("_target"), list(args), kwargs)


def call_wrapped(function: FunctionType, t: Tracer, /, *args: Value, **kwargs: Value) -> Any:
    """Inline `function` in place of a wrapper that only decides whether to compile it."""
    return calls.resolve(t, t.heap.known(function), list(args), kwargs)


def call_layer(t: Tracer, call: Object, /, *args: Value, **kwargs: Value) -> Any:
    """Inline the call of a decorated Layer, with no frame for the wrapper."""
    layer = attributes.get_attribute(t, call, "layer")
    if call.source and call.source.label is SELF and layer.source:
        call.source.label, layer.source.label = SELF._replace(internal=True), SELF
    callee = t.call(attributes.get_attribute(t, call, "callee"))
    return calls.resolve(t, callee, list(args), kwargs)


def get_own_method(
    runs_on_original: Callable[[type, str], bool],
    t: Tracer,
    descriptor: Object,
    twin: Value,
    owner: Value,
) -> Value | None:
    """Trace reading a method from a twin, so that a call of it is inlined like any other."""
    if is_none(twin):
        return None
    name = attributes.get_attribute(t, descriptor, "name").python()
    layer = attributes.get_attribute(t, twin, "original_layer")
    if layer.source and twin.source and not layer.source.label:
        layer.source.label = t.heap.guards.name(twin.source)
    plain = attributes.get_attribute(t, layer, name)
    if not isinstance(plain, Object) or plain.cls is not MethodType:
        return plain
    if plain.field("__self__") is not layer or runs_on_original(layer.cls, name):
        return plain
    return attributes.bound(t, plain.field("__func__"), twin)


def call_static(t: Tracer, function: Object, /, *args: Value, **kwargs: Value) -> Any:
    """Inline a call of a function that `paddle.jit.to_static` has wrapped."""
    target = attributes.get_attribute(t, function, jit.FUNCTION_ATTRIBUTE)
    reference = attributes.get_attribute(t, function, jit.INSTANCE_ATTRIBUTE)
    bound = [] if is_none(reference) else [t.call(reference)]
    return calls.resolve(t, target, [*bound, *args], kwargs)


def get_static(t: Tracer, function: Object, instance: Value, owner: Value) -> Value | None:
    if is_none(instance):
        return function
    if operators.truth(t, attributes.get_attribute(t, function, jit.IS_PROPERTY_ATTRIBUTE)):
        return None
    return attributes.bind(
        t, attributes.get_attribute(t, function, jit.FUNCTION_ATTRIBUTE), instance
    )
