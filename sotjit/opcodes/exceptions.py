"""Handlers for the instructions of `raise`, `try` and `with`."""

from __future__ import annotations

import types
from typing import Any

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.interpreter.eval_loop import Interpreter
from sotjit.interpreter.frame import Frame
from sotjit.opcodes.registry import handles
from sotjit.semantics.python.attributes import bind
from sotjit.values.base import TRUE, Opaque, Raised, Value, boolean, is_none
from sotjit.values.containers import Sequence


def _instance(t: Interpreter, value: Value) -> Any:
    if issubclass(value.cls, type) and issubclass(value.real, BaseException):
        value = t.call(value)
    if not issubclass(value.cls, BaseException):
        raise t.error(TypeError)
    return value


@handles("RAISE_VARARGS")
def raise_(t: Interpreter, frame: Frame, count: int) -> None:
    if count == 0:
        if is_none(current := t.handled.force()):
            raise t.error(RuntimeError)
        raise Raised(current)  # type: ignore[arg-type]
    raised, *cause = frame.pop_many(count)
    exception = _instance(t, raised)
    escapes = Break(graph_breaks.RAISES, exception.cls.__name__, t.origin())
    if exception.source:
        raise escapes
    # It now has a traceback, which only CPython can make.
    exception.escape_break = exception.escape_break or escapes
    if cause:
        exception.fields["__cause__"] = cause[0] if is_none(cause[0]) else _instance(t, cause[0])
        exception.fields["__suppress_context__"] = TRUE
    raise Raised(exception)


@handles("RERAISE")
def reraise(t: Interpreter, frame: Frame, _: int) -> None:
    raise Raised(frame.pop())


@handles("LOAD_ASSERTION_ERROR")
def load_assertion_error(t: Interpreter, frame: Frame, _: None) -> None:
    frame.push(t.heap.known(AssertionError))


@handles("PUSH_EXC_INFO")
def push_exc_info(t: Interpreter, frame: Frame, _: None) -> None:
    frame.stack.insert(-1, t.handled)
    t.handled = frame.stack[-1]


@handles("POP_EXCEPT")
def pop_except(t: Interpreter, frame: Frame, _: None) -> None:
    t.handled = frame.pop()


@handles("CHECK_EXC_MATCH")
def check_exc_match(t: Interpreter, frame: Frame, _: None) -> None:
    wanted = frame.pop()
    classes = wanted.forced() if isinstance(wanted, Sequence) and wanted.base is tuple else [wanted]
    if not all(issubclass(c.cls, type) and issubclass(c.real, BaseException) for c in classes):
        raise t.error(TypeError)
    raised = frame.stack[-1].cls
    frame.push(boolean(any(type.__subclasscheck__(c.real, raised) for c in classes)))


@handles("BEFORE_WITH")
def before_with(t: Interpreter, frame: Frame, _: None) -> None:
    manager = frame.pop()
    enter, leave = (t.heap.classes.lookup(manager.cls, name) for name in ("__enter__", "__exit__"))
    if enter is None or leave is None:
        raise t.error(TypeError)
    enter = bind(t, enter, manager)
    frame.push(bind(t, leave, manager))
    frame.push(t.call(enter))


@handles("WITH_EXCEPT_START")
def with_except_start(t: Interpreter, frame: Frame, _: None) -> None:
    leave, exception = frame.stack[-4], frame.stack[-1]
    traceback = Opaque(types.TracebackType, t.origin(), graph_breaks.UNSUPPORTED, "a traceback")
    frame.push(t.call(leave, t.heap.known(exception.cls), exception, traceback))
