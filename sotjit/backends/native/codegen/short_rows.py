"""Writes the function of a fused loop over many short rows, such as the pixels of a narrow image.

Row by row, 8 channels would fill half of a vector of 16 lanes, and a sum for each channel would go
through memory for each pixel. If all operands are either dense or the same in every row, the rows
are taken as one long row instead, in which the others repeat with a *period* of whole vectors:

    x      x00 x01 x02 x10 | x11 x12 x20 x21 | x22 x30 x31 x32
    scale  s0  s1  s2  s0  | s1  s2  s0  s1  | s2  s0  s1  s2

Each vector of the period is then run down a stretch of the data, with its sums in registers.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from sotjit.backends.native.codegen.loop_kernels import (
    NAME,
    LoopKernel,
    LoopWriter,
    decode,
    encode,
    in_memory,
)
from sotjit.backends.native.codegen.loop_ops import Extensions
from sotjit.backends.native.llvm import arithmetic
from sotjit.backends.native.llvm.irbuilder import INT, Register, Type
from sotjit.backends.native.schedule.loops import Loop, Store, identity_element
from sotjit.backends.native.target import Target
from sotjit.graph.sizes import hint

_MOST_VECTORS = 7  # In a period.
_STRETCH = 32  # Periods. They stay in L1, and a float32 sum of so many terms is accurate.


class ShortRowKernel(NamedTuple):
    """All that the code depends on. In `flat`, the `repeated` operands count as constants."""

    flat: LoopKernel
    repeated: tuple[int, ...]
    columns: int  # 0 if a row is whole vectors, whose number is then read at run time.


def kernel_for(loop: Loop, target: Target) -> ShortRowKernel | None:
    """The kernel for a loop, or None if it is better run row by row."""
    if not loop.is_periodic:
        return None
    columns, lanes = hint(loop.extents[-1]), target.lanes(4)
    ends, period = [each.strides[-2:] for each in loop.operands], math.lcm(columns, lanes)
    has_sums = any(ends[store.operand] == (0, 1) for store in loop.stores)
    if period > _MOST_VECTORS * lanes or (period == columns and not has_sums):
        return None
    unit_strides = tuple(int(end == (columns, 1)) for end in ends)
    body, stores, ragged = tuple(loop.body), tuple(loop.stores), period != columns
    flat = LoopKernel(body, stores, unit_strides, lanes, ragged, Extensions.of(target))
    repeated = tuple(k for k, end in enumerate(ends) if end == (0, 1))
    return ShortRowKernel(flat, repeated, columns if ragged else 0)


def write(kernel: ShortRowKernel) -> str:
    return _ShortRowWriter(kernel).write()


class _ShortRowWriter(LoopWriter):
    def __init__(self, kernel: ShortRowKernel) -> None:
        super().__init__(kernel.flat)
        self.repeated, self.width = kernel.repeated, kernel.columns
        self.sums = [store for store in self.kernel.stores if store.operand in self.repeated]
        self.starts = list(self.bases)
        self.period = self.columns
        self.columns = self.rows * self.columns

    def write(self) -> str:
        f, terms = self.f, self._narrow_terms(self.sums)
        if self.width:
            self._widen_rows()
        for start in f.range(0, self.columns, self.period * _STRETCH):
            stop = (start + self.period * _STRETCH).at_most(self.columns)
            for phase in f.range(0, self.period, self.lanes):
                self.phase = phase
                self._begin_row()
                self.totals |= {store: f.variable(Type("float", self.lanes)) for store in terms}
                for column in f.range(start + phase, stop, self.period):
                    self._vector(column, terms)
                for store, total in self.totals.items():
                    value = total.cast("fpext", "double") if store in terms else total.get()
                    self._put(
                        store, self._start(store.operand, self._dtype(store)) + self.phase, value
                    )
        for store in self.sums if self.width else ():
            self._fold(store)
        return f.define(f"@{NAME}")

    def _widen_rows(self) -> None:
        """Replace each repeated operand by a row of a whole period on the stack."""
        f, period = self.f, math.lcm(self.width, self.lanes)
        self.period = f.constant(INT, period)
        loads = {each.attr: each.dtype for each in self.kernel.body if each.op == "load"}
        for operand in (each for each in self.repeated if each in loads):
            row = self._start(operand, loads[operand]).load(self.width)
            self.starts[operand] = f.array(in_memory(loads[operand]), period)
            self.starts[operand].store(row.shuffle(row, [k % self.width for k in range(period)]))
        for store in self.sums:
            dtype = self._dtype(store)
            first = identity_element(str(store.combine), dtype)
            self.starts[store.operand] = f.array(in_memory(dtype), period)
            wide = Type(arithmetic.ELEMENTS[dtype], period)
            self.starts[store.operand].store(encode(f.constant(wide, first)))

    def _fold(self, store: Store) -> None:
        """Combine the rows of a period's totals into the real operand."""
        dtype, period = self._dtype(store), math.lcm(self.width, self.lanes)
        stack = self._start(store.operand, dtype)
        rows = (decode((stack + k).load(self.width), dtype) for k in range(0, period, self.width))
        total = functools.reduce(arithmetic.OPERATIONS[str(store.combine)], rows)
        self._put(store, self.bases[store.operand].to(in_memory(dtype)), total)

    def _compute(self, number: int, column: Register | None) -> Register:
        op, dtype, _, operand = self.kernel.body[number]
        if op == "load" and operand in self.repeated:
            return decode((self._start(operand, dtype) + self.phase).load(self.lanes), dtype)
        return super()._compute(number, column)
