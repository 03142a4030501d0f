"""Joins the fragments of a `while` statement into one executable, for all sizes.

The executable is a program for the register machine (`codegen/machine.py`), with a register for
each slot. It does what the engine would do, and calls the same code, so it gives the same bits.
Wherever it has no fragment for the values that it meets, it takes a *side exit*, and Python
finishes that turn.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from sotjit.backends.native.callable_graph import in_order
from sotjit.backends.native.codegen.machine import (
    Application,
    Integer,
    Label,
    Layout,
    MachineWriter,
    Operation,
    Pattern,
)
from sotjit.backends.native.runtime.loader import load
from sotjit.backends.native.runtime.registers import TYPES, RegisterFile, Report
from sotjit.backends.native.schedule.layout import Buffer
from sotjit.backends.native.target import Target
from sotjit.graph import sizes
from sotjit.graph.ops import suppression
from sotjit.paddle_compat import versions
from sotjit.saved import tensor_arrays
from sotjit.saved.donation import InPlace, is_exclusive
from sotjit.saved.fragment_calls import FragmentCalls, GuardedCall
from sotjit.saved.fragments import ProgramFragment, ProgramSite
from sotjit.saved.legacy import lod
from sotjit.saved.program import Block, If, Move, OpCall, Ops, Plain, Program, Slot, While
from sotjit.saved.tracing import symbol_name

Sites: TypeAlias = Mapping[tuple[Ops, int], ProgramSite]
_Calls: TypeAlias = Mapping[ProgramFragment, FragmentCalls]

_ON_ARRAYS: dict[Any, Operation] = {  # These take an array and up to two integers.
    tensor_arrays.array_length: Operation.ARRAY_LENGTH,
    tensor_arrays.array_read: Operation.ARRAY_READ,
    tensor_arrays.slice_array_dense: Operation.ARRAY_READ,
    tensor_arrays.slice_array: Operation.ARRAY_SLICE,
    tensor_arrays.array_without: Operation.ARRAY_WITHOUT,
    tensor_arrays.array_to_tensor: Operation.ARRAY_JOIN,
    tensor_arrays.array_sizes: Operation.ARRAY_SIZES,
}
_UNREAD = Buffer("input", 1, "uint8")


class Rest(NamedTuple):
    """What is left of a turn: the calls of `ops` from `at` on, and then `block`."""

    block: Block
    ops: Ops | None = None
    at: int = 0


class AssembledLoop:
    """A loop's executable, made from the fragments that its sites have now."""

    def __init__(
        self, loop: While, program: Program, sites: Sites, calls: _Calls, target: Target
    ) -> None:
        assembler = Assembler(program, sites, calls)
        assembler.add_loop(loop, [], end := Label(), Rest([]))
        assembler.writer.place(end)
        self.end = assembler.add_exit(Rest([]))
        self.exits, self.slots = assembler.exits, [*assembler.registers]
        self.results = [slot in loop.live_after for slot in self.slots]
        self.operands = assembler.operands
        self.function = load(assembler.writer.finish(target))

    def run(self, values: list[Any]) -> Report | None:
        """Run from the loop's head to an exit. Returns None, having done nothing, if it cannot."""
        if (arguments := self.operands(values)) is None:
            return None
        donated = [k for k, slot in enumerate(self.slots) if is_exclusive(values, slot)]
        with RegisterFile([values[slot.number] for slot in self.slots], donated) as registers:
            self.function(registers.operand, *arguments)
            for slot in self.slots:
                values[slot.number] = None
            has_ended = registers.report.exit == self.end
            wanted = self.results if has_ended else [True] * len(self.slots)
            for slot, value in zip(self.slots, registers.take(wanted)):
                values[slot.number] = value
            return registers.report


