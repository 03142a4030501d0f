"""Kernels: functions compiled once, which read their sizes from a descriptor at run time.

A kernel with a filled-in descriptor is a closure. Descriptors can hold other closures, so a few
small kernels combine into every op, and a new size costs no compile.
"""

from __future__ import annotations

import array
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from sotjit.backends.native.llvm import machine, vmath
from sotjit.backends.native.llvm.irbuilder import (
    FLOATS,
    INT,
    PTR,
    Function,
    Pointer,
    Register,
    Type,
)

LINE_BYTES = 64


def itemsize(dtype: str) -> int:
    return FLOATS[dtype].bits // 8


def lanes(dtype: str) -> int:
    return machine.lanes(itemsize(dtype))


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def staggered(count: int, dtype: str) -> int:
    """A stride for rows of `count` elements that spreads them over all sets of the cache."""
    line = LINE_BYTES // itemsize(dtype)
    return (ceil_div(count, line) | 1) * line


class Kernel(Function):
    """A function whose first parameter is its descriptor: its own address, then its fields."""

    def __init__(self, dtype: str) -> None:
        super().__init__()
        self.dtype, self.element, self.lanes = dtype, FLOATS[dtype], lanes(dtype)
        self.wide = self.element.vector(self.lanes)
        self.descriptor = self.parameter(PTR)
        self.fields: dict[str, Register] = {}
        self.support = ""  # Definitions that the function calls.
        self.result: Register | None = None

    def __getitem__(self, name: str) -> Register:
        """An integer field of the descriptor, which the first mention declares."""
        if name not in self.fields:
            self.fields[name] = Register(self, INT, f"%{name}")
            self.entry += [
                f"%{name}.at = getelementptr i64, {self.descriptor}, i64 {len(self.fields)}",
                f"%{name} = load i64, ptr %{name}.at",
            ]
        return self.fields[name]

    def table(self, name: str) -> Pointer:
        """A field that holds an array of integers."""
        return self[name].pointer(INT)

    def integers(self, count: int) -> list[Register]:
        return [self.parameter(INT) for _ in range(count)]

    def pointers(self, count: int, element: Type | None = None) -> list[Pointer]:
        return [Pointer(self.parameter(PTR), element or self.element) for _ in range(count)]

    def stage(self) -> tuple[Pointer, Pointer, Register]:
        """The parameters of a stage of a plan: its operands, its own scratch and its task."""
        return self.pointers(1, PTR)[0], self.pointers(1)[0], self.parameter(INT)

    def operands(self, operands: Pointer, count: int) -> list[Pointer]:
        return [Pointer(operands[index], self.element) for index in range(count)]

    def invoke(self, closure: Register, *arguments: Register | Pointer | int) -> None:
        words = closure.pointer(PTR)
        typed = [self.constant(INT, item) if isinstance(item, int) else item for item in arguments]
        self.call_void(words[0].name, words, *typed)

    def vectors(
        self, start: Register | int, stop: Register
    ) -> Iterator[tuple[Register, Register | None]]:
        """Loop over whole vectors, and then over a masked one if elements are left."""
        whole = stop - (stop - start) % self.lanes
        for index in self.range(start, whole, self.lanes):
            yield index, None
        with self.when(whole < stop):
            yield whole, self.first_lanes(stop - whole, self.lanes)


class Table:
    """Integers at a fixed address, for a kernel to read. It keeps alive the tables in it."""

    def __init__(self, entries: np.ndarray | Sequence[int | Table | None]) -> None:
        if isinstance(entries, np.ndarray):
            self.words = array.array("q", entries.astype(np.int64, copy=False).tobytes())
        else:
            self._keep = entries
            words = [x.location if isinstance(x, Table) else x or 0 for x in entries]
            self.words = array.array("q", words)
        self.location: int = self.words.buffer_info()[0]


class Closure(Table):
    """A kernel's descriptor."""


def kernel(write: Callable[..., None]) -> Callable[..., Closure]:
    """Make `write(Kernel, *variant)` a factory of closures, `(dtype, *variant, **fields)`."""

    @functools.cache
    def compiled(dtype: str, vector_bytes: int, *variant: Any) -> tuple[int, list[str]]:
        function = Kernel(dtype)
        write(function, *variant)
        ir = function.define(f"@{write.__name__}", function.result) + function.support
        (address,) = machine.compile_ir(ir + vmath.definitions(ir), write.__name__)
        return address, list(function.fields)

    @functools.wraps(write)
    def close(dtype: str, *variant: Any, **fields: Any) -> Closure:
        address, names = compiled(dtype, machine.VECTOR_BYTES, *variant)
        return Closure([address, *(fields[name] for name in names)])

    return close
