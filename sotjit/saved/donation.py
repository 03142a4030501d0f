"""Traces the ops of a loop again, so that they update its state in place instead of copying it.

    table = set_value(table, row, step)          table[step] = row

    keys = concat([keys, key], axis=1)           buffer[:, n : n + 1] = key
    scores = matmul(query, keys)                 scores = matmul(query, buffer[:, : n + 1])

The fragment's caller *donates* such an input: it passes memory that nothing else uses, and for a
growing tensor it leaves room along the axis. The register machine keeps that memory from turn to
turn. Python makes a copy for each call, unless the tensor needs no room and is in just one slot.
"""

from __future__ import annotations

import dataclasses
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import paddle

from sotjit.graph import sizes
from sotjit.graph.dtypes import STORED
from sotjit.graph.eager_probe import meta_of
from sotjit.graph.ops import registry
from sotjit.graph.ops.shape_env import replaced
from sotjit.graph.ops.updates import first_part, write_part
from sotjit.graph.result_inference import TensorHandle
from sotjit.graph.sizes import Size, Sym
from sotjit.paddle_compat import fields
from sotjit.paddle_compat.ops import c_ops
from sotjit.saved import tracing
from sotjit.saved.program import Move, OpCall, Program, Slot, While, calls_in, statements
from sotjit.saved.tracing import ProgramTracer, Trace, TraceInput, TraceSetting

_CPU = paddle.CPUPlace()


class Donation(NamedTuple):
    """An input that a fragment takes as a buffer. With an `axis`, that has room for `length`."""

    slot: Slot
    axis: int | None
    length: Size
    is_written: bool


class Alias(NamedTuple):
    """A result that lies in the buffer of a donation, in its first `length` along any axis."""

    slot: Slot
    donation: int
    length: Size


class InPlace(NamedTuple):
    """A fragment's donations. Their capacities are its symbols after those of its site."""

    donations: Sequence[Donation] = ()
    aliases: Sequence[Alias] = ()

    def donate(self, values: list[Any], numbers: Sequence[int]) -> tuple[list[Any], list[int]]:
        """Copies of the slots' `values` and the site's `numbers`, for a call from Python."""
        free = [is_exclusive(values, x.slot) for x in self.donations]
        values, numbers, symbols = [*values], [*numbers], _symbols(numbers)
        for (slot, axis, length, is_written), is_free in zip(self.donations, free):
            numbers.append(capacity := max(sizes.substitute(length, symbols), 1))
            x = values[slot.number]
            if axis is not None and capacity > x.shape[axis]:
                values[slot.number] = _padded(x, axis, capacity)
            elif is_written and not is_free:
                values[slot.number] = c_ops.assign(x)
        return values, numbers

    def results(self, donated: Sequence[Any], numbers: Sequence[int]) -> dict[Slot, Any]:
        """The tensor of each alias, after a call on what `donate` returned."""
        symbols, found = _symbols(numbers), {}
        for slot, number, length in self.aliases:
            source, axis, *_ = self.donations[number]
            found[slot] = x = donated[source.number]
            if axis is not None and (stop := sizes.substitute(length, symbols)) < x.shape[axis]:
                found[slot] = first_part(x, axis, stop)
        return found


def is_exclusive(values: Sequence[Any], slot: Slot) -> bool:
    """Whether a slot has a dense tensor whose memory nothing else can see.

    A model's inputs and weights never are, as it keeps them during a call.
    """
    if sys.getrefcount(values[slot.number]) > 2 or not fields.deciding_words():
        return False
    x = values[slot.number]
    is_dense = isinstance(x, paddle.Tensor) and 0 not in x.shape and x.is_contiguous()
    return is_dense and fields.has_memory_to_itself(x)


def _symbols(numbers: Sequence[int]) -> dict[Sym, int]:
    return {sizes.symbol(tracing.symbol_name(k), n): n for k, n in enumerate(numbers)}


