"""Turns the int32 sums of an integer GEMM into floats, in place.

    out[m, n] = (sums[m, n] - zero[m] * total[n]) * scale[m] + base[n]

`total[n]` is the sum of column n of the weights, which cancels the inputs' zero point. `base` is
the product of any centre that was taken off the rows. A centre can be far larger than what is left,
so it is also multiplied by the weights' *remainders*: what rounding took from them, in 8 more bits.
"""

from __future__ import annotations

import functools
from typing import Literal, TypeAlias

from sotjit.backends.native.kernels.epilogue import (
    STRIP,
    Epilogue,
    EpilogueWriter,
    ResultBlock,
)
from sotjit.backends.native.kernels.kernel import KernelBuilder, kernel
from sotjit.backends.native.kernels.words import FINER
from sotjit.backends.native.llvm.irbuilder import INT, Register

Rounding: TypeAlias = Literal["whole", "scaled", "centred"]  # What was done to the inputs.

# What `dequantize` reads before the epilogue's extras: the totals, scales, zero points and bases.
OWN_EXTRAS = 4


def _corrected(sums: Register, zero: Register, totals: Register) -> Register:
    """A vector of int32 sums as floats, less what the inputs' zero point added."""
    return (-zero).fma(totals, sums.cast("bitcast", "i32").cast("sitofp", "float"))


@kernel
def dequantize(
    f: KernelBuilder, epilogue: Epilogue | None, by_row: bool, rounding: Rounding
) -> None:
    """The kernel that turns a `ResultBlock` of sums into floats, and applies any epilogue.

    Its last parameter is the number of the block's first row. Unless each row has a scale of its
    own, `f["rows"]` in a row share one.
    """
    block, (first,) = ResultBlock(f), f.integers(1)
    totals, scales, zeros, bases = f.operands(block.extras, OWN_EXTRAS)
    writer = epilogue and EpilogueWriter(f, epilogue, block.extras + OWN_EXTRAS)
    own_scales, own_zeros = (f.array(f.element, STRIP) for _ in range(2))

    def finish_columns(
        start: Register, end: Register, column: Register, mask: Register | None
    ) -> None:
        total, finish = (totals + column).load(f.lanes, mask), writer and writer.at(column, mask)
        base = (bases + column).load(f.lanes, mask) if rounding == "centred" else None

        def to_floats(k: Register, sums: Register, row: Register) -> Register:
            x = _corrected(sums, own_zeros[k].splat(f.lanes), total)
            if rounding != "whole":
                x = x * own_scales[k] if base is None else x.fma(own_scales[k], base)
            return finish(x, row) if finish else x

        for k in f.range(0, end - start):
            block.update(start + k, column, mask, functools.partial(to_floats, k))

    for start, end in block.strips():
        for i in f.range(start, end):
            at = first + i if by_row else (first + i) // f["rows"]
            own_scales[i - start], own_zeros[i - start] = scales[at], zeros[at]
        for column, mask in block.columns():
            finish_columns(start, end, column, mask)


@kernel
def multiply_centre(f: KernelBuilder) -> None:
    """The kernel that computes `bases`: a quantized centre times both planes of the weights."""
    words, scales, zeros, totals, panels, bases, finer = f.pointers(7)
    start, stop = f.integers(2)
    planes = (bases, f.constant(INT, 0), 1), (finer, f["plane"], 1 / FINER)
    for sums, plane, _ in planes:  # It needs neither scratch nor extras.
        arrays = words, panels + plane, sums, sums, sums
        f.invoke(f["multiply"], *arrays, 0, 1, start, stop, f["words"], 0, 0, 0)
    for n in f.range(start, stop, f.lanes):
        coarse, fine = (
            _corrected((sums + n).load(f.lanes), zeros[0], (totals + (plane + n)).load(f.lanes))
            * (scales[0] * unit)
            for sums, plane, unit in planes
        )
        (bases + n).store(coarse + fine)
