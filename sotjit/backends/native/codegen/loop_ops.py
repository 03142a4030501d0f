"""Writes the LLVM IR of a loop body's arithmetic, for loop kernels and for epilogues."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from sotjit.backends.native.kernels.epilogue import Epilogue
from sotjit.backends.native.kernels.kernel import Vectors
from sotjit.backends.native.llvm.arithmetic import ELEMENTS, OPERATIONS, cast
from sotjit.backends.native.llvm.irbuilder import FLOATS, FunctionBuilder, Register, Type
from sotjit.backends.native.schedule.launches import FusedLoop
from sotjit.backends.native.schedule.loops import LoopOp
from sotjit.graph import dtypes


def compute(
    function: FunctionBuilder,
    body: Sequence[LoopOp],
    number: int,
    args: Sequence[Register],
    lanes: int,
    converts_halves: bool,
) -> Register:
    """Write instruction `number` of a loop's body, which is neither a load nor an iota."""
    op, dtype, sources, attr = body[number]
    if op == "const":
        value = (
            float(attr) if dtype in dtypes.FLOATS else int({"True": 1, "False": 0}.get(attr, attr))
        )
        return function.constant(Type(ELEMENTS[dtype], lanes), value)
    if op == "cast":
        return cast(args[0], body[sources[0]].dtype, dtype, converts_halves)
    return OPERATIONS[op](*args)


@functools.lru_cache(maxsize=256)
def epilogue_of(loop: FusedLoop, vectors: Vectors) -> Epilogue:
    """The body of a fused loop as an LLVM function of vectors, which the kernel inlines."""
    function, lanes, converts_halves = (
        FunctionBuilder(),
        vectors.lanes,
        vectors.target.converts_halves,
    )
    loaded = {k: function.parameter(FLOATS[vectors.dtype].vector(lanes)) for k in loop.loads}
    values: list[Register] = []
    for number, (op, _, args, attr) in enumerate(loop.body):
        if op == "load":
            values.append(loaded[attr])
        else:
            operands = [values[arg] for arg in args]
            values.append(compute(function, loop.body, number, operands, lanes, converts_halves))
    return Epilogue(
        function.define("@epilogue", values[loop.result], inline=True), loop.extra_kinds
    )