def _padded(x: paddle.Tensor, axis: int, capacity: int) -> paddle.Tensor:
    shape = replaced(tuple(x.shape), axis, capacity - x.shape[axis])
    return c_ops.concat([x, c_ops.full([*shape], 0, x.dtype, _CPU)], axis)


def growing_slots(program: Program) -> dict[Slot, int]:
    """The axis of each slot on a cycle of moves and of concatenations at its end."""
    found: dict[Slot, int] = {}
    for loop in (each for each in statements(program.body) if isinstance(each, While)):
        moves = (each for each in statements(loop.body) if isinstance(each, Move))
        edges = [edge for move in moves for edge in zip(move.sources, move.targets)]
        calls = [x for x in calls_in(loop.body) if x.target is c_ops.assign or _appends(x)]
        edges += ((call.reads[0], result) for call in calls if (result := call.results[0]))
        backwards = [(target, source) for source, target in edges]
        for call in filter(_appends, calls):
            cycle = _reachable(call.results[0], edges) & _reachable(call.reads[0], backwards)
            if cycle.isdisjoint(program.sizing):
                found = dict.fromkeys(cycle, call.args[1]) | found
    return found


def _appends(call: OpCall) -> bool:
    return call.target is c_ops.concat and type(call.args[1]) is int and len(call.args[0]) > 1


def _overwrites(call: OpCall) -> bool:
    is_update = registry.schema_of(call.name).inplace_update and hasattr(c_ops, f"{call.name}_")
    return bool(is_update and isinstance(call.args[0], Slot) and call.results[0])


def _reachable(start: Any, edges: Sequence[tuple[Slot, Slot]]) -> set[Slot]:
    found = {start}
    while more := {target for source, target in edges if source in found} - found:
        found |= more
    return found


@dataclasses.dataclass(eq=False)
class _Buffer:
    """A donated input while it is traced. `length` is how much of its axis is filled."""

    slot: Slot
    handle: TensorHandle
    axis: int | None
    length: Size
    is_written: bool = False