class Assembler:
    """Writes the instructions of statements. `after` is always the rest of the outermost turn."""

    def __init__(self, program: Program, sites: Sites, calls: _Calls) -> None:
        self.sites, self.calls, self.writer = sites, calls, MachineWriter()
        self.weight_slots = set(program.weights.values())
        self.registers: dict[Slot, int] = {}
        self.weights: dict[Slot, Buffer] = {}
        self.derived: dict[FragmentCalls, list[Buffer]] = {}
        self.exits: list[Rest] = []
        self.unassembled: list[OpCall] = []  # The plain calls that always take a side exit.

    def operands(self, values: Sequence[Any]) -> list[Any] | None:
        """What the executable takes after its registers, or None if weights cannot be folded."""
        given = {buffer: values[slot.number] for slot, buffer in self.weights.items()}
        for calls, buffers in self.derived.items():
            if (derived := calls.derived_inputs(values)) is None:
                return None
            given.update(zip(buffers, in_order(derived)))
        # An input that is None is not read, but the runner wants an address.
        return [(0, None) if given.get(x) is None else given[x] for x in self.writer.inputs]

    def add_exit(self, rest: Rest) -> int:
        self.writer.exit(len(self.exits))
        self.exits.append(rest)
        return len(self.exits) - 1

    def add_loop(self, loop: While, after: Block, end: Label, undecided: Rest) -> None:
        """`after` follows each turn, and `undecided` is for a condition that is not one bool."""
        self.writer.place(head := Label())
        self.writer.branch(self._register(loop.condition), body := Label(), end)
        self.add_exit(undecided)
        self.add_block(body, loop.body, after, head)

    def add_block(self, start: Label, block: Block, after: Block, then: Label) -> None:
        self.writer.place(start)
        for at, statement in enumerate(block):
            end, later, whole = Label(), block[at + 1 :] + after, Rest(block[at:] + after)
            match statement:
                case Ops():
                    self._add_ops(statement, later, end)
                case Move(targets, sources, dead):
                    numbers = self.registers_of
                    self.writer.move(numbers(targets), numbers(sources), numbers(dead), end)
                case Plain(call):
                    self.add_plain(call, end)
                    self.add_exit(whole)
                case If(condition, first, second):
                    self.writer.branch(self._register(condition), yes := Label(), no := Label())
                    self.add_exit(whole)
                    self.add_block(yes, first, later, end)
                    self.add_block(no, second, later, end)
                case While():
                    self.add_loop(statement, whole.block, end, whole)
            self.writer.place(end)
        self.writer.jump(then)

    def add_plain(self, call: OpCall, end: Label) -> None:
        writer, register, result = self.writer, self._register, call.results[0]
        match call.target, call.args:
            case tensor_arrays.check, [Slot() as flag]:
                writer.branch(register(flag), end, failed := Label())
                writer.place(failed)
            case target, [Slot() as array] if target is tuple and result:
                writer.move([register(result)], [register(array)], [], end)
            case suppression.first_rows, [Slot() as padded, Slot() as total] if result:
                writer.first_rows(register(result), register(padded), register(total), end)
            case lod.with_lod_of, [_, Slot() as tensor] if result:  # A register has no LoD.
                writer.move([register(result)], [register(tensor)], [], end)
            case lod.detections, [found, _, Slot() as has_any, nothing] if result:
                writer.branch(register(has_any), yes := Label(), no := Label())
                writer.jump(undecided := Label())
                for label, source in (yes, found), (no, nothing):
                    writer.place(label)
                    writer.move([register(result)], [register(source)], [], end)
                writer.place(undecided)
            case tensor_arrays.create_array, _ if result:
                writer.new_array(register(result), [], end)
            case tensor_arrays.array_write, [array, x, position] if array == result:
                self._access(Operation.ARRAY_WRITE, array, x, [position], end)
            case tensor_arrays.array_read, [list(items), at] if result and result not in call.reads:
                writer.new_array(register(result), self.registers_of(items), gathered := Label())
                writer.place(gathered)
                self._access(Operation.ARRAY_READ, result, result, [at], end)
            case target, [Slot() as array, *integers] if target in _ON_ARRAYS and result:
                self._access(_ON_ARRAYS[target], array, result, integers, end)
            case tensor_arrays.array_length | tensor_arrays.array_sizes, _:  # Its result is unused.
                writer.jump(end)
            case _:
                self.unassembled.append(call)

    def _access(
        self, operation: Operation, array: Slot, other: Slot, numbers: Sequence[Any], end: Label
    ) -> None:
        items = (x[0] if isinstance(x, list) else x for x in numbers)
        integers = [
            Integer(self._register(x)) if isinstance(x, Slot) else Integer(number=int(x))
            for x in items
        ]
        operands = self._register(array), self._register(other)
        self.writer.access_array(operation, *operands, integers, end)

    def _add_ops(self, ops: Ops, after: Block, end: Label) -> None:
        """Each site tries its fragments in turn. One that ends early goes on at a later site."""
        starts = {0: Label(), len(ops.calls): end}
        for at in filter(starts.__contains__, range(len(ops.calls))):
            self.writer.place(starts[at])
            site = self.sites.get((ops, at))
            # As in the engine, a fragment for a declared size comes before one for any size.
            keys: list[Any] = sorted(site.fragments if site else (), key=open_sizes)
            for key in keys:
                assert site
                for calls in filter(None, map(self.calls.get, site.fragments[key])):
                    if calls.native and all(versions.name_of(x) in TYPES for x, _ in key):
                        then = starts.setdefault(at + calls.fragment.length, Label())
                        self.writer.apply(self._application(key, calls, calls.native), then)
            self.add_exit(Rest(after, ops, at))

    def _application(self, key: Any, calls: FragmentCalls, native: GuardedCall) -> Application:
        fragment, register = calls.fragment, self._register
        donations, aliases = fragment.in_place or InPlace()
        patterns = [
            Pattern(register(x.slot), versions.name_of(dtype), x.shape, x.contents or ())
            for dtype, x in key
        ]
        assert fragment.callable
        inputs: list[int | Buffer] = []
        layouts = {x.slot: Layout(register(x.slot), x.axis, x.is_written) for x in donations}
        for slot, var in zip(map(Slot, fragment.inputs), fragment.callable.graph.inputs):
            if slot in self.weight_slots:
                weight = Buffer("input", sizes.product(var.meta.shape), var.meta.dtype)
                inputs.append(self.weights.setdefault(slot, weight))
            else:
                inputs.append(layouts.setdefault(slot, Layout(register(slot))).register)
        blocks = [Buffer("input", 1, "uint8") for _ in range(calls.derived_count)]
        inputs += self.derived.setdefault(calls, blocks)
        unused = native.body.executable.signature.unused  # Such as a weight with a packed form.
        inputs = [_UNREAD if k in unused else x for k, x in enumerate(inputs)]
        return Application(
            patterns,
            [*layouts.values()],
            {symbol_name(k): k for k in range(open_sizes(key) + len(donations))},
            *native,
            inputs,
            self.registers_of(map(Slot, fragment.outputs)),
            [(register(x.slot), register(donations[x.donation].slot)) for x in aliases],
            self.registers_of(map(Slot, fragment.released)),
        )

    def _register(self, slot: Slot) -> int:
        return self.registers.setdefault(slot, len(self.registers))

    def registers_of(self, slots: Iterable[Slot]) -> Sequence[int]:
        return [*map(self._register, slots)]


def open_sizes(key: Any) -> int:
    """How many symbols a site has under this key."""
    return sum([*itertools.chain(x.shape, x.contents or ())].count(None) for _, x in key)
