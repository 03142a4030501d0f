"""Writes a program's steps, with their operands' places, as an executable."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sotjit.backends.native import kernels
from sotjit.backends.native.codegen import calls
from sotjit.backends.native.codegen.labels import label
from sotjit.backends.native.codegen.memory_map import ARENA, MemoryMap
from sotjit.backends.native.executable.data import Executable, Module, Signature
from sotjit.backends.native.executable.descriptors import Address, Code, Table, Word, counted
from sotjit.backends.native.executable.formulas import Formulas
from sotjit.backends.native.executable.image import WordImage
from sotjit.backends.native.llvm import objects
from sotjit.backends.native.schedule import arena, donation, epilogues, tiling
from sotjit.backends.native.schedule.launches import KernelCall
from sotjit.backends.native.schedule.layout import Access, Buffer
from sotjit.backends.native.schedule.loops import Loop
from sotjit.backends.native.schedule.tiling import Chain
from sotjit.backends.native.target import Target
from sotjit.graph.sizes import Size, Sym
from sotjit.prims.build import ExprShape
from sotjit.prims.primitives import CHECK


@dataclass(frozen=True)
class BufferInterface:
    """What a program takes and gives.

    Each of `input_blocks` is one more input, after the others, that holds several buffers. So is
    each of `output_blocks` among the outputs. The `frozen` inputs never change. The outputs at the
    positions in `numbers` have one element, which is given as a Python number.
    """

    inputs: Sequence[Buffer]
    outputs: Sequence[tuple[Buffer, ExprShape]] = ()
    symbols: Sequence[Sym] = ()
    input_blocks: Sequence[Sequence[Buffer]] = ()
    output_blocks: Sequence[Sequence[Buffer]] = ()
    frozen: Collection[Buffer] = ()
    numbers: Collection[int] = ()


class LaunchKind(enum.IntEnum):
    """As in `runtime/launches.c`."""

    CHAIN = 0
    PLAN = 1
    CHECK = 2


class LaunchDescriptor(NamedTuple):
    """A step as the runner sees it."""

    label: str
    kind: LaunchKind
    descriptor: Address
    operands: Sequence[Access]
    scratch: Size = 0


class _Describer:
    """Describes steps to the runner, and collects the `packings` that they need run before."""

    def __init__(self, target: Target, frozen: Collection[Buffer]) -> None:
        self.target, self.frozen = target, frozen
        self.packings: dict[Buffer, LaunchDescriptor] = {}
        self._packed: dict[Hashable, Buffer] = {}
        self._plans: dict[Hashable, kernels.PlannedLaunch] = {}  # Layers of one shape share theirs.

    def describe(self, step: Chain | KernelCall) -> LaunchDescriptor:
        if isinstance(step, Chain):
            return LaunchDescriptor(
                label(step), LaunchKind.CHAIN, Table(step.describe()), step.operands
            )
        operands = calls.operands(step)
        if step.prim is CHECK:
            return LaunchDescriptor(label(step), LaunchKind.CHECK, None, operands)
        weight = calls.frozen_weight(step, self.frozen)
        key = calls.geometry(step), weight is not None
        if key not in self._plans:
            self._plans[key] = calls.plan(step, self.target, weight is not None)
        descriptor, scratch, packing, reads_weight = self._plans[key]
        if weight and packing:
            operands.append(Access(self._pack(weight, packing, step.dtype), 0, ()))
            operands[1] = weight if reads_weight else Access(None, 0, ())
        return LaunchDescriptor(label(step), LaunchKind.PLAN, descriptor, operands, scratch)

    def _pack(self, weight: Access, packing: kernels.Packing, dtype: str) -> Buffer:
        key = weight, packing.form
        if key not in self._packed:
            buffer = self._packed[key] = Buffer("packed", packing.size, dtype)
            operands, (descriptor, scratch, *_) = [weight, Access(buffer, 0, ())], packing.step
            self.packings[buffer] = LaunchDescriptor(
                "packing", LaunchKind.PLAN, descriptor, operands, scratch
            )
        return self._packed[key]


def assemble(
    steps: list[Loop | KernelCall], interface: BufferInterface, target: Target
) -> tuple[Executable, list[list[Buffer]]]:
    """Also gives the buffers that each of the executable's steps writes."""
    written = {buffer for step in steps for buffer in step.written}
    steps = donation.donate_inputs(epilogues.fold_epilogues(steps, target))
    chained = list(tiling.chain_loops(steps, target))
    describer = _Describer(target, interface.frozen)
    described, packer = [describer.describe(step) for step in chained], None
    if packed := list(describer.packings):
        once = BufferInterface(interface.inputs, output_blocks=[packed])
        packer = write_out(list(describer.packings.values()), once, [], (), target)
        interface = dataclasses.replace(interface, input_blocks=[*interface.input_blocks, packed])
    executable = write_out(described, interface, arena.plan(chained), written, target)
    return dataclasses.replace(executable, packer=packer), [step.written for step in chained]


def write_out(
    steps: Sequence[LaunchDescriptor],
    interface: BufferInterface,
    regions: Sequence[arena.Region],
    written: Collection[Buffer],
    target: Target,
) -> Executable:
    """`regions` is the plan of the arena."""
    buffers = dict.fromkeys(each.buffer for step in steps for each in step.operands)
    scalars = [buffer for buffer in buffers if buffer and buffer.space == "scalar"]
    taken = {Buffer("input", 0, "uint8"): block for block in interface.input_blocks}
    made = {Buffer("output", 0, "uint8"): block for block in interface.output_blocks}
    inputs = [*interface.inputs, *taken]
    outputs = [*(buffer for buffer, _ in interface.outputs), *made]

    formulas = Formulas()
    memory = MemoryMap([*inputs, *scalars, *outputs], formulas)
    block_bytes = {
        tensor: memory.lay_out(memory.base_of(tensor), arena.in_sequence(block))
        for tensor, block in (taken | made).items()
    }
    arena_bytes = memory.lay_out(ARENA, regions)
    shapes: list[Sequence[Word]] = [shape for _, shape in interface.outputs]
    shapes += ([block_bytes[tensor]] for tensor in made)
    spans = [x.nbytes * (-1 if x in written else int(x in buffers)) for x in interface.inputs]
    header = (
        counted([_table(step, memory) for step in steps]),
        counted([counted(shape) for shape in shapes]),
        counted(spans),
        arena_bytes,
        formulas.reduce("max", dict.fromkeys(step.scratch for step in steps), 0),
    )
    image = WordImage(header, formulas)
    signature = Signature(
        len(inputs),
        frozenset(k for k, x in enumerate(interface.inputs) if x not in buffers),
        tuple(map(repr, interface.symbols)),
        tuple(repr(buffer.contents) for buffer in scalars),
        tuple(map(repr, formulas.arguments)),
        tuple(buffer.dtype for buffer in outputs),
        frozenset(interface.numbers),
    )
    return Executable(
        target,
        signature,
        tuple(_module(code, target) for code in image.codes),
        bytes(memory.constants),
        image.to_bytes(),
        formulas.to_bytes(),
        image.relocations(),
        tuple(step.label for step in steps),
    )


def _table(step: LaunchDescriptor, memory: MemoryMap) -> Table:
    places = (word for operand in step.operands for word in memory.place(operand))
    return Table([step.kind, step.descriptor, len(step.operands), *places])


@functools.lru_cache(maxsize=256)  # The disk cache has the rest.
def _module(code: Code, target: Target) -> Module:
    return objects.compile_ir(code.write(*code.arguments), code.name, target)
