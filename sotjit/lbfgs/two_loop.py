"""The two-loop recursion, as one native function for histories and vectors of any length.

It multiplies a vector by the inverse Hessian that the history of steps approximates (Nocedal and
Wright, Numerical Optimization, algorithm 7.4).
"""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from sotjit.backends.native.llvm import linker, objects
from sotjit.backends.native.llvm.irbuilder import (
    FLOATS,
    INT,
    PTR,
    FunctionBuilder,
    Pointer,
    Register,
)
from sotjit.backends.native.target import Target
from sotjit.lbfgs.vectors import Scalar, Vector

_UNROLL = 4  # Vectors in each turn of a loop, so that a sum has independent chains.
_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 2)


def multiply(vector: Vector, history: Sequence[int], scale: Scalar) -> Vector:
    """Multiply `vector` by the inverse Hessian in place, and return the first loop's coefficients.

    `history` has three addresses for each step, oldest first: of the gradient's change `y`, of the
    step `s`, and of the number `1 / (y . s)`. `scale` is the diagonal of the initial matrix.
    """
    count, table = len(history) // 3, np.array(history, np.int64)
    coefficients = np.full(count + 1, scale, vector.dtype)
    run, _ = _compiled(vector.dtype)
    run(vector.ctypes.data, table.ctypes.data, coefficients.ctypes.data, len(vector), count)
    return coefficients[:count]


@functools.cache
def _compiled(dtype: np.dtype) -> tuple[Callable[..., None], linker.Library]:
    target = Target.host()
    ir = _write(dtype.name, target.lanes(dtype.itemsize))
    library = linker.link(objects.compile_ir(ir, "two_loop", target))
    return _SIGNATURE(library.address), library


def _write(dtype: str, lanes: int) -> str:
    f, real = FunctionBuilder(), FLOATS[dtype]
    q, table, coefficients = (Pointer(f.parameter(PTR), kind) for kind in (real, INT, real))
    size, count = f.parameter(INT), f.parameter(INT)
    bulk = size - size % (lanes * _UNROLL)

    def chunks() -> Iterator[tuple[int, Register, Register | None]]:
        """Write a loop over a vector. Yields each chunk's chain, offset and mask."""
        for start in f.range(0, bulk, lanes * _UNROLL):
            for chain in range(_UNROLL):
                yield chain, start + chain * lanes, None
        for start in f.range(bulk, size, lanes):
            yield 0, start, f.first_lanes(size - start, lanes)

    def dot_with(x: Pointer) -> Register:
        sums = [f.variable(real.vector(lanes)) for _ in range(_UNROLL)]
        for chain, at, mask in chunks():
            sums[chain].add_product((x + at).load(lanes, mask), (q + at).load(lanes, mask))
        return functools.reduce(operator.add, sums).reduce(operator.add)

    def add_scaled(x: Pointer, factor: Register) -> None:
        for _, at, mask in chunks():
            total = (x + at).load(lanes, mask).fma(factor, (q + at).load(lanes, mask))
            (q + at).store(total, mask)

    def row(index: Register) -> list[Pointer]:
        return [table[index * 3 + k].pointer(real) for k in range(3)]

    for back in f.range(0, count):
        y, s, rho = row(index := count - 1 - back)
        coefficients[index] = alpha = dot_with(s) * rho[0]
        add_scaled(y, -alpha)
    scale = coefficients[count]
    for _, at, mask in chunks():
        (q + at).store((q + at).load(lanes, mask) * scale, mask)
    for index in f.range(0, count):
        y, s, rho = row(index)
        add_scaled(s, coefficients[index] - dot_with(y) * rho[0])
    return f.define("@two_loop")
