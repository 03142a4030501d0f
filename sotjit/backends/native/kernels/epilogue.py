"""Applies a pointwise function to a block of results while it is still in the cache."""

from __future__ import annotations

from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Table
from sotjit.backends.native.kernels.kernel import Kernel, Vectors, kernel
from sotjit.backends.native.llvm.irbuilder import INT, PTR


class Epilogue(NamedTuple):
    """`ir` defines `@epilogue`, a function of the result and the extra operands, all vectors.

    An extra is "column" (one value for each column or channel), "full" (laid out as the result)
    or "scalar".
    """

    ir: str
    extras: tuple[str, ...] = ()


@kernel
def finish_block(f: Kernel, epilogue: Epilogue) -> None:
    """Rewrite some columns of the rows at `origin + rows[i]`. It skips negative offsets."""
    (out,), (extras,), (rows,) = f.pointers(1), f.pointers(1, PTR), f.pointers(1, INT)
    count, origin, start, stop = f.integers(4)
    f.support = epilogue.ir
    operands = f.operands(extras, len(epilogue.extras))
    for i in f.range(0, count):
        with f.when(rows[i] >= 0):
            row = origin + rows[i]
            starts = [
                extra + row if kind == "full" else extra
                for kind, extra in zip(epilogue.extras, operands)
            ]
            for column, mask in f.vectors(start, stop):
                values = [
                    extra[0].splat(f.lanes)
                    if kind == "scalar"
                    else (extra + column).load(f.lanes, mask)
                    for kind, extra in zip(epilogue.extras, starts)
                ]
                place = out + row + column
                place.store(f.call(f.wide, "@epilogue", place.load(f.lanes, mask), *values), mask)


def finisher(vectors: Vectors, epilogue: Epilogue | None) -> Table | None:
    return finish_block(vectors, epilogue) if epilogue else None


def extra_count(epilogue: Epilogue | None) -> int:
    return len(epilogue.extras) if epilogue else 0
