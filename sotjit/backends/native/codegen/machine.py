"""Writes programs for the register machine, which `runtime/machine.c` runs as one launch.

A `Caller` plans all memory from the sizes of the call. The machine is for loops whose sizes change
as they run: each register holds a tensor with its own shape, and each call of a callee is guarded
and bound by the values that it finds there.

    head:   branch more, body, end
            exit 1                          `more` is not one bool
    body:   apply f(x) -> y, more; next     if x is float32[?, 4] and the guard of f holds
            exit 2                          it is not: the machine's caller must go on from here
    next:   move x <- y; back
    back:   jump head
    end:    exit 0

An instruction that does not apply changes nothing, and falls through to the one after it.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sotjit.backends.native.codegen.assemble import (
    BufferInterface,
    LaunchDescriptor,
    LaunchKind,
    Routine,
    build_routine,
)
from sotjit.backends.native.executable.data import Executable
from sotjit.backends.native.executable.descriptors import Table, length_prefixed
from sotjit.backends.native.runtime.registers import DENSE, TYPES
from sotjit.backends.native.schedule.layout import Access, Buffer
from sotjit.backends.native.target import Target
from sotjit.graph.dtypes import ITEM_SIZES
from sotjit.graph.sizes import Size

_SYMBOL = -(2**63)


class Operation(enum.IntEnum):
    """It matches the enum in `runtime/machine.c`."""

    EXIT = 0
    JUMP = 1
    BRANCH = 2
    MOVE = 3
    APPLY = 4
    ARRAY_LENGTH = 5
    ARRAY_READ = 6
    ARRAY_WRITE = 7
    FIRST_ROWS = 8
    ARRAY_NEW = 9
    ARRAY_SLICE = 10
    ARRAY_WITHOUT = 11
    ARRAY_JOIN = 12
    ARRAY_SIZES = 13


class Integer(NamedTuple):
    """An operand that is in a `register`, or else is `number`."""

    register: int = -1
    number: int = 0


class Label:
    """A position in the program, which instructions may name before it is placed."""

    position: int


class Pattern(NamedTuple):
    """What a register must hold. Each None is the next symbol."""

    register: int
    dtype: str
    shape: Sequence[int | None]
    elements: Sequence[int | None]


class Layout(NamedTuple):
    """How a callee takes a register: dense, or with room along `axis`. Its capacity is a symbol.

    The register is copied first if it lies otherwise, or if it is written and has another user.
    """

    register: int
    axis: int | None = None
    is_written: bool = False


class Application(NamedTuple):
    """A guarded call of `body`. `symbols` gives the position of each of the routines' sizes."""

    patterns: Sequence[Pattern]
    layouts: Sequence[Layout]
    symbols: Mapping[str, int]
    guard: Routine
    body: Routine
    inputs: Sequence[int | Buffer]  # A register, or an input of the whole executable.
    results: Sequence[int]
    aliases: Sequence[tuple[int, int]]  # A register, and the one whose memory it takes over.
    released: Sequence[int]


def guard_routine(
    conditions: Sequence[Any], rooms: Sequence[Size], lengths: Sequence[Size], target: Target
) -> Routine:
    """The `guard` of an application, which only evaluates formulas.

    `rooms` has the length that each layout must have room for, up to the last that has an axis.
    `lengths` has that of each alias.
    """
    shapes = [(Buffer("output", 0, "bool"), tuple(x)) for x in (conditions, rooms, lengths)]
    return build_routine([], BufferInterface([], shapes), [], (), target)


class MachineWriter:
    """Collects instructions. Each that applies goes on at the label `then`."""

    def __init__(self) -> None:
        self._instructions: list[Sequence[Any]] = []
        self._callees: list[Executable] = []
        self._operands = {Buffer("input", 1, "uint8"): 0}  # The first is the register file.

    @property
    def inputs(self) -> list[Buffer]:
        """What the executable takes after the register file."""
        return [*self._operands][1:]

    def place(self, label: Label) -> None:
        label.position = len(self._instructions)

    def exit(self, number: int) -> None:
        self._add(Operation.EXIT, 0, number)

    def jump(self, then: Label) -> None:
        """A jump backwards counts as a turn, and lets signal handlers run."""
        self._add(Operation.JUMP, then)

    def branch(self, flag: int, then: Label, otherwise: Label) -> None:
        self._add(Operation.BRANCH, then, flag, otherwise)

    def move(
        self, targets: Sequence[int], sources: Sequence[int], released: Sequence[int], then: Label
    ) -> None:
        self._add(Operation.MOVE, then, *map(length_prefixed, (targets, sources, released)))

    def access_array(
        self, operation: Operation, array: int, other: int, integers: Sequence[Integer], then: Label
    ) -> None:
        """`other` is set or stored. `ArrayAccess` in the runner says what the integers mean."""
        first, second, *_ = *integers, Integer(), Integer()
        self._add(operation, then, array, other, *first, *second)

    def new_array(self, target: int, items: Sequence[int], then: Label) -> None:
        self._add(Operation.ARRAY_NEW, then, target, length_prefixed(items))

    def first_rows(self, target: int, source: int, count: int, then: Label) -> None:
        """`target = source[:count]`, which copies nothing, and may be empty."""
        self._add(Operation.FIRST_ROWS, then, target, source, count)

    def apply(self, call: Application, then: Label) -> None:
        patterns = [
            (x.register, TYPES[x.dtype], _wildcards(x.shape), _wildcards(x.elements))
            for x in call.patterns
        ]
        layouts = [
            (x.register, DENSE if x.axis is None else x.axis, int(x.is_written))
            for x in call.layouts
        ]
        dtypes = call.body.executable.signature.output_dtypes
        results = [(k, TYPES[x], ITEM_SIZES[x]) for k, x in zip(call.results, dtypes, strict=True)]
        inputs = [
            ~self._operands.setdefault(x, len(self._operands)) if isinstance(x, Buffer) else x
            for x in call.inputs
        ]
        self._add(
            Operation.APPLY,
            then,
            sum([*x.shape, *x.elements].count(None) for x in call.patterns),
            _records(patterns),
            _records(layouts),
            _records(results),
            _records(call.aliases),
            *self._callee(call.guard, call.symbols),
            *self._callee(call.body, call.symbols),
            length_prefixed(inputs),
            length_prefixed(call.released),
        )

    def finish(self, target: Target) -> Executable:
        code = _records(
            [x.position if isinstance(x, Label) else x for x in words]
            for words in self._instructions
        )
        operands = [Access(buffer, 0, ()) for buffer in self._operands]
        launch = LaunchDescriptor("copies of a loop's state", LaunchKind.MACHINE, code, operands)
        routine = build_routine([launch], BufferInterface([*self._operands]), [], (), target)
        return dataclasses.replace(routine.executable, callees=tuple(self._callees))

    def _add(self, operation: Operation, *words: object) -> None:
        self._instructions.append((int(operation), *words))

    def _callee(self, routine: Routine, symbols: Mapping[str, int]) -> tuple[int, Table]:
        self._callees.append(routine.executable)
        return len(self._callees) - 1, length_prefixed([symbols[repr(x)] for x in routine.sizes])


def _wildcards(numbers: Sequence[int | None]) -> Table:
    return length_prefixed([_SYMBOL if n is None else n for n in numbers])


def _records(rows: Iterable[Sequence[Any]]) -> Table:
    return length_prefixed([*map(Table, rows)])
