"""A static program as plain data: eager calls and control flow, over numbered slots.

A slot holds a tensor, or a tuple of them for an array. No tensor is changed in place: an op that
would do so puts a new one into the same slot.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from sotjit.graph.ir import leaves, map_leaves
from sotjit.paddle_compat import versions


class Unsupported(NotImplementedError):
    """The program is valid, but sotjit cannot run it."""


@dataclass(frozen=True, slots=True)
class Slot:
    number: int


class Spec(NamedTuple):
    """A tensor's declared dtype and shape. A dynamic size is None."""

    dtype: str
    shape: tuple[int | None, ...]

    def allows(self, shape: Sequence[int | None]) -> bool:
        pairs = zip(self.shape, shape)
        return len(shape) == len(self.shape) and all(own in (None, n) for own, n in pairs)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if n is None else str(n) for n in self.shape)}]"


class Interface(NamedTuple):
    """A program's inputs, outputs and weights, as (name, spec). Only dense tensors have a spec."""

    inputs: list[tuple[str, Spec | None]]
    outputs: list[tuple[str, Spec | None]]
    weights: list[tuple[str, Spec | None]]


class OpCaller(NamedTuple):
    """How a decomposition calls ops and looks at tensors, whether it is traced or run."""

    call: Callable[..., Any]
    spec: Callable[[Any], Spec]  # While tracing, its sizes may be symbols.


@dataclass(frozen=True)
class Decomposition:
    """A call's target that picks its ops by the real ranks and dtypes of its operands.

    `function` takes an `OpCaller` and then the call's arguments.
    """

    function: Callable[..., Any]

    @property
    def __name__(self) -> str:
        return self.function.__name__

    def __call__(self, *args: Any) -> Any:
        return self.function(_EAGER, *args)


_EAGER = OpCaller(
    lambda op, *args: op(*args), lambda x: Spec(versions.name_of(x.dtype), tuple(x.shape))
)


@dataclass(eq=False)
class OpCall:
    """One eager call, `target(*args)`.

    `results` has a slot for each tensor that it returns, or None for one that is dropped.
    """

    target: Callable[..., Any]
    args: tuple[Any, ...]
    results: tuple[Slot | None, ...]
    gives_lists: bool = False  # Otherwise it gives one tensor, or a tuple of them.
    dead: tuple[Slot, ...] = ()  # Those of its operands that nothing reads after it.
    reads: tuple[Slot, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.reads = tuple(leaf for leaf in leaves(self.args) if isinstance(leaf, Slot))

    @property
    def name(self) -> str:
        return self.target.__name__

    def arguments(self, values: Any) -> tuple[Any, ...]:
        """The arguments, with `values[number]` in place of each slot."""
        return map_leaves(lambda x: values[x.number] if isinstance(x, Slot) else x, self.args)


@dataclass(eq=False)
class Ops:
    """A straight run of calls of Paddle's ops, which can be compiled into graphs."""

    calls: list[OpCall]


@dataclass(eq=False)
class Plain:
    """A call of a Python function that gives one value, such as an array."""

    call: OpCall


@dataclass(eq=False)
class Move:
    """A parallel assignment between slots: all sources are read before any target is set."""

    targets: Sequence[Slot]
    sources: Sequence[Slot]
    dead: Sequence[Slot] = ()  # Those of its sources that nothing reads after it.


@dataclass(eq=False)
class If:
    condition: Slot
    then: Block
    otherwise: Block


@dataclass(eq=False)
class While:
    condition: Slot
    body: Block
    live: frozenset[Slot] = frozenset()  # The slots that are live at its head.
    live_after: frozenset[Slot] = frozenset()


Statement: TypeAlias = Ops | Plain | Move | If | While
Block: TypeAlias = list[Statement]


@dataclass(eq=False)
class Program:
    inputs: dict[str, Slot]
    weights: dict[str, Slot]
    outputs: list[tuple[str, Slot]]
    body: Block
    specs: list[Spec | None]  # For each slot.
    sizing: set[Slot] = field(default_factory=set)  # Their integers may decide a size.
    unused: dict[str, Spec] = field(default_factory=dict)  # Further weights in the model's file.
    untrained: set[str] = field(default_factory=set)  # Weights that the file marks as such.
    needs_passes: bool = False  # Paddle's passes delete one of its ops, or put one in test mode.


def statements(block: Block) -> Iterator[Statement]:
    """All statements of a block, including those inside its branches and loops."""
    for statement in block:
        yield statement
        if isinstance(statement, If):
            yield from statements(statement.then + statement.otherwise)
        elif isinstance(statement, While):
            yield from statements(statement.body)


def copied(block: Block) -> Block:
    """A block with statements and calls of its own, on the same slots."""

    def copy(statement: Statement) -> Statement:
        match statement:
            case Ops(calls):
                return Ops([replace(call) for call in calls])
            case Plain(call):
                return Plain(replace(call))
            case If(condition, then, otherwise):
                return If(condition, copied(then), copied(otherwise))
            case While(_, body):
                return replace(statement, body=copied(body))
        return replace(statement)

    return [*map(copy, block)]


def assignments_in(block: Block) -> Iterator[Slot]:
    """The slot of each assignment in a block."""
    yield from (slot for call in calls_in(block) for slot in call.results if slot)
    for each in statements(block):
        yield from each.targets if isinstance(each, Move) else ()


def calls_in(block: Block) -> Iterator[OpCall]:
    for each in statements(block):
        if isinstance(each, Ops):
            yield from each.calls
        elif isinstance(each, Plain):
            yield each.call


def read_first(calls: Sequence[OpCall]) -> list[Slot]:
    """The slots that the calls read before they set them."""
    found: dict[Slot, None] = {}
    made: set[Slot | None] = set()
    for call in calls:
        found.update((slot, None) for slot in call.reads if slot not in made)
        made.update(call.results)
    return list(found)
