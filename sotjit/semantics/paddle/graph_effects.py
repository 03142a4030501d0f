"""Tracks a graph's writes to its inputs and its random draws, and plans their rollback."""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator

import paddle

from sotjit.cpython._objects import MISSING
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break, Origin
from sotjit.graph import sizes
from sotjit.graph.aliases import AliasSet
from sotjit.graph.ir import Node, Var
from sotjit.graph.ops.indexing import keys_of
from sotjit.graph.schema import View, Writes
from sotjit.guards.checks import Claim
from sotjit.guards.sources import Call
from sotjit.paddle_compat.tensors import byte_offset
from sotjit.values.heap import Heap
from sotjit.values.tensors import Tensor

MAX_UNDO = 1 << 16  # The most elements of an input that are copied to undo a write.


@dataclasses.dataclass(frozen=True)
class Undo:
    """What a rollback must restore: the inputs that were written, and the random state."""

    written: tuple[Tensor, ...] = ()
    uses_rng: bool = False
    possible: bool = True
    flagged: tuple[Tensor, ...] = ()  # The inputs whose `stop_gradient` was set.

    @property
    def restores(self) -> bool:
        return bool(self.written or self.flagged or self.uses_rng)


class _Reads:
    """Tracks which parts of the graph's inputs have been read.

    A part is named by the constant indices that select it, such as (0, 2) for `cache[0][2]`.
    """

    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        # Each view's part, and whether the view covers all of it.
        self.parts: dict[Var, tuple[tuple[int, ...], bool]] = {}
        self.read: dict[AliasSet, set[tuple[int, ...]]] = {}

    def note(self, node: Node) -> bool:
        """Record a node's reads, and return whether it only overwrites parts that nothing has read.

        Such a write needs no rollback, as the eager rerun writes the same values.
        """
        alias_sets, inputs, keys = self.heap.builder.alias_sets, node.inputs, keys_of(node)
        overwrites = node.op.inplace_update == "over" and bool(node.writes)
        is_view = bool(keys) and len(inputs) == 1 and not node.writes and node.op.view
        for var in inputs[bool(overwrites or is_view or node.op.reads_shape_only) :]:
            if (memory := alias_sets[var]).base in self.heap.inputs:
                self.read.setdefault(memory, set()).add(self._part(var)[0])
        if not (overwrites or is_view) or not (result := node.outputs[0]):
            return False
        part, is_all = before = self._part(inputs[0])
        numbers = tuple(itertools.takewhile(lambda k: type(k) is int and k >= 0, keys))
        part += numbers if is_all else ()
        self.parts[result] = before if overwrites else (part, is_all and len(numbers) == len(keys))
        read = self.read.get(alias_sets[inputs[0]], ())
        return overwrites and all(any(map(operator.ne, part, other)) for other in read)

    def _part(self, var: Var) -> tuple[tuple[int, ...], bool]:
        return self.parts.get(var, ((), var in self.heap.inputs))