class InPlaceTracer(ProgramTracer):
    """Traces the calls of the trace `plain` again. `plan` tells what it has donated."""

    def __init__(self, setting: TraceSetting, plain: Trace, growing: Mapping[Slot, int]) -> None:
        super().__init__(setting)
        self.plain, self.growing = plain, growing
        self.buffers: list[_Buffer] = []
        self.residents: dict[Slot, tuple[_Buffer, Size]] = {}  # Live slots, and their lengths.
        self.results: set[Slot] = set()
        self.overwritten: set[Slot] = set()

    def trace(self, calls: Sequence[OpCall], operands: Sequence[TraceInput]) -> Trace | None:
        """None if nothing can be donated."""
        calls = calls[: self.plain.length]
        for call in reversed(calls):
            is_renamed = call.target is c_ops.assign and call.results[0] in self.overwritten
            if _overwrites(call) or is_renamed:
                self.overwritten.add(call.reads[0])
        if not any(map(self._may_donate, operands)):
            return None
        found = self.trace_calls(calls, operands)
        is_eager = any(node.writes and not node.rule_applies for node in found.graph.nodes)
        return None if is_eager or found.length < len(calls) else found

    def plan(self) -> InPlace:
        simplify = self.assumptions.simplify
        return InPlace(
            [Donation(x.slot, x.axis, simplify(x.length), x.is_written) for x in self.buffers],
            [
                Alias(slot, self.buffers.index(buffer), simplify(length))
                for slot, (buffer, length) in self.residents.items()
                if slot in self.results
            ],
        )

    def _may_donate(self, operand: TraceInput) -> bool:
        slot, contents = operand.slot, operand.contents
        if contents is not None or slot not in self.plain.inputs or slot in self.setting.weights:
            return False
        shape, dtype, *_ = meta_of(self.values[slot.number])
        if dtype not in STORED:
            return False
        if (axis := self.growing.get(slot)) is None:
            return slot in self.overwritten and 0 not in shape
        return -len(shape) <= axis < len(shape) and 0 not in replaced(shape, axis)

    def enter(self, operand: TraceInput) -> None:
        if not self._may_donate(operand):
            return super().enter(operand)
        slot, tensor = operand.slot, self.values[operand.slot.number]
        meta, axis = self.meta_for(operand), self.growing.get(slot)
        length: Size = 0
        if axis is not None:
            axis %= tensor.ndim
            length, capacity = meta.shape[axis], self._capacity(tensor, axis)
            meta = meta._replace(shape=replaced(meta.shape, axis, capacity))
            tensor = _padded(tensor, axis, capacity.hint)
        handle = self.builder.input(meta, tensor)
        self.inputs[handle.var] = slot
        self.buffers.append(_Buffer(slot, handle, axis, length))
        self.residents[slot] = self.buffers[-1], length

    def _capacity(self, tensor: paddle.Tensor, axis: int) -> Sym:
        """The next buffer's symbol. In the traced call it has room for any growing result."""
        outputs = zip(self.plain.outputs, self.plain.graph.outputs)
        shapes = [tensor.shape, *(x.meta.shape for slot, x in outputs if slot in self.growing)]
        longest = max(sizes.hint(x[axis]) or 0 for x in shapes if len(x) == tensor.ndim)
        name = tracing.symbol_name(self.plain.symbols + len(self.buffers))
        return sizes.symbol(name, longest + 1, low=1)

    def __getitem__(self, number: int) -> TensorHandle:
        """An input is read as a copy. That costs nothing, and its views outlive any write."""
        if Slot(number) not in self.residents:
            x = super().__getitem__(number)
            return self.emit(c_ops.assign, x) if x.var in self.inputs else x
        buffer, length = self.residents[Slot(number)]
        if buffer.axis is None:
            return self.emit(c_ops.assign, buffer.handle)
        return self.emit(first_part, buffer.handle, buffer.axis, length)

    def call(self, call: OpCall) -> list[TensorHandle]:
        resident = self.residents.get(call.reads[0]) if call.reads else None
        if resident and call.target is not c_ops.assign:
            resident = self._append(call, *resident) or self._overwrite(call, resident[0])
        handles = [] if resident else super().call(call)
        for slot in filter(None, (*call.dead, *call.results)):
            self.residents.pop(slot, None)
            if resident:
                self.made.pop(slot, None)
        if resident and (result := call.results[0]):
            self.residents[result] = resident
            self.results.add(result)
        return handles

    def _append(self, call: OpCall, buffer: _Buffer, length: Size) -> tuple[_Buffer, Size] | None:
        axis, (shape, dtype, *_) = buffer.axis, buffer.handle.var.meta
        if axis is None or not _appends(call) or call.args[1] not in (axis, axis - len(shape)):
            return None
        if length != buffer.length or call.results[0] not in self.growing:
            return None
        parts = [self[slot.number] for slot in call.args[0][1:]]
        for meta in (part.var.meta for part in parts):
            if (meta.dtype, len(meta.shape)) != (dtype, len(shape)) or {0, None} & {*meta.shape}:
                return None
            if not self.assumptions.same(replaced(meta.shape, axis), replaced(shape, axis)):
                return None
        stops = [*itertools.accumulate((x.var.meta.shape[axis] for x in parts), initial=length)]
        if sizes.hint(stops[-1]) >= sizes.hint(shape[axis]):
            return None
        for part, start in zip(parts, stops):
            self.emit(write_part, buffer.handle, part, axis, start)
        buffer.length, buffer.is_written = stops[-1], True
        return buffer, buffer.length

    def _overwrite(self, call: OpCall, buffer: _Buffer) -> tuple[_Buffer, Size] | None:
        users = {slot for slot, (each, _) in self.residents.items() if each is buffer}
        if buffer.axis is not None or not _overwrites(call) or users - {*call.dead, *call.results}:
            return None
        others = dataclasses.replace(call, args=call.args[1:]).arguments(self)
        self.emit(getattr(c_ops, f"{call.name}_"), buffer.handle, *others)
        buffer.is_written = True
        return buffer, 0
