"""Follows what a graph's nodes change outside it, and whether that can be undone if one fails."""

from __future__ import annotations

import dataclasses
import math

from sotjit.graph import sizes
from sotjit.graph.ir import Node, Var
from sotjit.graph.records import View, Writes
from sotjit.steering import breaks
from sotjit.steering.breaks import Break
from sotjit.values.heap import Heap
from sotjit.values.tensors import Tensor

MAX_UNDO = 1 << 16  # The most elements of an input that are copied to undo a write.


@dataclasses.dataclass(frozen=True)
class Undo:
    """What to restore before CPython repeats the work of a graph that failed."""

    written: tuple[Tensor, ...] = ()
    drew: bool = False
    possible: bool = True


class Effects:
    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self.so_far = Undo()
        self.undo: Undo | None = None  # Of the nodes up to the last one that may fail.

    def note(self, node: Node, tensors: dict[Var, Tensor]) -> None:
        """`tensors` are the node's operands, by the names that they had before it."""
        written, drew, possible = self.so_far.written, self.so_far.drew, self.so_far.possible
        if node.fallible and not possible:
            raise Break(breaks.IRREVERSIBLE, node.name)
        for var in node.writes:
            memory, after = self.heap.builder.memories[var], tensors[var].var.meta
            owner = self.heap.inputs.get(memory.base)
            reshaped = [*map(sizes.hint, after.shape)] != [*map(sizes.hint, var.meta.shape)]
            if reshaped or after.dtype != var.meta.dtype:
                if owner is tensors[var] or any(x.op.view is View.ALIAS for x in memory.views):
                    raise Break(breaks.UNSUPPORTED, f"{node.name} on a tensor that others share")
            if owner:
                self.heap.unaliased[owner] = None
                small = math.prod(map(sizes.hint, owner.shape)) <= MAX_UNDO
                recorded = node.grad_enabled and not after.stop_gradient
                possible &= small and not recorded and node.op.writes is not Writes.FLAG
                written += (owner,) if possible and owner not in written else ()
        self.so_far = Undo(written, drew or node.random, possible)
        if node.fallible:
            self.undo = dataclasses.replace(self.so_far, possible=True)
