"""Rules for Python's built-in functions, and for a few functions of the standard library."""

from __future__ import annotations

import contextvars
import functools
import importlib
import inspect
import operator
import os
import pdb
import sys
import types
import weakref
from typing import Any

from sotjit import psdb
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break, Reason
from sotjit.guards.sources import Call, Indirect, Method
from sotjit.paddle_compat import versions
from sotjit.semantics.python import attributes, operators
from sotjit.semantics.python.attributes import call_special, find_attribute
from sotjit.semantics.python.constant_folding import fold, read_now
from sotjit.semantics.python.counted_iterators import over_range
from sotjit.semantics.python.iteration import counted_rows, iterate, snapshot
from sotjit.semantics.tracer import Tracer, rule
from sotjit.values.base import NONE, TRUE, Constant, Object, Opaque, Value, boolean, is_none
from sotjit.values.containers import Container, Mapping, Sequence
from sotjit.values.deferred import Deferred, deferred_in
from sotjit.values.tensors import ConstantArray, Tensor

EMPTY, ZERO = Constant(""), Constant(0)
_PRINT_OPTIONS = {"sep": str, "end": str, "flush": bool}


def always_breaks(reason: Reason, *targets: Any) -> None:
    def refuse(name: str, t: Tracer, /, *args: Value, **kwargs: Value) -> None:
        raise Break(reason, name)

    for target in targets:
        rule(target)(functools.partial(refuse, target.__name__))


always_breaks(graph_breaks.REQUESTED, psdb.breakgraph)
always_breaks(graph_breaks.FALLBACK, breakpoint, pdb.set_trace)
always_breaks(graph_breaks.UNSUPPORTED, importlib.import_module)


def _needs_real_frame(name: str, t: Tracer, /, *args: Value, **kwargs: Value) -> None:
    """The rule for functions that expose the caller's frame, such as `sys._getframe`.

    User code falls back to CPython, as it may keep the frame, and a resume function's frame ends
    after one instruction.
    """
    raise Break(graph_breaks.FALLBACK if t.library_locals() is None else graph_breaks.CALL, name)


for _function in (exec, sys._getframe, sys.settrace, inspect.currentframe):
    rule(_function)(functools.partial(_needs_real_frame, _function.__name__))


@rule(psdb.fallback)
def fall_back(t: Tracer, recursive: Value = NONE) -> None:
    reason = graph_breaks.FALLBACK
    hooked = not operators.truth(t, recursive)
    raise Break(Reason(reason.text, reason.hint, hooked, falls_back=True), "psdb.fallback")


@rule(psdb.in_sot)
def in_sot(t: Tracer) -> Value:
    return TRUE


