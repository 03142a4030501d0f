"""Rules for creating built-in exceptions and for formatting their messages."""

from __future__ import annotations

import builtins
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from sotjit.semantics.python.builtin_rules import to_text
from sotjit.semantics.python.classes import allocate
from sotjit.semantics.tracer import Rule, Tracer, rule
from sotjit.values.base import NONE, Constant, Emitter, Object, Opaque, Value
from sotjit.values.containers import Sequence
from sotjit.values.heap import Heap

# Exceptions that are more than their `args`.
_STRUCTURED = (OSError, SyntaxError, UnicodeError, ImportError, BaseExceptionGroup, SystemExit)
_UNICODE_ERRORS = (UnicodeDecodeError, UnicodeEncodeError, UnicodeTranslateError)


class _StringPlaceholder(str):
    """Passed to an exception's constructor in place of a string, which then needs no guard."""


class _Construction(NamedTuple):
    """One call of an exception's `__new__` or `__init__`, kept so that it can be repeated."""

    method: Callable[..., Any]
    args: list[Value]
    kwargs: dict[str, Value]

    def run(self, first: object, convert: Callable[[Value], object]) -> Any:
        keywords = {name: convert(value) for name, value in self.kwargs.items()}
        return self.method(first, *map(convert, self.args), **keywords)


class StructuredException(Object):
    """A virtual built-in exception that has more state than `args`, such as an `OSError`.

    A real `prototype` is constructed from placeholders, which shows the resulting class and the
    attribute that each argument goes to.
    """

    heap: Heap
    prototype: BaseException

    def __init__(self, t: Tracer, cls: type) -> None:
        super().__init__(t.heap, cls)
        self.called = cls
        self.calls: list[_Construction] = []  # Of `__new__`, and then of `__init__`.
        self.originals: dict[int, tuple[object, Value]] = {}  # By each placeholder's id.

    def apply(self, method: Any, args: tuple[Value, ...], kwargs: dict[str, Value]) -> bool:
        """Trace a call of this exception's `__new__` or `__init__`.

        False if CPython must make it.
        """
        try:
            call = _Construction(method, list(args), kwargs)
            made = call.run(self.prototype if self.calls else self.called, self._placeholder)
        except (TypeError, ValueError, OverflowError):
            return False
        if not self.calls:
            self.prototype, self.cls = made, type(made)
        self.calls.append(call._replace(args=[self._snapshot(arg) for arg in args]))
        self.constructor = tuple(
            _members(self.cls)
        )  # Building it repeats the calls, which set these.
        for name, member in (*_members(self.cls).items(), ("args", vars(BaseException)["args"])):
            self.fields[name] = self._original(member.__get__(self.prototype))
        return True

    def _snapshot(self, value: Value) -> Value:
        if isinstance(value, Sequence) and value.cls is list:
            return Sequence(self.heap, list, value.forced())
        return value

    def _placeholder(self, value: Value) -> object:
        if isinstance(value, Constant):
            placeholder = _StringPlaceholder() if value.cls is str else value.python()
        elif isinstance(value, Sequence) and value.cls in (list, tuple):
            placeholder = value.cls(map(self._placeholder, value.forced()))
        elif issubclass(value.cls, BaseException):
            placeholder = Exception() if issubclass(value.cls, Exception) else BaseException()
        elif any(
            self.heap.classes.lookup(value.cls, f"__{x}__") for x in ("index", "int", "float")
        ):
            raise TypeError  # An `OSError` would go by its value.
        else:
            placeholder = object()
        self.originals[id(placeholder)] = placeholder, value
        return placeholder

    def _original(self, real: Any) -> Value:
        if id(real) in self.originals:
            return self.originals[id(real)][1]
        if type(real) is tuple:
            return Sequence(self.heap, tuple, map(self._original, real))
        return self.heap.made(real)

    def _parts(self, call: _Construction, first: object) -> tuple[Any, ...]:
        args, kwargs = Sequence(self.heap, tuple, call.args), self.heap.mapping(call.kwargs)
        return "{}({}, *{}, **{})", call.method, first, args, kwargs

    def create(self, out: Emitter) -> str:
        return out.define(self, *self._parts(self.calls[0], self.called))

    def fill(self, out: Emitter) -> None:
        for call in self.calls[1:]:
            out.run(*self._parts(call, self))


def _members(cls: type) -> dict[str, Any]:
    """The member descriptors that an exception class's built-in bases add to `BaseException`."""
    bases = (x for x in cls.__mro__ if vars(builtins).get(x.__name__) is x)
    found = (entry for base in bases if base is not BaseException for entry in vars(base).items())
    return {name: member for name, member in found if type(member) is types.MemberDescriptorType}


def rule_for(real: Any) -> Rule | None:
    """The rule for `real` if it is a built-in exception's `__new__` or `__init__`, else None."""
    name = getattr(real, "__name__", "") if not isinstance(real, type) else ""
    base = getattr(real, "__self__" if name == "__new__" else "__objclass__", None)
    if name not in ("__new__", "__init__") or not isinstance(base, type):
        return None
    if not issubclass(base, BaseException):
        return None
    return functools.partial(_new if name == "__new__" else _init, real)


def _new(method: Any, t: Tracer, cls: Value, /, *args: Value, **kwargs: Value) -> Value | None:
    if not (issubclass(cls.cls, type) and issubclass(cls.real, _STRUCTURED)):
        exception = allocate(t, method.__self__, cls)
        exception.fields["args"] = Sequence(t.heap, tuple, args)
        return exception
    # A class that the trace defines lacks its methods, and `OSError` looks for some.
    if t.heap.classes.lookup(cls.real, "__del__") or id(cls.real) in t.heap.guards.trace_local:
        return None
    structured = StructuredException(t, cls.real)
    return structured if structured.apply(method, args, kwargs) else None


def _init(
    method: Any, t: Tracer, exception: Object, /, *args: Value, **kwargs: Value
) -> Value | None:
    if isinstance(exception, StructuredException):
        return NONE if exception.apply(method, args, kwargs) else None
    if exception.source or kwargs or issubclass(exception.cls, _STRUCTURED):
        return None
    exception.fields["args"] = Sequence(t.heap, tuple, args)
    if issubclass(exception.cls, StopIteration):
        exception.fields["value"] = args[0] if args else NONE
    return NONE


@rule(BaseException.__str__)
def message(t: Tracer, exception: Object) -> Value | None:
    args = exception.field("args")
    if isinstance(args, Opaque):
        raise args.needed
    return to_text(t, str, args.item(0)) if len(args.items) == 1 else None


def _structured_message(method: Any, t: Tracer, exception: Object) -> Value | None:
    if not isinstance(exception, StructuredException):
        return None
    first, *later = calls = exception.calls
    if method is OSError.__str__ and all(len(call.args) < 2 for call in calls):
        return message(t, exception)  # Which may vary.
    if not all(isinstance(x, Constant) for c in calls for x in (*c.args, *c.kwargs.values())):
        return None
    real = first.run(exception.called, lambda value: value.python())
    for call in later:
        call.run(real, lambda value: value.python())
    return Constant(method(real))


for _class in (OSError, SyntaxError, ImportError, *_UNICODE_ERRORS):
    rule(_class.__str__)(functools.partial(_structured_message, _class.__str__))
