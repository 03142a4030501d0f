"""Writes the vectorised LLVM function that runs the two innermost axes of a fused loop.

The function is `void (char** operands, int64* strides, int64 rows, int64 columns)`, so sizes and
strides come at run time. `strides` has each operand's bytes from row to row, and then each one's
from column to column. The runner loops over any outer axes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sotjit.backends.native.codegen import loop_ops
from sotjit.backends.native.llvm import arithmetic
from sotjit.backends.native.llvm.irbuilder import (
    BYTE,
    INT,
    PTR,
    FunctionBuilder,
    Pointer,
    Register,
    Type,
    Variable,
)
from sotjit.backends.native.schedule import loops
from sotjit.backends.native.schedule.loops import Loop, LoopOp, Store
from sotjit.backends.native.target import Target
from sotjit.backends.native.tuning import CACHE_LINE_BYTES
from sotjit.graph.dtypes import ITEM_SIZES
from sotjit.graph.sizes import Size, hint

NAME = "loop"
_STRETCH = 512  # Elements.
_ROWS_AHEAD, _PREFETCHED_BYTES = 8, 512  # The hardware follows a longer row by itself.
_LARGE_TABLE = 2**20  # Bytes.


class LoopKernel(NamedTuple):
    """All that a loop's machine code depends on. Loops with equal records share their code."""

    body: tuple[LoopOp, ...]
    stores: tuple[Store, ...]
    unit_strides: tuple[int | None, ...]  # Each operand's stride along a row, if that is 0 or 1.
    lanes: int
    ragged: bool  # A row may end in part of a vector.
    extensions: loop_ops.Extensions
    # The operands that are every second element, as the parts of complex numbers are.
    alternating: frozenset[int] = frozenset()
    prefetched: frozenset[int] = frozenset()  # The large tables whose rows it picks by index.


def _varying(body: tuple[LoopOp, ...], unit_strides: tuple[int | None, ...]) -> list[bool]:
    """For each instruction of a loop's body, whether its value changes along the innermost axis."""
    varies: list[bool] = []
    for op, _, args, attr in body:
        varies.append(
            (op in ("load", "iota") and unit_strides[attr] != 0) or any(varies[a] for a in args)
        )
    return varies


def kernel_for(loop: Loop, granule: Size, target: Target) -> LoopKernel:
    """Choose the vector length for a loop, and describe the code that it needs.

    `granule` divides the length of every row that the code will be given.
    """
    body, columns = tuple(loop.body), hint(loop.extents[-1])
    unit_strides = tuple(
        hint(each.strides[-1]) if each.strides[-1] in (0, 1) else None for each in loop.operands
    )
    lanes = target.lanes(4)
    if columns < 4 and isinstance(loop.extents[-1], int):
        lanes = 1
    elif loop.extents[-1] in (4, 8) and loop.count >= 2**12:
        lanes = min(lanes, columns)  # A load cannot take its data from a masked store in flight.
    elif (
        columns >= 8 * lanes
        and loop.count >= 2**15
        and None not in unit_strides
        and not loop.indirect
    ):
        lanes *= 2  # Two vectors at a time hide the latency of sums and polynomials.
        only_reduces = all(unit_strides[store.operand] == 0 for store in loop.stores)
        lanes *= 2 if only_reduces and len(body) <= 4 and columns >= _STRETCH else 1
    return LoopKernel(
        body,
        tuple(loop.stores),
        unit_strides,
        lanes,
        granule % lanes != 0,
        loop_ops.Extensions.of(target),
        _alternating(loop, target) if lanes > 1 else frozenset(),
        _large_tables(loop),
    )


def _large_tables(loop: Loop) -> frozenset[int]:
    tables = ((k, loop.operands[k]) for k in loop.indirect)
    return frozenset(
        k
        for k, (buffer, _, strides) in tables
        if buffer and strides[-1] == 1 and hint(buffer.nbytes) >= _LARGE_TABLE
    )


def _alternating(loop: Loop, target: Target) -> frozenset[int]:
    """The operands with a stride of 2 that masked vectors can read or write quickly."""
    slow = loop.indirect | {x.operand for x in loop.stores if not target.has("avx512f")}
    return frozenset(
        k
        for k, (buffer, _, strides) in enumerate(loop.operands)
        if buffer and buffer.itemsize >= 4 and strides[-1] == 2 and k not in slow
    )


def write(kernel: LoopKernel) -> str:
    return LoopWriter(kernel).write()


def in_memory(dtype: str) -> Type:
    return BYTE if dtype == "bool" else Type(arithmetic.ELEMENTS[dtype])


def decode(x: Register, dtype: str) -> Register:
    return x.differs(0) if dtype == "bool" else x


def encode(x: Register) -> Register:
    return x.cast("zext", "i8") if x.type.bits == 1 else x


