"""What Python's protocols need from the interpreter, and the table of rules for callables."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from sotjit.config import Options
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break, Origin
from sotjit.values.base import Object, Opaque, Raised, Value
from sotjit.values.heap import Heap
from sotjit.values.invocations import Generator, Invocation


class OpRecorder(Protocol):
    """What the rules for Paddle need from the recorder of the graph."""

    grad_override: bool | None
    region: int | None
    history: Any

    @property
    def grad_enabled(self) -> bool: ...

    def record(
        self, target: Any, values: tuple[Value, ...], keywords: dict[str, Value]
    ) -> Value: ...

    def gradients(
        self, roots: Any, wrt: Any, blocked: Any, retain: bool, create: bool, name: str
    ) -> list[Any]: ...

    def grad_mode(self, enabled: bool) -> AbstractContextManager[None]: ...

    def recomputing(self) -> AbstractContextManager[None]: ...


class Tracer(ABC):
    options: Options
    heap: Heap
    recorder: OpRecorder
    handled: Value  # What `sys.exception()` gives; it may be lazy.
    instruction_count: int  # How far the trace has come.
    stop: int | None  # The step at which it must end.

    @abstractmethod
    def call(self, function: Value, /, *args: Value, **kwargs: Value) -> Value:
        """Call a value and run it to its end. A break inside happens at the current instruction."""

    @abstractmethod
    def complete(self, invocation: Invocation) -> Value:
        """Run a frame to its end, in the same way."""

    @abstractmethod
    def resume_generator(self, generator: Generator, sent: Value | Raised) -> tuple[Value, bool]:
        """Run a generator on. Gives what it yields or returns, and whether it returned."""

    @abstractmethod
    def origin(self) -> Origin:
        """Where a break would happen now."""

    @abstractmethod
    def super_arguments(self) -> tuple[Value, Value]:
        """What `super()` finds in the current frame."""

    @abstractmethod
    def caller(self, level: int) -> tuple[Value, str, int] | None:
        """The globals, file and line of a frame, counting up from 1; None past the first."""

    @abstractmethod
    def library_locals(self) -> dict[str, Value] | None:
        """The current frame's variables, unless it is the user's."""

    @abstractmethod
    def count_instruction(self) -> None:
        """Count one turn of a loop against the limits."""

    def error(self, cls: type[BaseException], **fields: Value) -> Raised:
        """One of Python's own errors. If more than its type matters, CPython raises it for real."""
        origin = self.origin()
        exception = Object(self.heap, cls, **fields)
        exception.fields["args"] = Opaque(tuple, origin, graph_breaks.RAISES, cls.__name__)
        exception.escape_break = Break(graph_breaks.RAISES, cls.__name__, origin)
        return Raised(exception)


# A rule takes the tracer and the call's arguments as values. It returns the result or an
# Invocation, or None to decline: the callable is then treated as if it had no rule.
Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)
RULES: dict[int, Rule] = {}
_RULED: list[object] = []  # Keeps the ids valid.


def rule(*targets: Any) -> Callable[[R], R]:
    """Say how to trace calls of built-in functions, methods, classes or Python functions."""

    def register(implementation: R) -> R:
        for target in targets:
            _RULED.append(target)
            RULES[id(target)] = implementation
        return implementation

    return register


def polyfill(*targets: Any) -> Callable[[R], R]:
    """Trace the decorated Python function in place of the targets."""

    def register(function: R) -> R:
        rule(*targets)(
            lambda t, /, *args, **kwargs: t.call(t.heap.polyfill(function), *args, **kwargs)
        )
        return function

    return register
