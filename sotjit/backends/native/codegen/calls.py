"""Assembles plain calls and counted loops: an executable whose launches call other executables.

One kind of launch, which `runtime/calls.c` runs, serves for both, as a plain call is a loop of one
turn. Control flow that depends on data is `machine.py`'s.

A callee is compiled on its own, and knows nothing of its caller. The caller provides the memory of
its outputs too, and may move any operand from turn to turn.
"""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from sotjit.backends.native.codegen.assemble import (
    BufferInterface,
    LaunchDescriptor,
    LaunchKind,
    Routine,
    build_routine,
)
from sotjit.backends.native.executable.data import Executable
from sotjit.backends.native.executable.descriptors import Table
from sotjit.backends.native.schedule import arena
from sotjit.backends.native.schedule.layout import Access, Buffer
from sotjit.backends.native.target import Target
from sotjit.graph import loops, sizes
from sotjit.graph.sizes import Number, Size, Sym

_NOT_FINITE = 2  # The `Status` in `runtime/program.h`.


class Operand(NamedTuple):
    """In turn `t`, the element of `buffer` at `offset + t * stride`.

    With no buffer, that number is itself the operand.
    """

    buffer: Buffer | None = None
    offset: Size = 0
    stride: Size = 0


class Swap(NamedTuple):
    """Double buffering: a callee's first `pairs` tensors trade places with its next `pairs`.

    They do so in each turn `t` for which `t + phase` is odd.
    """

    pairs: int = 0
    phase: Size = 0


class Counter(NamedTuple):
    """A symbol of a callee that is `start + t * step` in turn `t`, from `low` up to `stop`."""

    symbol: Sym
    start: Size
    step: int
    low: Size
    stop: Size


@dataclasses.dataclass(frozen=True)
class _Series:
    """A number that only Python can compute, such as `1 / i`, for each value of a counter."""

    number: Number
    dtype: str
    counter: Counter

    def __repr__(self) -> str:
        symbol, *_, low, stop = self.counter
        return f"series({self.dtype!r}, ({self.number} for {symbol} in range({low}, {stop})))"


class Caller:
    """Collects the copies and calls of a program, in the order in which they run."""

    def __init__(self) -> None:
        self._launches: list[LaunchDescriptor] = []
        self._callees: list[Executable] = []
        self._scalars: dict[str, Buffer] = {}
        self._written: set[Buffer] = set()

    def copy(self, source: Operand | None, target: Operand, count: Size) -> None:
        """Copy `count` elements, or write zeros if there is no source."""
        assert target.buffer
        places = [Access(x.buffer, x.offset, ()) for x in (target, source) if x]
        words = Table([count * target.buffer.itemsize])
        self._launches.append(LaunchDescriptor("copy", LaunchKind.COPY, words, places))

    def fail_as_not_finite(self, flag: Buffer) -> None:
        """End the call if the bool in `flag` is true."""
        status, places = Table([_NOT_FINITE]), [Access(flag, 0, ())]
        self._launches.append(LaunchDescriptor("check", LaunchKind.CHECK, status, places))

    def call(
        self,
        routine: Routine,
        tensors: Sequence[Operand],
        turns: Size = 1,
        values: Mapping[Sym, Size] | None = None,
        counter: Counter | None = None,
        swap: Swap | None = None,
    ) -> None:
        """Call `routine` `turns` times. `tensors` are its inputs and then its outputs.

        Its symbols are the caller's own, except for the counter's and those in `values`.
        """
        signature, swap = routine.executable.signature, swap or Swap()
        unused = signature.unused.difference(range(2 * swap.pairs))
        tensors = [Operand() if k in unused else x for k, x in enumerate(tensors)]
        assert len(tensors) == signature.tensors + len(signature.output_dtypes)
        self._written.update(x for k in signature.written if (x := tensors[k].buffer))
        operands = [self._number(x, "int64", values or {}, counter) for x in routine.sizes]
        operands += tensors[: signature.tensors]
        operands += (
            self._number(x.contents, x.dtype, values or {}, counter) for x in routine.scalars
        )
        operands += tensors[signature.tensors :]
        if routine.executable not in self._callees:
            self._callees.append(routine.executable)
        words = [self._callees.index(routine.executable), turns, *swap]
        words += (x.stride * (x.buffer.itemsize if x.buffer else 1) for x in operands)
        places = [Access(x.buffer, x.offset, ()) for x in operands]
        self._launches.append(LaunchDescriptor("call", LaunchKind.CALL, Table(words), places))

    def _number(
        self,
        number: Number | _Series,
        dtype: str,
        values: Mapping[Sym, Size],
        counter: Counter | None,
    ) -> Operand:
        """The operand for one of a callee's sizes or scalars."""
        if isinstance(number, _Series):
            return Operand(self._scalar(number, dtype))
        if not sizes.symbols_in(number).isdisjoint(values):
            number = sizes.substitute(number, values)
        if not (counter and counter.symbol in sizes.symbols_in(number)):
            if isinstance(number, float) or dtype != "int64":
                return Operand(self._scalar(number, dtype))
            return Operand(None, number)
        if (slope := loops.slope(number, counter.symbol)) is not None:
            start = sizes.substitute(number, {counter.symbol: counter.start})
            return Operand(None, start, slope * counter.step)
        series = self._scalar(_Series(number, dtype, counter), dtype)
        return Operand(series, counter.start - counter.low, counter.step)

    def _scalar(self, number: Number | _Series, dtype: str) -> Buffer:
        if isinstance(number, float) and dtype == "float64":
            return Buffer("array", 1, dtype, struct.pack("d", number))
        return self._scalars.setdefault(f"{dtype} {number!r}", Buffer("scalar", 1, dtype, number))

    def finish(self, interface: BufferInterface, target: Target) -> Routine:
        """The program. Its temporaries are the buffers of the arena that are not its inputs."""
        inputs = set(interface.inputs)
        regions = arena.plan([_without(x, inputs) for x in self._launches])
        routine = build_routine(self._launches, interface, regions, self._written, target)
        executable = dataclasses.replace(routine.executable, callees=tuple(self._callees))
        return routine._replace(executable=executable)


def _without(launch: LaunchDescriptor, buffers: Container[Buffer]) -> LaunchDescriptor:
    return launch._replace(operands=[x for x in launch.operands if x.buffer not in buffers])
