"""Deferred values: numbers that are read from tensors after the graph, and what is made of them.

    total += loss.item()          the graph goes on, and also returns `loss`
    log.append(f"{total:.3f}")    after it:  v0 = loss.item(); v1 = total + v0; v2 = format(v1, ...)

If the trace needs such a value, as for a branch, the graph breaks where the number was read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import paddle

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break, Reason
from sotjit.graph.ir import Var
from sotjit.graph.schema import Writes
from sotjit.paddle_compat.tensors import only_element
from sotjit.values import containers
from sotjit.values.base import Constant, Emitter, Opaque, Value
from sotjit.values.tensors import Tensor

_CLASSES = {"bool": bool, "int32": int, "int64": int, "float32": float, "float64": float}


def holds_one_number(tensor: Tensor) -> bool:
    """Whether a tensor has one element in every call, which `item()` gives without a conversion."""
    return all(size == 1 for size in tensor.shape) and tensor.var.meta.dtype in _CLASSES


def element_of(out: Emitter, var: Var) -> str:
    """The Python expression for the number in a graph output that has one element."""
    name = out.number(var)
    read = f"{out(only_element)}({name}).item()"
    return f"({read} if type({name}) is {out(paddle.Tensor)} else {name})"


class LateRead:
    """A read of a tensor's data that the fragment puts off until after the graph."""

    def __init__(self, tensor: Tensor) -> None:
        builder = tensor.heap.builder
        self.tensor, self.position = tensor, len(builder.nodes)
        self.memory = builder.alias_sets[tensor.var]

    @property
    def is_of_input(self) -> bool:
        """Whether a later side effect could change the data, as `clear_grad` does."""
        return self.memory.base in self.tensor.heap.inputs

    def may_be_overwritten(self) -> bool:
        builder, inputs = self.tensor.heap.builder, self.tensor.heap.inputs
        later = (x for x in builder.nodes[self.position :] if x.op.writes is not Writes.FLAG)
        written = {builder.alias_sets[var] for node in later for var in node.writes}
        if self.is_of_input:  # Any two inputs may overlap.
            return any(memory.base in inputs for memory in written)
        return self.memory in written


class Deferred(Opaque):
    """A symbolic bool, int, float or str that the fragment computes after its graph."""


class DeferredItem(Deferred):
    """The symbolic result of `tensor.item()`. `subject` names the call in a graph break."""

    def __init__(self, tensor: Tensor, subject: str) -> None:
        cls = _CLASSES[tensor.var.meta.dtype]
        super().__init__(cls, tensor.heap.origin(), graph_breaks.NUMBER_USED, subject)
        self.read, self.subject = LateRead(tensor), subject

    def break_for(self, reason: Reason) -> Break:
        return Break(reason, self.subject, self.needed.origin)

    def reconstruct(self, out: Emitter) -> str:
        if self.read.may_be_overwritten():
            raise self.break_for(graph_breaks.NUMBER_OVERWRITTEN)
        if (tensor := self.read.tensor).source:
            return out.define(self, "{}({}).item()", only_element, tensor)
        return out.define(self, element_of(out, tensor.var))


class DeferredSize(Deferred):
    """A number that depends on a data size, as the argument of a `DeferredCall`."""

    def __init__(self, number: Constant) -> None:
        heap, self.number = number.heap, number
        super().__init__(number.cls, heap.origin(), heap.shapes.reason_for_size)

    def reconstruct(self, out: Emitter) -> str:
        return out(self.number)


class DeferredCall(Deferred):
    """The symbolic result of a pure function that cannot raise, on some deferred arguments.

    If it is an int, `largest` bounds its magnitude.
    """

    def __init__(
        self,
        cls: type,
        function: Callable[..., Any],
        args: Sequence[Value],
        kwargs: Mapping[str, Value],
        largest: int,
    ) -> None:
        self.cls, self.function, self.args, self.kwargs = cls, function, args, kwargs
        self.operands, self.largest = list(deferred_in([*args, *kwargs.values()])), largest
        self.needed = first_break(self.operands)

    def reconstruct(self, out: Emitter) -> str:
        # A running total is a long chain, which would overflow the stack if this recursed.
        waiting = [self]
        while waiting:
            calls = (x for x in waiting[-1].operands if isinstance(x, DeferredCall))
            if missing := [x for x in calls if x not in out.names]:
                waiting += missing
            elif (ready := waiting.pop()) not in out.names:
                ready._define(out)
        return out.names[self]

    def _define(self, out: Emitter) -> None:
        keywords = (part for pair in self.kwargs.items() for part in pair)
        form = "{}(" + "{}, " * len(self.args) + "**{{{}: {}}}, " * len(self.kwargs) + ")"
        out.define(self, form, self.function, *self.args, *keywords)


def deferred_in(values: Iterable[Value]) -> Iterator[Deferred]:
    """The deferred values among these, and inside those that are tuples made by the trace."""
    for value in values:
        if isinstance(value, Deferred):
            yield value
        elif isinstance(value, containers.Sequence) and value.cls is tuple and not value.source:
            yield from deferred_in(value.items)


def first_break(values: Iterable[Deferred]) -> Break:
    """The graph break at the earliest of the reads that the values come from."""
    breaks = (x.needed for x in values)
    return min(breaks, key=lambda x: x.origin.instruction_count if x.origin else 0)
