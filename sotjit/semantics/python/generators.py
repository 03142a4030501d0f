"""Rules for the methods of generators: `send`, `throw` and `close`."""

from __future__ import annotations

import types
from typing import Any

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.semantics.tracer import Tracer, rule
from sotjit.values.base import NONE, Raised, Value, is_none
from sotjit.values.invocations import Generator


def advance(t: Tracer, generator: Generator, sent: Value | Raised) -> tuple[Value, bool]:
    """Send a value or an exception into a symbolic generator, which may have finished.

    The result is what it yields or returns next, and whether it returned.
    """
    if generator.running:
        raise t.error(ValueError)
    if generator.frame is None and not generator.finished:
        if isinstance(sent, Raised):
            generator.finished = True
        elif not is_none(sent):
            raise t.error(TypeError)
    if not generator.finished:
        return t.resume_generator(generator, sent)
    if isinstance(sent, Raised):
        raise sent
    return NONE, True


def _virtual(generator: Value) -> Generator:
    if not isinstance(generator, Generator):
        raise Break(graph_breaks.UNSUPPORTED, "a generator that was made outside the graph")
    return generator


def _send(t: Tracer, generator: Value, sent: Value | Raised) -> Value:
    value, returned = advance(t, _virtual(generator), sent)
    if returned:
        raise t.error(StopIteration, value=value)
    return value


@rule(types.GeneratorType.__next__, types.GeneratorType.send)
def send(t: Tracer, generator: Value, value: Value = NONE) -> Value:
    return _send(t, generator, value)


@rule(types.GeneratorType.throw)
def throw(t: Tracer, generator: Value, thrown: Any, value: Any = None, trace: Any = None) -> Any:
    exception = value if value and issubclass(value.cls, BaseException) else thrown
    if exception.source or not issubclass(exception.cls, BaseException):
        return None
    if _delegate(_virtual(generator)):
        raise Break(graph_breaks.UNSUPPORTED, "throwing into `yield from`")
    exception.escape_break = exception.escape_break or Break(
        graph_breaks.RAISES, "an error", t.origin()
    )
    return _send(t, generator, Raised(exception))


@rule(types.GeneratorType.close)
def close(t: Tracer, generator: Value) -> Value:
    if inner := _delegate(_virtual(generator)):
        try:
            close(t, inner)
        except Raised:
            raise Break(graph_breaks.UNSUPPORTED, "an error while closing a generator") from None
    try:
        value, returned = advance(t, _virtual(generator), t.error(GeneratorExit))
    except Raised as raised:
        if not issubclass(raised.exception.cls, GeneratorExit):
            raise
        return NONE
    if not returned or not is_none(value):
        raise Break(graph_breaks.UNSUPPORTED, "a generator that answers when it is closed")
    return NONE


def _delegate(generator: Generator) -> Value | None:
    """The iterator of the `yield from` in which the generator is suspended."""
    return None if generator.finished or not generator.frame else generator.frame.delegate


@rule(types.GeneratorType.__iter__)
def iterate_generator(t: Tracer, generator: Value) -> Value:
    return generator
