"""Epilogues: pointwise functions, such as bias and ReLU, applied to a result in the cache."""

from __future__ import annotations

from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Table
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.llvm.irbuilder import INT, PTR, Pointer, Register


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

    def __call__(
        self, value: Register, row: Register, column: Register, mask: Register | None = None
    ) -> Register:
        """The epilogue of `value`, a vector of the result at the offset `row + column`."""
        others = [
            self.scalars[extra]
            if kind == "scalar"
            else (extra + (row + column if kind == "full" else column)).load(self.f.lanes, mask)
            for kind, extra in self.extras
        ]
        return self.f.call(self.f.vector_type, "@epilogue", value, *others)


@kernel
def apply_epilogue(f: KernelBuilder, epilogue: Epilogue) -> None:
    """The kernel that applies an epilogue in place to a block of a result.

    The block is the columns from `start` up to `stop` of the rows at the offsets `origin +
    rows[i]`. A row with a negative `rows[i]` is skipped.
    """
    (out,), (extras,), (rows,) = f.pointers(1), f.pointers(1, PTR), f.pointers(1, INT)
    count, origin, start, stop = f.integers(4)
    finish = EpilogueWriter(f, epilogue, extras)
    for i in f.range(0, count):
        with f.when(rows[i] >= 0):
            row = origin + rows[i]
            first = out + row
            for column, mask in f.vector_range(start, stop):
                value = finish((first + column).load(f.lanes, mask), row, column, mask)
                if mask is None:
                    (first + column).store(value)
                else:
                    f.store_first([first + column], [value], stop - column)


def epilogue_closure(vectors: Vectors, epilogue: Epilogue | None) -> Table | None:
    """The closure that applies the epilogue to a block of results, or None if there is none."""
    return apply_epilogue(vectors, epilogue) if epilogue else None


def extra_count(epilogue: Epilogue | None) -> int:
    return len(epilogue.extras) if epilogue else 0
