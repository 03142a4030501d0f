"""What the exporter needs of a model, whether that is saved or is Python code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from sotjit.config import Options
from sotjit.exporting.size_tensors import Elements
from sotjit.graph.assumptions import Assumptions
from sotjit.graph.ir import Node
from sotjit.saved.donation import InPlace
from sotjit.saved.fragments import ProgramSite
from sotjit.saved.program import Ops, Program, Slot
from sotjit.saved.tracing import Trace, TraceInput


class Traced(NamedTuple):
    """The trace of a site's first op calls."""

    plain: Trace
    contents: Mapping[Slot, Elements]  # Of the small results that follow from the symbols alone.
    in_place: tuple[Trace, InPlace] | None = None  # The same, updating a loop's state in place.
    pinned_by: str | None = None  # The first op or line that holds for only one value of a size.


def pins_a_size(assumptions: Assumptions) -> bool:
    """Whether some size is assumed to have one value, other than a 1 that broadcasts."""
    known = assumptions.equalities.items()
    return any(x.op == "symbol" and x.low >= 0 and type(n) is int and n > 1 for x, n in known)


class Untraceable(Exception):
    """A site has no trace for the sizes that meet `conditions`.

    If they are `is_invalid`, Paddle refuses them too. Otherwise the model needs Python there.
    """

    is_transient = False  # The cause, such as a first import, goes once the code has run.

    def __init__(self, reason: str, conditions: str, is_invalid: bool) -> None:
        super().__init__(reason)
        self.conditions, self.is_invalid = conditions, is_invalid


class Source(Protocol):
    """A program whose runs of ops can be traced. Tracing may add to its slots and weights."""

    name: str
    options: Options
    program: Program
    weights: list[Any]  # For each slot, its tensor if it is a weight, or else None.
    unused_inputs: set[str]
    has_integer_weights: bool

    def trace(
        self, ops: Ops, site: ProgramSite, operands: Sequence[TraceInput], values: Sequence[Any]
    ) -> Traced:
        """Trace from a site, with the tensors of its `operands` in `values`."""

    def describe(self, node: Node) -> str:
        """The op and its place, for a message."""
