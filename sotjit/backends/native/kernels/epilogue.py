"""Epilogues: pointwise functions, such as bias and ReLU, applied to a result in the cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from sotjit.backends.native.executable.descriptors import Table
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.llvm.irbuilder import INT, PTR, Pointer, Register

# From a vector of a result and its row's offset, to its new value.
RowFunction: TypeAlias = Callable[[Register, Register], Register]
STRIP = 8  # Rows that share the loads of a column's operands. They fit in one set of the cache.


class Epilogue(NamedTuple):
    """A pointwise function that a kernel applies to its result, as LLVM IR.

    `ir` defines `@epilogue`, which takes a vector of the result and one of each extra operand.
    `extras` gives each one's layout: "column" (a value for each column or channel), "full" (laid
    out like the result) or "scalar".
    """

    ir: str
    extras: tuple[str, ...] = ()


class EpilogueWriter:
    """Writes the calls of an epilogue, with the loads of its extra operands, into a kernel."""

    def __init__(self, f: KernelBuilder, epilogue: Epilogue, extras: Pointer) -> None:
        f.support, self.f = epilogue.ir, f
        self.extras = list(zip(epilogue.extras, f.operands(extras, len(epilogue.extras))))
        self.scalars = {x: x[0].splat(f.lanes) for kind, x in self.extras if kind == "scalar"}

    def at(self, column: Register, mask: Register | None = None) -> RowFunction:
        """The epilogue for a vector of columns. What all rows share is loaded here, once."""
        f = self.f
        columns = {
            x: (x + column).load(f.lanes, mask) for kind, x in self.extras if kind == "column"
        }
        shared = self.scalars | columns

        def finish(value: Register, row: Register) -> Register:
            others = [
                shared[x] if x in shared else (x + (row + column)).load(f.lanes, mask)
                for _, x in self.extras
            ]
            return f.call(f.vector_type, "@epilogue", value, *others)

        return finish

    def __call__(
        self, value: Register, row: Register, column: Register, mask: Register | None = None
    ) -> Register:
        """The epilogue of `value`, a vector of the result at the offset `row + column`."""
        return self.at(column, mask)(value, row)


class ResultBlock:
    """The parameters of a kernel that finishes a block of a result in place.

    The block is the columns from `start` up to `stop` of the rows at the offsets `origin +
    rows[i]`. A row with a negative `rows[i]` is skipped.
    """

    def __init__(self, f: KernelBuilder) -> None:
        self.f = f
        (self.out,), (self.extras,) = f.pointers(1), f.pointers(1, PTR)
        (self.offsets,) = f.pointers(1, INT)
        self.count, self.origin, self.start, self.stop = f.integers(4)

    def strips(self) -> Iterator[tuple[Register, Register]]:
        """Write a loop over the rows, `STRIP` at a time. It yields the first and the end row."""
        for first in self.f.range(0, self.count, STRIP):
            yield first, (first + STRIP).at_most(self.count)

    def columns(self) -> Iterator[tuple[Register, Register | None]]:
        return self.f.vector_range(self.start, self.stop)

    def update(
        self, i: Register, column: Register, mask: Register | None, function: RowFunction
    ) -> None:
        """Write code that replaces one vector of row `i`."""
        f = self.f
        with f.when((offset := self.offsets[i]) >= 0):
            place = self.out + self.origin + column + offset
            value = function(place.load(f.lanes, mask), self.origin + offset)
            if mask is None:
                place.store(value)
            else:
                f.store_first([place], [value], self.stop - column)


@kernel
def apply_epilogue(f: KernelBuilder, epilogue: Epilogue) -> None:
    """The kernel that applies an epilogue in place to a `ResultBlock`."""
    block = ResultBlock(f)
    writer = EpilogueWriter(f, epilogue, block.extras)
    for first, end in block.strips():
        for column, mask in block.columns():
            finish = writer.at(column, mask)
            for i in f.range(first, end):
                block.update(i, column, mask, finish)


def epilogue_closure(vectors: Vectors, epilogue: Epilogue | None) -> Table | None:
    """The closure that applies the epilogue to a block of results, or None if there is none."""
    return apply_epilogue(vectors, epilogue) if epilogue else None


def extra_count(epilogue: Epilogue | None) -> int:
    return len(epilogue.extras) if epilogue else 0