@rule(psdb.print)
def print_later(t: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    parts = (Sequence(t.heap, tuple, args), t.heap.mapping(kwargs))
    t.heap.journal.append(("print(*{}, **{})", parts))
    return NONE


@rule(print)
def print_(t: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    """Put off a `print` of deferred values until after the graph. Any other breaks the graph.

    The stream must be written in C, as Python code could see that it is called late.
    """
    is_plain = all(isinstance(x, Constant | Deferred) for x in args) and all(
        isinstance(x, Constant) and x.cls is _PRINT_OPTIONS.get(name) for name, x in kwargs.items()
    )
    if is_plain and any(deferred_in(args)):
        stream = attributes.get_attribute(t, t.heap.known(sys), "stdout")
        if type(t.heap.class_attribute(stream.cls, "write")) is types.MethodDescriptorType:
            return print_later(t, *args, **kwargs)
    raise Break(graph_breaks.PRINT)


@rule(getattr)
def getattr_(t: Tracer, owner: Value, name: Value, default: Value | None = None, /) -> Value:
    if default is None:
        return attributes.get_attribute(t, owner, attributes.name_in(name))
    return find_attribute(t, owner, attributes.name_in(name)) or default


@rule(hasattr)
def hasattr_(t: Tracer, owner: Value, name: Value, /) -> Value:
    return boolean(find_attribute(t, owner, attributes.name_in(name)))


@rule(setattr)
def setattr_(t: Tracer, owner: Value, name: Value, value: Value | None, /) -> Value:
    attributes.set_attribute(t, owner, attributes.name_in(name), value)
    return NONE


@rule(delattr)
def delattr_(t: Tracer, owner: Value, name: Value, /) -> Value:
    return setattr_(t, owner, name, None)


@rule(vars)
def vars_(t: Tracer, owner: Value, /) -> Value | None:
    return find_attribute(t, owner, "__dict__")


@rule(locals)
def locals_(t: Tracer) -> Value | None:
    # Before 3.13 a frame has one such dict, which later calls update. Libraries only pass it on.
    variables = t.library_locals()
    return None if variables is None else t.heap.mapping(variables)


@rule(eval)
def eval_(t: Tracer, text: Value, /) -> Value | None:
    """Trace `eval` of a local variable's name in library code. Any other `eval` is declined."""
    found = (t.library_locals() or {}).get(text.python()) if text.cls is str else None
    return found and found.force()


@rule(callable)
def callable_(t: Tracer, value: Value, /) -> Value:
    return boolean(t.heap.classes.lookup(value.cls, "__call__"))


class FutureId(Opaque):
    """The symbolic `id()` of an object that does not exist yet. It can only serve as a key."""

    def __init__(self, t: Tracer, of: Value) -> None:
        super().__init__(int, t.origin(), graph_breaks.CALL, "id")
        self.stands_for = t.heap.state_reads.setdefault((id, of), self)

    def key(self) -> Any:
        return self.stands_for


@rule(id)
def id_(t: Tracer, value: Value, /) -> Value | None:
    t.heap.note_identity(value)
    if isinstance(value, Constant):
        return FutureId(t, value) if t.library_locals() is not None else None
    if not isinstance(value, Object) or value.source is None or value.is_made_by_source:
        return FutureId(t, value)
    return t.heap.integer(Call(id, (value.source,)), id(value.real))


@rule(hash)
def hash_(t: Tracer, value: Value, /) -> Value | None:
    if isinstance(value, Constant) or value.cls is tuple:
        return fold(t, hash, value)
    return None


@rule(slice)
def slice_(t: Tracer, first: Value, stop: Value | None = None, step: Value = NONE, /) -> Value:
    return operators.make_slice(t, *((NONE, first) if stop is None else (first, stop, step)))


@rule(slice.indices)
def slice_indices(t: Tracer, self: Value, length: Value) -> Value:
    return fold(t, slice.indices, self, length)


@rule(range)
def range_(t: Tracer, *args: Value) -> Value:
    numbers = [operators.index(t, arg) for arg in args]
    result = fold(t, range, *numbers)
    if isinstance(result, Constant) and result.computed:
        result.range_arguments = [x for x in numbers if isinstance(x, Constant)]
    return result


def _convert(function: Any, t: Tracer, /, *args: Value, **kwargs: Value) -> Value | None:
    """The rule for `int`, `float`, `complex` and `round`: fold, or call the special method."""
    if len(args) == 1 and not kwargs and isinstance(args[0], Constant):
        if function is args[0].cls is int:
            return args[0]  # A symbol stays the same symbol.
    if not args or isinstance(args[0], Constant | ConstantArray | Deferred):
        return fold(t, function, *args, **kwargs)
    if kwargs or (len(args) > 1 and function is not round):
        return None
    result = call_special(t, args[0], f"__{function.__name__}__", *args[1:])
    if result and function is not round and result.cls is not function:
        raise Break(graph_breaks.UNSUPPORTED, f"this conversion to {function.__name__}")
    return result


for _conversion in (int, float, complex, round):
    rule(_conversion)(functools.partial(_convert, _conversion))


def to_text(t: Tracer, function: Any, value: Value, *args: Value) -> Value:
    """Trace `function(value, *args)`, where `function` is `str`, `repr`, `ascii` or `format`."""
    if isinstance(value, Tensor) and function is not format:
        raise Break(graph_breaks.TENSOR_VALUE, "formatting")
    plain = isinstance(value, Container) and value.cls.__module__ in (
        "builtins",
        versions.Size.__module__,
    )
    if (
        isinstance(value, Constant | ConstantArray | Deferred)
        or plain
        or value.cls is type
        or function is ascii
    ):
        return fold(t, function, value, *args)
    result = call_special(t, value, f"__{function.__name__}__", *args)
    if result is None or result.cls is not str:
        raise Break(graph_breaks.UNSUPPORTED, f"this {function.__name__}")
    return result


rule(repr)(lambda t, value, /: to_text(t, repr, value))
rule(str)(lambda t, value=EMPTY, /: to_text(t, str, value))
rule(format)(lambda t, value, spec=EMPTY, /: to_text(t, format, value, spec))
rule(object.__str__)(lambda t, value, /: to_text(t, repr, value))


@rule(object.__format__)
def format_object(t: Tracer, value: Value, spec: Value) -> Value | None:
    return None if spec.python() else to_text(t, str, value)


@rule(str.join)
def join(t: Tracer, separator: Value, items: Value, /) -> Value:
    return fold(t, str.join, separator, Sequence(t.heap, tuple, iterate(t, items)))


@rule(frozenset)
def frozenset_(t: Tracer, items: Value, /) -> Value | None:
    if isinstance(items, Constant | Container):
        return None
    return fold(t, frozenset, Sequence(t.heap, tuple, iterate(t, items)))


@rule(sum)
def sum_(t: Tracer, items: Value, /, start: Value = ZERO) -> Value | None:
    if start.cls in (str, bytes):
        return None
    numbers: list[Value] = []  # CPython adds a leading run of floats with extra care.

    def flush() -> Value:
        if all(number.cls is int for number in (start, *numbers)):
            return functools.reduce(functools.partial(fold, t, operator.add), numbers, start)
        return fold(t, sum, Sequence(t.heap, tuple, numbers), start) if numbers else start

    total = None
    for item in iterate(t, items):
        if total is None and all(isinstance(x, Constant | Deferred) for x in (item, start)):
            numbers.append(item)
        else:
            total = operators.binary(t, "add", total or flush(), item)
    return total or flush()


def _extreme(
    function: Any, t: Tracer, /, *args: Value, key: Value = NONE, default: Any = None
) -> Any:
    if not args or (default and len(args) > 1):
        return None
    best = best_key = None
    for item in args if len(args) > 1 else iterate(t, args[0]):
        item_key = item if is_none(key) else t.call(key, item)
        if best is None or best_key is None:
            best, best_key = item, item_key
        elif is_none(key) and all(isinstance(x, Constant | Deferred) for x in (best, item)):
            best = best_key = fold(t, function, best, item)
        elif operators.truth(
            t, operators.compare(t, "lt" if function is min else "gt", item_key, best_key)
        ):
            best, best_key = item, item_key
    if best is None and default is None:
        raise t.error(ValueError)
    return best or default


rule(min)(functools.partial(_extreme, min))
rule(max)(functools.partial(_extreme, max))


@rule(reversed)
def reversed_(t: Tracer, sequence: Value, /) -> Value | None:
    if counted := over_range(t, sequence, is_reversed=True):
        return counted
    if sequence.cls is range:
        items = t.heap.made(sequence.python()[::-1])
        return t.call(t.heap.known(iter), items)
    if sequence.cls in (tuple, str) or isinstance(sequence, Mapping) and sequence.cls is dict:
        cls = type(reversed(sequence.cls()))
        return snapshot(t, cls, list(iterate(t, sequence))[::-1])
    if method := t.heap.classes.lookup(sequence.cls, "__reversed__"):
        return t.call(attributes.bind(t, method, sequence))
    if isinstance(sequence, Mapping) or not t.heap.classes.lookup(sequence.cls, "__getitem__"):
        return None
    if rows := counted_rows(t, sequence, is_reversed=True):
        return rows
    return t.call(t.heap.polyfill(_backwards), sequence, operators.length(t, sequence))


def _backwards(sequence: Any, length: int) -> Any:
    for index in range(length - 1, -1, -1):
        yield sequence[index]


@rule(sys.exception)
def handled_exception(t: Tracer) -> Value:
    return t.handled.force()


@rule(sys.exc_info)
def exception_info(t: Tracer) -> Value | None:
    return Sequence(t.heap, tuple, [NONE] * 3) if is_none(t.handled.force()) else None


@rule(weakref.ref.__call__)
def dereference(t: Tracer, reference: Object) -> Value | None:
    if (
        t.heap.mutated or t.heap.has_dropped_owned()
    ):  # That may have dropped the last strong reference.
        return None
    t.heap.forbid_summaries()
    assert reference.source
    meaning = Call(reference.source)
    source = Indirect(meaning, weakref.ref.__call__, (reference.source,))
    return t.heap.wrap(source, weakref.ref.__call__(reference.real))


@rule(contextvars.ContextVar.get)
def context_value(t: Tracer, variable: Object, default: Value | None = None, /) -> Value | None:
    try:
        real = variable.real.get()
    except LookupError:
        real = None
    assert variable.source
    source = Method(variable.source, "get")
    if default is None:
        return None if real is None else t.heap.wrap(source, real)
    if_set = Indirect(source, contextvars.ContextVar.get, (variable.source, ...))
    current = t.heap.wrap(if_set, variable.real.get(...))
    return default if current.real is ... else current


@rule(os.getenv)
def environment_variable(t: Tracer, key: Value, default: Value = NONE) -> Value:
    value = read_now(t, os.getenv, key.python())
    return default if is_none(value) else value


@rule(type(os.environ).__getitem__)
def environment_item(t: Tracer, environment: Value, key: Value) -> Value | None:
    if environment.real is not os.environ or key.cls is not str:
        return None
    if is_none(value := environment_variable(t, key)):
        raise t.error(KeyError)
    return value


def import_module(t: Tracer, name: str) -> Value:
    """The symbolic value of a module in `sys.modules`. A first import breaks the graph."""
    modules = t.heap.known(sys.modules)
    assert isinstance(modules, Mapping)
    module = (modules.get(name) or NONE).force()
    loading = getattr(getattr(module.real, "__spec__", None), "_initializing", False)
    if not issubclass(module.cls, types.ModuleType) or loading:
        raise Break(graph_breaks.FIRST_IMPORT, name)
    return module


rule(sys.getrecursionlimit)(lambda t: read_now(t, sys.getrecursionlimit))
