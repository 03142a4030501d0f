"""Compiles primitive values into an executable: assigns buffers, schedules and assembles."""

from __future__ import annotations

import collections
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from sotjit.backends.native.codegen.assemble import (
    BufferInterface,
    Routine,
    assemble,
    build_routine,
)
from sotjit.backends.native.executable.data import Executable
from sotjit.backends.native.schedule import layout
from sotjit.backends.native.schedule.launches import Schedule, allocate
from sotjit.backends.native.schedule.layout import Access, Buffer
from sotjit.backends.native.target import Target
from sotjit.graph.sizes import Sym
from sotjit.prims import build as p
from sotjit.prims.build import Expr
from sotjit.prims.primitives import Kind


class BuiltProgram(NamedTuple):
    """An executable, with what its callers need to read its residuals and to report on it."""

    routine: Routine
    blocks: list[dict[Expr, Access]]  # Where the residuals lie, block by block.
    kernels: list[list[Expr]]  # The roots that each of the executable's launches computes.

    @property
    def executable(self) -> Executable:
        return self.routine.executable


def _output_buffers(values: Sequence[Expr], taken: Collection[Expr]) -> dict[Expr, Buffer]:
    """Give each output value a new buffer, and return the buffers by the value to compute in each.

    A value that must lie elsewhere, such as an input, a view or one in `taken`, is wrapped in a
    copy.
    """
    targets: dict[Expr, Buffer] = {}
    for value in map(p.under_reshapes, values):
        fixed = not value.args or value.kind is Kind.VIEW or value.prim.gives_image
        copied = fixed or value in taken or value in targets
        targets[p.copy(value) if copied else value] = allocate("output", value)
    return targets


def _buffers(places: Iterable[Access]) -> list[Buffer]:
    return [place.buffer for place in places if place.buffer]


def build(
    inputs: Sequence[Expr],
    outputs: Sequence[Expr],
    symbols: Sequence[Sym],
    target: Target,
    checks: Sequence[Expr] = (),
    updates: Sequence[tuple[Expr, Expr]] = (),
    save: Sequence[Sequence[Expr]] = (),
    saved: Sequence[Mapping[Expr, Access]] | None = None,
    frozen: Collection[Expr] = (),
    numbers: Collection[int] = (),
    main_inputs: Collection[Expr] | None = None,
) -> BuiltProgram:
    """Compile a program that computes `outputs` from `inputs` and the sizes in `symbols`.

    - `checks` make the call fail on bad data.
    - `updates` are pairs of an input and the value to write over it.
    - `save` lists blocks of residuals. Each block becomes one more output, for a backward pass.
    - `saved` gives such blocks to a backward program, whose first input is the result's gradient.
    - `frozen` inputs never change, so kernels may pack them once.
    - `numbers` are the positions of the outputs to return as Python numbers.
    - What depends on none of `main_inputs` is computed only just before it is read.
    """
    passed = {value: layout.dense(allocate("input", value), value.shape) for value in inputs}
    known = dict(collections.ChainMap(passed, *map(dict, saved or ())))
    # The caller may overwrite an input that eager does not keep, so what is saved is a copy.
    holders = {
        value: p.copy(value) if value in passed else value for block in save for value in block
    }
    targets = _output_buffers(outputs, {*holders, *known})
    shapes = list(zip(targets.values(), (value.shape for value in outputs)))
    targets |= {holder: allocate("saved", holder) for holder in holders.values()}
    if main_inputs is None:
        main_inputs = inputs if saved is None else inputs[:1]
    schedule = Schedule(targets, checks, known, main_inputs, {passed[x]: new for x, new in updates})
    blocks = [{value: schedule.storage[holders[value]] for value in block} for block in save]
    interface = BufferInterface(
        _buffers(passed.values()),
        shapes,
        symbols,
        [_buffers(block.values()) for block in saved or ()],
        [_buffers(block.values()) for block in blocks],
        set(_buffers(passed[x] for x in frozen)),
        numbers,
    )
    routine, writes = assemble(schedule.launches, interface, target)
    contents = {schedule.storage[root].buffer: root for roots in schedule.loops for root in roots}
    contents |= {passed[x].buffer: new for x, new in updates}
    # Of several launches that write one buffer, the last completes it.
    kernels = [[contents.pop(x) for x in each if x in contents] for each in reversed(writes)]
    return BuiltProgram(routine, blocks, kernels[::-1])


def input_check(
    inputs: Sequence[Expr],
    read: Container[Expr],
    written: Container[Expr],
    symbols: Sequence[Sym],
    target: Target,
) -> Executable:
    """Compile a program that does nothing, but declines if one that used its inputs so would."""
    buffers = {value: allocate("input", value) for value in inputs}
    reads, writes = ({buffers[x] for x in inputs if x in each} for each in (read, written))
    interface = BufferInterface([*buffers.values()], symbols=symbols, read_elsewhere=reads)
    return build_routine([], interface, [], writes, target).executable