class LoopWriter:
    def __init__(self, kernel: LoopKernel) -> None:
        self.kernel, self.lanes, self.f = kernel, kernel.lanes, FunctionBuilder()
        self.varies = _varying(kernel.body, kernel.unit_strides)
        self.values: dict[int, Register] = {}
        self.totals: dict[Store, Variable] = {}  # Of the reductions along a row.
        pointers, strides = (Pointer(self.f.parameter(PTR), each) for each in (PTR, INT))
        self.rows, self.columns = self.f.parameter(INT), self.f.parameter(INT)
        count = len(kernel.unit_strides)
        self.bases = [Pointer(pointers[k], BYTE) for k in range(count)]
        self.row_strides = [strides[k] for k in range(count)]
        self.column_strides = [strides[count + k] for k in range(count)]

    def write(self) -> str:
        for row in self.f.range(0, self.rows):
            if self.kernel.prefetched:
                self._prefetch((row + _ROWS_AHEAD).at_most(self.rows - 1))
            self._move_to(row)
            self._begin_row()
            self._row()
            for store, total in self.totals.items():
                combine = arithmetic.OPERATIONS[str(store.combine)]
                result = total.get().reduce(combine).splat(1)
                self._put(
                    store, self._start(store.operand, self._dtype(store), store.shift), result
                )
        return self.f.define(f"@{NAME}")

    def _move_to(self, row: Register) -> None:
        self.starts = [base + row * stride for base, stride in zip(self.bases, self.row_strides)]

    def _compute_invariants(self) -> None:
        for number, varies in enumerate(self.varies):
            if not varies:
                self.values[number] = self._compute(number, None)

    def _prefetch(self, row: Register) -> None:
        """Ask for the tables' rows that a later `row` picks, which the hardware cannot predict."""
        self._move_to(row)
        self._compute_invariants()
        body, stores = self.kernel.body, self.kernel.stores
        places = [(x.attr, x.dtype, x.args[0]) for x in body if x.op == "load" and x.args]
        places += [(x.operand, self._dtype(x), x.shift) for x in stores if x.shift is not None]
        for operand, dtype, shift in places:
            if operand in self.kernel.prefetched and not self.varies[shift]:
                start = self._start(operand, dtype, shift).to(BYTE)
                length = (self.columns * ITEM_SIZES[dtype]).at_most(_PREFETCHED_BYTES)
                for offset in self.f.range(0, length, CACHE_LINE_BYTES):
                    (start + offset).prefetch()

    def _begin_row(self) -> None:
        self._compute_invariants()
        for store in self.kernel.stores:
            if (
                store.combine
                and not self._scatters(store)
                and self.kernel.unit_strides[store.operand] == 0
            ):
                type = Type(arithmetic.ELEMENTS[self._dtype(store)], self.lanes)
                first = loops.identity_element(store.combine, self._dtype(store))
                self.totals[store] = self.f.variable(type, first)

    def _scatters(self, store: Store) -> bool:
        return store.shift is not None and self.varies[store.shift]

    def _dtype(self, store: Store) -> str:
        return self.kernel.body[store.value].dtype

    def _narrow_terms(self, sums: Iterable[Store]) -> dict[Store, int]:
        """For each float64 sum of float32 terms, the instruction that gives the term uncast."""
        body = self.kernel.body
        return {
            store: body[store.value].args[0]
            for store in sums
            if (store.combine, *body[store.value][:2]) == ("add", "cast", "float64")
            and body[body[store.value].args[0]].dtype == "float32"
        }

    def _row(self) -> None:
        """Write the loop along one row.

        A float64 sum of float32 terms is added up in float32 over short stretches, which is faster
        and about as accurate.
        """
        f, terms = self.f, self._narrow_terms(self.totals)
        wide = {store: self.totals[store] for store in terms}
        for start in f.range(0, self.columns, _STRETCH) if wide else [f.constant(INT, 0)]:
            self.totals |= {store: f.variable(Type("float", self.lanes)) for store in wide}
            stop = (start + _STRETCH).at_most(self.columns) if wide else self.columns
            for column in f.range(start, stop, self.lanes):
                self._vector(column, terms)
            for store, total in wide.items():
                total.set(total + self.totals[store].cast("fpext", "double"))
        self.totals |= wide

    def _vector(self, column: Register, terms: dict[Store, int]) -> None:
        """Write the body for the vector at `column`.

        Only its loads and stores are written twice, for a whole vector and for a partial one.
        """
        f, body = self.f, self.kernel.body
        plain = {
            number: f.variable(in_memory(each.dtype).vector(self.lanes))
            for number, each in enumerate(body)
            if each.op == "load"
            and self.kernel.unit_strides[each.attr] == 1
            and not any(self.varies[arg] for arg in each.args)
        }
        for mask in self._masks(column):
            for number, variable in plain.items():
                _, dtype, args, operand = body[number]
                variable.set((self._start(operand, dtype, *args) + column).load(self.lanes, mask))
        for number, varies in enumerate(self.varies):
            if number in plain:
                self.values[number] = decode(plain[number].get(), body[number].dtype)
            elif varies:
                self.values[number] = self._compute(number, column)
        for mask in self._masks(column):
            for store in self.kernel.stores:
                value = self.values[terms.get(store, store.value)]
                if (total := self.totals.get(store)) is not None:
                    old = total.get()
                    new = arithmetic.OPERATIONS[str(store.combine)](old, value)
                    total.set(new if mask is None else mask.select(new, old))
                elif self.kernel.unit_strides[store.operand] == 1 and not self._scatters(store):
                    start = self._start(store.operand, self._dtype(store), store.shift)
                    self._put(store, start + column, value, mask)
                elif store.operand in self.kernel.alternating:
                    place, even = self._even_lanes(store.operand, self._dtype(store), column)
                    spread = value.shuffle(value, [k // 2 for k in range(2 * self.lanes)])
                    self._put(store, place, spread, even)
                else:
                    self._put_lanes(store, column, value, mask)

    def _masks(self, column: Register) -> Iterator[Register | None]:
        if not self.kernel.ragged:
            yield None
            return
        left = self.columns - column
        for whole in self.f.either((left >= self.lanes).intrinsic("expect", 1)):
            yield None if whole else self.f.first_lanes(left, self.lanes)

    def _start(self, operand: int, dtype: str, shift: int | None = None) -> Pointer:
        start = self.starts[operand].to(in_memory(dtype))
        return start if shift is None else start + self.values[shift][0]

    def _even_lanes(self, operand: int, dtype: str, column: Register) -> tuple[Pointer, Register]:
        """The address and the mask of a vector of twice the length, for an alternating operand."""
        width = 2 * self.lanes
        mask = self.f.constant(Type("i1", width), [1, 0] * self.lanes)
        if self.kernel.ragged:
            mask &= self.f.first_lanes((self.columns - column) * 2, width)
        return self._start(operand, dtype) + column * 2, mask

    def _put_lanes(
        self, store: Store, column: Register, value: Register, mask: Register | None
    ) -> None:
        """Store a vector one lane at a time, as the lanes' addresses may be far apart or equal."""
        for lane in range(self.lanes):
            with contextlib.nullcontext() if mask is None else self.f.when(mask[lane]):
                offset = (column + lane) * self.column_strides[store.operand]
                place = (self.starts[store.operand] + offset).to(in_memory(self._dtype(store)))
                place += 0 if store.shift is None else self.values[store.shift][lane]
                self._put(store, place, value[lane].splat(1))

    def _put(
        self, store: Store, place: Pointer, value: Register, mask: Register | None = None
    ) -> None:
        if store.combine and not store.uninitialised:
            old = decode(place.load(value.type.lanes, mask), self._dtype(store))
            value = arithmetic.OPERATIONS[store.combine](old, value)
        place.store(encode(value), mask)

    def _compute(self, number: int, column: Register | None) -> Register:
        """Write one instruction for the vector at `column`, or once for the row if it is None."""
        f, (op, dtype, args, operand) = self.f, self.kernel.body[number]
        if op == "iota":
            start = self.starts[operand].value.cast("ptrtoint", "i64")
            if column is None:
                return start.splat(self.lanes)
            stride = self.kernel.unit_strides[operand] or self.column_strides[operand]
            return f.constant(INT.vector(self.lanes), range(self.lanes)) * stride + (
                column * stride + start
            )
        if op != "load":
            operands = [self.values[arg] for arg in args]
            return loop_ops.compute(
                f, self.kernel.body, number, operands, self.lanes, self.kernel.extensions
            )
        if column is None:
            return decode(self._start(operand, dtype, *args)[0].splat(self.lanes), dtype)
        if operand in self.kernel.alternating:
            place, even = self._even_lanes(operand, dtype, column)
            both = place.load(2 * self.lanes, even)
            return both.shuffle(both, range(0, 2 * self.lanes, 2))
        if args and self.kernel.unit_strides[operand] == 0:  # Each lane's shift is within range.
            table, shifts = self._start(operand, dtype), self.values[args[0]]
            return decode(f.vector([table[shifts[lane]] for lane in range(self.lanes)]), dtype)
        elements = []
        for lane in range(self.lanes):  # Lanes past the row's end read its last element again.
            at = (column + lane).at_most(self.columns - 1) if self.kernel.ragged else column + lane
            place = (self.starts[operand] + at * self.column_strides[operand]).to(in_memory(dtype))
            elements.append(place[self.values[args[0]][lane] if args else 0])
        return decode(f.vector(elements), dtype)
