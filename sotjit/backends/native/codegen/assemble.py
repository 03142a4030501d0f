"""Assembles a program's scheduled launches into an `Executable`."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sotjit.backends.native.codegen import kernel_calls, loop_chains
from sotjit.backends.native.codegen.memory_map import ARENA, MemoryMap
from sotjit.backends.native.executable.data import Executable, Module, Signature
from sotjit.backends.native.executable.descriptors import (
    Address,
    Code,
    Table,
    Word,
    length_prefixed,
)
from sotjit.backends.native.executable.formulas import Formulas
from sotjit.backends.native.executable.image import WordImage
from sotjit.backends.native.executable.planning import round_up
from sotjit.backends.native.kernels import conv_chains
from sotjit.backends.native.kernels.kernel import Vectors
from sotjit.backends.native.kernels.plan import Packing, PlannedLaunch
from sotjit.backends.native.llvm import objects
from sotjit.backends.native.schedule import arena, donation, epilogues, tiling
from sotjit.backends.native.schedule.conv_chains import ConvChain, chain_convs
from sotjit.backends.native.schedule.launches import KernelCall
from sotjit.backends.native.schedule.layout import Access, Buffer
from sotjit.backends.native.schedule.loops import Loop
from sotjit.backends.native.schedule.tiling import LoopChain
from sotjit.backends.native.target import Target
from sotjit.backends.native.tuning import CACHE_LINE_BYTES
from sotjit.graph.dtypes import ITEM_SIZES
from sotjit.graph.sizes import Size, Sym, hint
from sotjit.prims.build import ExprShape
from sotjit.prims.primitives import CHECK

_LARGE_SCRATCH = 2**20  # Bytes. From so many on, buffers use that memory between the launches.


@dataclass(frozen=True)
class BufferInterface:
    """The buffers and symbols that a program takes, and the buffers that it returns.

    A *block* is one tensor of bytes that holds several buffers, such as residuals. `input_blocks`
    follow the other inputs, and `output_blocks` the other outputs. The `frozen` inputs never
    change. The outputs at the positions in `numbers` have one element, and are returned as Python
    numbers.
    """

    inputs: Sequence[Buffer]
    outputs: Sequence[tuple[Buffer, ExprShape]] = ()
    symbols: Sequence[Sym] = ()
    input_blocks: Sequence[Sequence[Buffer]] = ()
    output_blocks: Sequence[Sequence[Buffer]] = ()
    frozen: Collection[Buffer] = ()
    numbers: Collection[int] = ()
    read_elsewhere: Collection[Buffer] = ()  # Inputs that count as read, though no launch has them.


class LaunchKind(enum.IntEnum):
    """How the runner reads a launch's descriptor. It matches the enum in `runtime/launches.c`."""

    CHAIN = 0
    PLAN = 1
    CHECK = 2
    COPY = 3
    CALL = 4
    MACHINE = 5


class LaunchDescriptor(NamedTuple):
    """One launch, ready to be laid out: its descriptor, operands and bytes of scratch."""

    label: str
    kind: LaunchKind
    descriptor: Address
    operands: Sequence[Access]
    scratch: Size = 0

    @property
    def buffers(self) -> list[Buffer]:
        return [x.buffer for x in self.operands if x.buffer]


class Routine(NamedTuple):
    """An executable, with the numbers of its signature as expressions, so another can call it."""

    executable: Executable
    scalars: Sequence[Buffer]
    sizes: Sequence[Size]


