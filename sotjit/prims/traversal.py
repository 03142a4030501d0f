"""Walks a graph of primitives in topological order, along a choice of edges."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Protocol, Self, TypeAlias, TypeVar

from sotjit.prims.primitives import Kind


class Walkable(Protocol):
    """What a walk needs of an `Expr`, whose module imports this one."""

    kind: Kind
    serial: int

    @property
    def args(self) -> Sequence[Self]: ...


Value = TypeVar("Value", bound=Walkable)
Edges: TypeAlias = Callable[[Value], Sequence[Value]]  # The arguments that a walk follows.

arguments: Edges = operator.attrgetter("args")


def data_arguments(value: Value) -> Sequence[Value]:
    """A value's arguments, leaving out those of a marker that only guide differentiation."""
    return value.args[:1] if value.kind is Kind.MARKER else value.args


def reachable(
    results: Iterable[Value], known: Container[Value] = (), edges: Edges[Value] = arguments
) -> list[Value]:
    """The `results` and all values that they are computed from, arguments first.

    The walk follows `edges`, and includes `known` values but does not go behind them.
    """
    seen, stack = set(), list(results)
    while stack:
        if (value := stack.pop()) not in seen:
            seen.add(value)
            if value not in known:
                stack += edges(value)
    return sorted(seen, key=operator.attrgetter("serial"))
