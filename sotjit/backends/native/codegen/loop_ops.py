"""Writes the LLVM IR of a loop body's arithmetic, for loop kernels and for epilogues."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from sotjit.backends.native.kernels.epilogue import Epilogue
from sotjit.backends.native.kernels.kernel import Vectors
from sotjit.backends.native.llvm import avx512
from sotjit.backends.native.llvm.arithmetic import ELEMENTS, OPERATIONS, cast
from sotjit.backends.native.llvm.irbuilder import FLOATS, FunctionBuilder, Register, Type
from sotjit.backends.native.schedule.launches import FusedLoop
from sotjit.backends.native.schedule.loops import LoopOp
from sotjit.backends.native.target import Target
from sotjit.graph import dtypes


class Extensions(NamedTuple):
    """The instructions of a target that the code of a loop's arithmetic depends on."""

    converts_halves: bool
    avx512: bool

    @classmethod
    def of(cls, target: Target) -> Extensions:
        return cls(target.machine.converts_halves, target.machine.has("avx512f"))


def compute(
    function: FunctionBuilder,
    body: Sequence[LoopOp],
    number: int,
    args: Sequence[Register],
    lanes: int,
    extensions: Extensions,
) -> Register:
    """Write instruction `number` of a loop's body, which is neither a load nor an iota."""
    op, dtype, sources, attr = body[number]
    if op == "const":
        value = (
            float(attr) if dtype in dtypes.FLOATS else int({"True": 1, "False": 0}.get(attr, attr))
        )
        return function.constant(Type(ELEMENTS[dtype], lanes), value)
    if op == "cast":
        return cast(args[0], body[sources[0]].dtype, dtype, extensions.converts_halves)
    if extensions.avx512 and dtype == "float32" and op in avx512.FUNCTIONS:
        return avx512.FUNCTIONS[op](*args)
    return OPERATIONS[op](*args)


@functools.lru_cache(maxsize=256)
def epilogue_of(loop: FusedLoop, vectors: Vectors) -> Epilogue:
    """The body of a fused loop as an LLVM function of vectors, which the kernel inlines."""
    function, lanes, extensions = FunctionBuilder(), vectors.lanes, Extensions.of(vectors.target)
    loaded = {k: function.parameter(FLOATS[vectors.dtype].vector(lanes)) for k in loop.loads}
    values: list[Register] = []
    for number, (op, _, args, attr) in enumerate(loop.body):
        if op == "load":
            values.append(loaded[attr])
        else:
            operands = [values[arg] for arg in args]
            values.append(compute(function, loop.body, number, operands, lanes, extensions))
    return Epilogue(
        function.define("@epilogue", values[loop.result], inline=True), loop.extra_kinds
    )
