"""The interface through which rules use the interpreter, and the table of rules."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from sotjit.config import Options
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break, Origin, Reason
from sotjit.values.base import Object, Opaque, Raised, Value
from sotjit.values.heap import Heap
from sotjit.values.invocations import Generator, Invocation
from sotjit.values.tensors import Tensor


class OpRecorder(Protocol):
    """The interface through which the rules for Paddle add ops to the graph."""

    grad_override: bool | None
    region: int | None
    history: Any
    effects: Any

    @property
    def grad_enabled(self) -> bool: ...

    def record(
        self, target: Any, values: tuple[Value, ...], keywords: dict[str, Value]
    ) -> Value: ...

    def run(self, target: Any, *args: Any) -> Tensor: ...

    def run_untracked(self, target: Any, *args: Any) -> Tensor: ...

    def gradients(
        self,
        roots: Sequence[tuple[Tensor, Tensor | None]],
        wrt: Sequence[Tensor],
        blocked: Sequence[Tensor],
        retain: bool,
        create: bool,
        name: str,
    ) -> list[Tensor | None]: ...

    def grad_mode(self, enabled: bool) -> AbstractContextManager[None]: ...

    def recomputing(self) -> AbstractContextManager[None]: ...


class Tracer(ABC):
    """The interpreter as rules see it. Each rule gets one as its first argument, `t`."""

    options: Options
    heap: Heap
    recorder: OpRecorder
    handled: Value  # What `sys.exception()` gives; it may be lazy.
    instruction_count: int  # Instructions interpreted so far.
    stop: int | None  # The instruction count at which the trace must end.
    gradient_changes = 0  # How often the `.grad` of a leaf has changed.
    grad_mode_uses = 0  # How often the code has read or set the gradient mode.
    # While a cached function is being inlined: what to raise if that turns out impossible.
    inlining_cached: Exception | None = None
    pending_cut: Reason | None = None  # Ends the graph after the user's current instruction.

    @abstractmethod
    def call(self, function: Value, /, *args: Value, **kwargs: Value) -> Value:
        """Trace a call to its end, and return its result.

        The callee cannot be suspended, so a graph break inside it happens at the current
        instruction.
        """

    @abstractmethod
    def complete(self, invocation: Invocation) -> Value:
        """Interpret an `Invocation` to its end, and return its result.

        As in `call`, a graph break inside it happens at the current instruction.
        """

    @abstractmethod
    def resume_generator(self, generator: Generator, sent: Value | Raised) -> tuple[Value, bool]:
        """Send a value or an exception into a generator, and interpret it until it stops.

        The result is what it yields or returns, and whether it returned.
        """

    @abstractmethod
    def origin(self) -> Origin:
        """The point at which the trace would stop if the graph broke now."""

    @abstractmethod
    def loop_site(self) -> Hashable | None:
        """A name for the current instruction, or None if what it iterates is to be unrolled."""

    @abstractmethod
    def super_arguments(self) -> tuple[Value, Value]:
        """The class and instance that a `super()` with no arguments uses in the current frame."""

    @abstractmethod
    def caller(self, level: int) -> tuple[Value, str, int] | None:
        """The globals, file and line of the traced frame at a `stacklevel`, where 1 is innermost.

        The result is None past the outermost traced frame.
        """

    @abstractmethod
    def is_in_try_block(self) -> bool:
        """Whether an exception raised now would reach a handler in some traced frame."""

    @abstractmethod
    def library_locals(self) -> dict[str, Value] | None:
        """The current frame's local variables if it runs library code, or None for user code."""

    @abstractmethod
    def count_instruction(self) -> None:
        """Count one loop iteration or call, and break the graph if the trace has run too long."""

    def error(self, cls: type[BaseException], **fields: Value) -> Raised:
        """A built-in exception for a rule to raise in the traced program.

        Only its type is modelled. If the program needs more, such as the message, the graph breaks
        and CPython raises it.
        """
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
PSDB_RULES: dict[str | None, Rule] = {}  # For Paddle's `psdb`, by `traced.psdb_name`.


def rule(*targets: Any, replaces: bool = False) -> Callable[[R], R]:
    """Register the decorated function as the rule that traces calls of each of `targets`.

    A target has one rule, so a rule that `replaces` a more general one must say so.
    """

    def register(implementation: R) -> R:
        for target in targets:
            assert replaces or id(target) not in RULES, f"{target} has a rule already"
            _RULED.append(target)
            RULES[id(target)] = implementation
        return implementation

    return register


def polyfill(*targets: Any) -> Callable[[R], R]:
    """Register the decorated Python function to be traced in place of each of `targets`."""

    def register(function: R) -> R:
        rule(*targets)(
            lambda t, /, *args, **kwargs: t.call(t.heap.polyfill(function), *args, **kwargs)
        )
        return function

    return register
