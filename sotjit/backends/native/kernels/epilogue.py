"""Applies a pointwise function to a block of results while it is still in the cache."""

from __future__ import annotations

from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Table
from sotjit.backends.native.kernels.kernel import Kernel, Vectors, kernel
from sotjit.backends.native.llvm.irbuilder import INT, PTR, Pointer, Register


class Epilogue(NamedTuple):
    """`ir` defines `@epilogue`, a function of the result and the extra operands, all vectors.

    An extra is "column" (one value for each column or channel), "full" (laid out as the result)
    or "scalar".
    """

    ir: str
    extras: tuple[str, ...] = ()


class EpilogueWriter:
    """Applies an epilogue to vectors of results, while a kernel is being written."""

    def __init__(self, f: Kernel, epilogue: Epilogue, extras: Pointer) -> None:
        f.support, self.f = epilogue.ir, f
        self.extras = list(zip(epilogue.extras, f.operands(extras, len(epilogue.extras))))
        self.scalars = {x: x[0].splat(f.lanes) for kind, x in self.extras if kind == "scalar"}

    def __call__(
        self, value: Register, row: Register, column: Register, mask: Register | None = None
    ) -> Register:
        """`row` is an offset in the result."""
        others = [
            self.scalars[extra]
            if kind == "scalar"
            else (extra + (row + column if kind == "full" else column)).load(self.f.lanes, mask)
            for kind, extra in self.extras
        ]
        return self.f.call(self.f.wide, "@epilogue", value, *others)


@kernel
def finish_block(f: Kernel, epilogue: Epilogue) -> None:
    """Rewrite some columns of the rows at `origin + rows[i]`. It skips negative offsets."""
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


def finisher(vectors: Vectors, epilogue: Epilogue | None) -> Table | None:
    return finish_block(vectors, epilogue) if epilogue else None


def extra_count(epilogue: Epilogue | None) -> int:
    return len(epilogue.extras) if epilogue else 0