class Effects:
    """Tracks the side effects of a graph's nodes, and what a rollback would have to restore.

    `in_order` says that the backend never makes a write that comes after a failing node.
    """

    def __init__(self, heap: Heap, in_order: bool) -> None:
        self.heap, self.reads = heap, _Reads(heap) if in_order else None
        self.undo_all = Undo()  # What would undo all the nodes so far.
        self.undo: Undo | None = None  # The same, up to the last node that may fail.
        self.impure_prefix = 0  # The number of nodes up to the last one with a side effect.
        self._origins: list[Origin] = []
        # The inputs that were overwritten with no copy kept, and those that were read by then.
        self._overwritten: dict[Var, None] = {}
        self._read_before = 0
        # For nodes that may fail: the break to raise, and the two fields above at the last such
        # node.
        self._at_risk: tuple[Break, list[Var], int] | None = None
        # The inputs whose elements a guard reads, with the break to raise if that is unsafe, and
        # the inputs that the graph has written before the last of those reads.
        self._guarded: dict[Tensor, Break] = {}
        self._written_by_then: list[Tensor] = []

    @property
    def is_pure(self) -> bool:
        """Whether the graph writes no input and draws no random number, so it can be discarded."""
        return not self.impure_prefix

    @property
    def origins(self) -> list[Origin]:
        """For each node, the origin at which the trace could stop before it."""
        missing = len(self.heap.builder.nodes) - len(self._origins)
        return self._origins + self._origins[-1:] * missing

    def note(self, node: Node, tensors: dict[Var, Tensor]) -> None:
        """Record the side effects of the node that was just added.

        `tensors` maps the node's input variables to their symbolic tensors. It breaks the graph if
        the node may fail after a write that cannot be undone.
        """
        heap, count = self.heap, len(self.heap.builder.nodes)
        self._origins += self._origins[-1:] * (count - 1 - len(self._origins)) + [heap.origin()]
        self.impure_prefix = count if node.random else self.impure_prefix
        written, uses_rng, possible = (
            self.undo_all.written,
            self.undo_all.uses_rng,
            self.undo_all.possible,
        )
        if node.fallible and not possible:
            raise Break(graph_breaks.IRREVERSIBLE, node.name)
        if node.fallible and self._overwritten:
            reason = dataclasses.replace(graph_breaks.IRREVERSIBLE, is_forced=True)
            first = self._at_risk[0] if self._at_risk else Break(reason, node.name, heap.origin())
            self._at_risk = first, [*self._overwritten], self._read_before
        flagged = self.undo_all.flagged
        is_repeatable = self.reads and self.reads.note(node)
        for var in node.writes:
            memory, after = self.heap.builder.alias_sets[var], tensors[var].var.meta
            owner = self.heap.inputs.get(memory.base)
            if memory.base in self.heap.widened:
                raise Break(graph_breaks.UNSUPPORTED, f"{node.name} on a half parameter")
            reshaped = [*map(sizes.hint, after.shape)] != [*map(sizes.hint, var.meta.shape)]
            if reshaped or after.dtype != var.meta.dtype:
                if owner is tensors[var] or any(x.op.view is View.ALIAS for x in memory.views):
                    raise Break(
                        graph_breaks.UNSUPPORTED, f"{node.name} on a tensor that others share"
                    )
            # A flag belongs to the object, and not to its memory.
            if owner and (node.op.writes is not Writes.FLAG or owner is tensors[var]):
                self.heap.unaliased[owner], self.impure_prefix = None, count
                if node.op.writes is Writes.FLAG:
                    flagged += (owner,) * (owner not in flagged)
                    continue
                small = math.prod(map(sizes.hint, owner.shape)) <= MAX_UNDO
                recorded = node.grad_enabled and not after.stop_gradient
                if self.reads and is_repeatable and not recorded:
                    self._overwritten[memory.base], self._read_before = None, len(self.reads.read)
                    continue
                possible &= small and not recorded
                written += (owner,) if possible and owner not in written else ()
        if node.writes or node.random:
            self.undo_all = Undo(written, uses_rng or node.random, possible, flagged)
        if node.fallible:
            self.undo = dataclasses.replace(self.undo_all, possible=True)
        elif node.random and self.undo:  # A backend may move the draw ahead of a node that fails.
            self.undo = dataclasses.replace(self.undo, uses_rng=True)

    def require_no_half_views(self, outputs: list[Var]) -> None:
        """Break where a view would show that a half parameter is traced as a float32 copy."""
        builder, widened = self.heap.builder, self.heap.widened
        if not widened:
            return
        bitcasts = (x.inputs[0] for x in builder.nodes if x.name == "view_dtype")
        for memory in (builder.alias_sets[var] for var in (*bitcasts, *outputs)):
            if memory.base in widened and memory.views:
                origin = self.origins[builder.nodes.index(memory.views[0])]
                raise Break(graph_breaks.UNSUPPORTED, "a view of a half parameter", origin)

    def truncate(self, count: int) -> None:
        """Forget the positions of all but the first `count` nodes."""
        del self._origins[count:]
        self.impure_prefix = min(self.impure_prefix, count)

    def begin_at(self, origin: Origin) -> None:
        """Set the origin of the newest node, which stands for instructions from there on."""
        self._origins[-1] = origin

    def read_by_guard(self, tensor: Tensor) -> None:
        """A guard will read an input's elements before the graph, in place of a read here."""
        heap = self.heap
        written = [x for var, x in heap.inputs.items() if heap.builder.alias_sets[var].is_written]
        cause = Break(graph_breaks.BRANCH, origin=heap.origin())
        if tensor in written:
            raise cause
        self._guarded.setdefault(tensor, cause)
        self._written_by_then = written

    def require_own_memory(self) -> None:
        """Guard, once the trace ends, that inputs do not alias where the trace has counted on that.

        Those that were overwritten with no copy alias none that was read, and those that guards
        read alias none that was written.
        """
        if self._at_risk and self.reads:
            cause, written, count = self._at_risk
            read = [memory.base for memory in self.reads.read][:count]
            inputs = self.heap.inputs
            self._require_apart([inputs[x] for x in written], [inputs[x] for x in read], cause)
        if self._written_by_then:
            self._require_apart(
                [*self._guarded], self._written_by_then, next(iter(self._guarded.values()))
            )

    def _require_apart(self, first: list[Tensor], others: list[Tensor], cause: Break) -> None:
        inputs = dict.fromkeys([*first, *others])
        tensors = [x for x in inputs if x.real is not MISSING and 0 not in x.real.shape]
        count = sum(x in tensors for x in first)
        if _overlap(count, *(x.real for x in tensors)):
            raise cause
        if count and len(tensors) > 1:
            test = Call(_overlap, (count, *(x.source for x in tensors)))
            self.heap.guards.require(Claim(tensors[0].source, "has its own memory", test, False))


def _overlap(written: int, *tensors: paddle.Tensor) -> bool:
    """Whether any of the first `written` tensors may share memory with another of the tensors."""
    starts = [*map(paddle.Tensor.data_ptr, tensors)]
    if len({*map(operator.sub, starts, map(byte_offset, tensors))}) == len(tensors):
        return False
    reach = written_reach = 0
    for start, at in sorted(zip(starts, itertools.count())):
        if start < (reach if at < written else written_reach):
            return True
        x = tensors[at]
        last = sum((size - 1) * abs(stride) for size, stride in zip(x.shape, x.strides))
        reach = max(reach, end := start + (last + 1) * x.element_size())
        written_reach = max(written_reach, end if at < written else 0)
    return False