class _Describer:
    """Makes the descriptor of each launch. `packings` collects those that pack frozen weights."""

    def __init__(self, target: Target, frozen: Collection[Buffer]) -> None:
        self.target, self.frozen = target, frozen
        self.packings: dict[Buffer, LaunchDescriptor] = {}
        self._packed: dict[Hashable, Buffer] = {}
        self._plans: dict[kernel_calls.PlanRequest, PlannedLaunch] = {}

    def describe(self, launch: LoopChain | ConvChain | KernelCall) -> LaunchDescriptor:
        if isinstance(launch, ConvChain):
            return self._describe_chain(launch)
        if isinstance(launch, LoopChain):
            label, words = loop_chains.label(launch), loop_chains.descriptor(launch)
            return LaunchDescriptor(label, LaunchKind.CHAIN, words, launch.operands)
        operands = kernel_calls.operands(launch)
        if launch.prim is CHECK:
            return LaunchDescriptor("check", LaunchKind.CHECK, None, operands)
        label, weight = kernel_calls.label(launch), kernel_calls.frozen_weight(launch, self.frozen)
        if (request := kernel_calls.PlanRequest.of(launch, weight is not None)) not in self._plans:
            self._plans[request] = request.plan(self.target)
        descriptor, scratch, packing, reads_weight = self._plans[request]
        if weight and packing:
            operands.append(Access(self._pack(weight, packing, launch.dtype), 0, ()))
            operands[1] = weight if reads_weight else Access(None, 0, ())
        return LaunchDescriptor(label, LaunchKind.PLAN, descriptor, operands, scratch)

    def _describe_chain(self, chain: ConvChain) -> LaunchDescriptor:
        links, operands = [], list[Access]()
        for call in chain.calls:
            link = kernel_calls.PlanRequest.of(call, frozen=True).plan_link(self.target)
            x, weight, *others = kernel_calls.operands(call)
            packed = Access(self._pack(weight, link.packing, call.dtype), 0, ())
            links.append((link, len(operands)))
            operands += x, Access(None, 0, ()), *others, packed
        local = {
            k: chain.local.index(x.buffer)
            for k, x in enumerate(operands)
            if x.buffer in chain.local
        }
        operands = [Access(None, 0, ()) if k in local else x for k, x in enumerate(operands)]
        vectors = Vectors(chain.calls[0].dtype, self.target)
        descriptor, scratch, *_ = conv_chains.join(vectors, links, local, chain.local_channels)
        label = "; then ".join(map(kernel_calls.label, chain.calls))
        return LaunchDescriptor(label, LaunchKind.PLAN, descriptor, operands, scratch)

    def _pack(self, weight: Access, packing: Packing, dtype: str) -> Buffer:
        key = weight, packing.key
        if key not in self._packed:
            size = round_up(packing.size, CACHE_LINE_BYTES // ITEM_SIZES[dtype])
            buffer = self._packed[key] = Buffer("packed", size, dtype)
            operands, (descriptor, scratch, *_) = [weight, Access(buffer, 0, ())], packing.launch
            self.packings[buffer] = LaunchDescriptor(
                "packing", LaunchKind.PLAN, descriptor, operands, scratch
            )
        return self._packed[key]


def _zeroing(buffer: Buffer) -> LaunchDescriptor:
    """An export stores packed weights, so their padding must not hold stale memory."""
    words, places = Table([buffer.nbytes]), [Access(buffer, 0, ())]
    return LaunchDescriptor("packing", LaunchKind.COPY, words, places)


def assemble(
    launches: list[Loop | KernelCall], interface: BufferInterface, target: Target
) -> tuple[Routine, list[list[Buffer]]]:
    """Fold epilogues, donate inputs, tile, plan the arena, and build the executable.

    Also returns, for each of the executable's launches, the buffers that it writes.
    """
    written = {buffer for launch in launches for buffer in launch.written}
    launches = donation.donate_inputs(epilogues.fold_epilogues(launches))
    is_frozen = lambda call: kernel_calls.frozen_weight(call, interface.frozen) is not None
    chained = chain_convs(list(tiling.chain_loops(launches, target)), is_frozen, target)
    describer = _Describer(target, interface.frozen)
    described, packer = [describer.describe(launch) for launch in chained], None
    if packed := list(describer.packings):
        once = BufferInterface(interface.inputs, output_blocks=[packed])
        packings = [*map(_zeroing, packed), *describer.packings.values()]
        packer = build_routine(packings, once, [], (), target.for_packing).executable
        interface = dataclasses.replace(interface, input_blocks=[*interface.input_blocks, packed])
    large = {at: x.scratch for at, x in enumerate(described) if hint(x.scratch) >= _LARGE_SCRATCH}
    described = [x._replace(scratch=0) if at in large else x for at, x in enumerate(described)]
    routine = build_routine(described, interface, arena.plan(chained, large), written, target)
    executable = dataclasses.replace(routine.executable, packer=packer)
    return routine._replace(executable=executable), [launch.written for launch in chained]


def build_routine(
    launches: Sequence[LaunchDescriptor],
    interface: BufferInterface,
    regions: Sequence[arena.Region],
    written: Collection[Buffer],
    target: Target,
) -> Routine:
    """Give every buffer its place, lay out the descriptors, and compile the code that they name.

    `regions` is the plan of the arena. `written` tells which inputs the launches change.
    """
    buffers = dict.fromkeys(each.buffer for launch in launches for each in launch.operands)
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
    scratch = formulas.reduce("max", dict.fromkeys(launch.scratch for launch in launches), 0)
    arena_bytes = memory.lay_out(ARENA, regions, scratch)
    shapes: list[Sequence[Word]] = [shape for _, shape in interface.outputs]
    shapes += ([block_bytes[tensor]] for tensor in made)
    read = {*buffers, *interface.read_elsewhere}
    spans = [x.nbytes * (-1 if x in written else int(x in read)) for x in interface.inputs]
    header = (
        length_prefixed([_table(launch, memory) for launch in launches]),
        length_prefixed([length_prefixed(shape) for shape in shapes]),
        length_prefixed(spans),
        arena_bytes,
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
        frozenset(k for k, x in enumerate(interface.inputs) if x in written),
    )
    executable = Executable(
        target,
        signature,
        tuple(_module(code, target) for code in image.codes),
        bytes(memory.constants),
        image.to_bytes(),
        formulas.to_bytes(),
        image.relocations(),
        tuple(launch.label for launch in launches),
    )
    return Routine(executable, scalars, formulas.arguments)


def _table(launch: LaunchDescriptor, memory: MemoryMap) -> Table:
    places = (word for operand in launch.operands for word in memory.place(operand))
    return Table([launch.kind, launch.descriptor, len(launch.operands), *places])


@functools.lru_cache(maxsize=256)  # The disk cache has the rest.
def _module(code: Code, target: Target) -> Module:
    return objects.compile_ir(code.write(*code.arguments), code.name, target.machine)
