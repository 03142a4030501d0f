"""Traces calls: dispatches a callable to its rule or its code, and binds the arguments."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from typing import Any

from sotjit.cpython._objects import MISSING, is_generic
from sotjit.directives import graph_breaks, markers
from sotjit.directives.graph_breaks import Break
from sotjit.guards.checks import Claim
from sotjit.guards.sources import Call
from sotjit.paddle_compat.jit import dynamic_layers
from sotjit.paddle_compat.ops import is_op
from sotjit.paddle_compat.traced import psdb_name
from sotjit.semantics.python import attributes, classes, constant_folding, exceptions
from sotjit.semantics.tracer import PSDB_RULES, RULES, Rule, Tracer
from sotjit.values.arrays import ResultArray
from sotjit.values.base import Lazy, Object, Opaque, Value, is_none
from sotjit.values.containers import Sequence
from sotjit.values.invocations import Generator, Invocation

_BUILTIN_METHODS = (types.BuiltinMethodType, types.MethodWrapperType)
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE


def resolve(t: Tracer, function: Any, args: list[Value], kwargs: dict[str, Value]) -> Any:
    """Trace a call of any symbolic callable, with arguments that may be lazy.

    It returns the result, or an `Invocation` if a Python function has to be interpreted to get it.
    """
    while True:
        if function.real is not MISSING and (reason := markers.reason_to_skip(function.real)):
            raise Break(reason, name_of(function))
        if function.cls is types.FunctionType:
            return _python_function(t, function, args, kwargs)
        if function.cls is types.MethodType:
            function, args = function.field("__func__"), [function.field("__self__"), *args]
        elif function.cls in _BUILTIN_METHODS and not function.pinned:
            function, args = _unbind(t, function), [function.field("__self__"), *args]
        elif isinstance(function, Opaque):
            raise function.needed
        elif function.pinned and (result := _builtin(t, function, args, kwargs)):
            return result
        elif method := t.heap.classes.lookup(function.cls, "__call__"):
            if method.cls is types.WrapperDescriptorType and id(method.real) not in RULES:
                raise _untraceable(function)
            function = attributes.bind(t, method, function)
        else:
            raise t.error(TypeError)


def name_of(function: Value) -> str:
    real = function.real
    if function.cls is types.FunctionType or function.pinned:
        name = getattr(real, "__qualname__", None) or getattr(real, "__name__", None)
        if isinstance(name, str):
            return name.rpartition("<locals>.")[2].rpartition("PyCapsule.")[2] or "a C++ getter"
    if function.cls.__name__ == "cython_function_or_method":
        return real.__qualname__
    return f"a {function.cls.__name__}"


def _untraceable(function: Value) -> Break:
    module = getattr(function.real, "__module__", None) or function.cls.__module__
    if function.pinned and str(module).startswith("numpy"):
        return Break(graph_breaks.NUMPY, name_of(function))
    return Break(graph_breaks.CALL, name_of(function))


def _apply(t: Tracer, rule: Rule, args: list[Value], kwargs: dict[str, Value]) -> Any:
    forced = [arg.force() for arg in args]
    try:
        return rule(t, *forced, **{name: arg.force() for name, arg in kwargs.items()})
    except TypeError as error:
        assert error.__traceback__
        if error.__traceback__.tb_next:
            raise
        return None  # The rule does not take these arguments.


def _fold(t: Tracer, function: Value, args: list[Value], kwargs: dict[str, Value]) -> Value:
    try:
        return _apply(
            t, lambda t, /, *a, **k: constant_folding.fold(t, function.real, *a, **k), args, kwargs
        )
    except Break as error:
        raise (error if error.origin else _untraceable(function)) from None


def _builtin(t: Tracer, function: Object, args: list[Value], kwargs: dict[str, Value]) -> Any:
    """Trace a call of a pinned callable by its rule or by constant folding.

    None if neither fits.
    """
    real, args = function.real, [arg.force() for arg in args]
    if function.cls in (types.MethodDescriptorType, types.WrapperDescriptorType):
        if not args or not issubclass(args[0].cls, real.__objclass__):
            raise t.error(TypeError)
        reads_element = isinstance(args[0], ResultArray) and id(real) in RULES
        if isinstance(args[0], Opaque) and not reads_element:
            raise args[0].needed
        if real.__name__ not in ("__getattribute__", "__format__"):
            args[0] = classes.plain_scalar(t, args[0], real.__objclass__)
    implementation = RULES.get(id(real)) or _rule_for_kind(real)
    if implementation and (result := _apply(t, implementation, args, kwargs)):
        return result
    if constant_folding.is_pure(real, args):
        return _fold(t, function, args, kwargs)
    return None


def _rule_for_kind(real: Any) -> Rule | None:
    if is_generic(real):
        return attributes.generic_get if "get" in real.__name__ else attributes.generic_set
    if is_op(real):
        return lambda t, /, *args, **kwargs: t.recorder.record(real, args, kwargs)
    return exceptions.rule_for(real)


def _unbind(t: Tracer, method: Object) -> Value:
    """The method descriptor that a bound built-in method came from, such as `list.append`."""
    if "__func__" not in method.fields:
        real = method.real
        owner = real.__self__
        for base in (*type(owner).__mro__, *(owner.__mro__ if isinstance(owner, type) else ())):
            descriptor = vars(base).get(real.__name__)
            if type(descriptor) is types.ClassMethodDescriptorType and isinstance(owner, type):
                is_it: Callable[[Any, Any], bool] = _binds_class
            elif hasattr(descriptor, "__objclass__") and issubclass(type(owner), base):
                is_it = _binds_instance
            else:
                continue
            if is_it(real, descriptor):
                test = Call(is_it, (method.source, descriptor))
                t.heap.guards.require(
                    Claim(method.source, "is the method", test, True, (descriptor,))
                )
                method.fields["__func__"] = t.heap.known(descriptor)
                break
        else:
            raise Break(graph_breaks.CALL, real.__qualname__)
    return method.field("__func__")


def _binds_class(method: types.BuiltinMethodType, descriptor: Any) -> bool:
    return method == descriptor.__get__(None, method.__self__)


def _binds_instance(method: types.BuiltinMethodType, descriptor: Any) -> bool:
    return method == descriptor.__get__(method.__self__)


def _python_function(
    t: Tracer, function: Object, args: list[Value], kwargs: dict[str, Value]
) -> Any:
    rule = RULES.get(id(function.real)) or PSDB_RULES.get(psdb_name(function.real))
    if rule or constant_folding.is_pure(function.real, []):
        t.heap.require_same(function)
        if rule is None:
            return _fold(t, function, args, kwargs)
        if result := _apply(t, rule, args, kwargs):
            return result
    code = function.field("__code__").python()
    # The hook, for one, comes to `forward` with no call of the Layer itself.
    if code.co_name == "forward" and args and dynamic_layers():
        if markers.is_dynamic_layer(args[0].force().cls):
            raise Break(graph_breaks.DISABLED, name_of(args[0].force()))
    if code in markers.DISABLED:
        raise Break(graph_breaks.DISABLED, code.co_name)
    if code.co_flags & _ASYNC or not code.co_flags & inspect.CO_OPTIMIZED:
        raise Break(graph_breaks.CALL, f"the coroutine {code.co_name}")
    invocation = Invocation(function, code, _bind(t, function, code, args, kwargs))
    if code.co_flags & inspect.CO_GENERATOR:
        return Generator(t.heap, invocation, args, kwargs)
    return invocation


def _bind(
    t: Tracer, function: Object, code: types.CodeType, args: list[Value], kwargs: dict[str, Value]
) -> list[Value]:
    count, names = code.co_argcount, code.co_varnames
    named = count + code.co_kwonlyargcount
    if len(args) == named == count and not kwargs and not code.co_flags & 0xC:
        return args
    slots: list[Any] = args[:count] + [None] * (named - min(len(args), count))
    extra = {}
    for name, value in kwargs.items():
        if name in names[code.co_posonlyargcount : named]:
            if slots[names.index(name)] is not None:
                raise t.error(TypeError)
            slots[names.index(name)] = value
        else:
            extra[name] = value
    for index in range(named):
        if slots[index] is None:
            slots[index] = _default(t, function, index - count, names[index])
    if code.co_flags & inspect.CO_VARARGS:
        slots.append(Sequence(t.heap, tuple, args[count:]))
    elif len(args) > count:
        raise t.error(TypeError)
    if code.co_flags & inspect.CO_VARKEYWORDS:
        slots.append(t.heap.mapping(extra))
    elif extra:
        raise t.error(TypeError)
    return slots


def _default(t: Tracer, function: Object, from_end: int, name: str) -> Value | Lazy:
    defaults = function.field("__defaults__" if from_end < 0 else "__kwdefaults__")
    found = None
    if not is_none(defaults):
        if from_end >= 0:
            found = defaults.get(name)
        elif -from_end <= len(defaults.items):
            found = defaults.items[from_end]
    if found is None:
        raise t.error(TypeError)
    return found
