"""The table of microkernels, and the choice among them for a target.

Another instruction set needs a `DotInstruction` in `llvm/dots.py` and a row here for each weight
dtype. The code that blocks, packs and threads a GEMM reads all that it needs from the row.
"""

from __future__ import annotations

import functools

from sotjit.backends.native.kernels.microkernels import floats, integers, pairs
from sotjit.backends.native.kernels.microkernels.interface import Microkernel
from sotjit.backends.native.llvm.dots import (
    FMA,
    PMADDUBSW,
    PMADDWD,
    PORTABLE,
    SDOT,
    VDPBF16PS,
    VPDPBUSD,
)
from sotjit.backends.native.target import Target
from sotjit.graph.dtypes import ITEM_SIZES

_FLOAT = floats.pack_panel, floats.gemm, floats.gemv, False
_PAIRED = pairs.pack_panel, floats.gemm, floats.gemv, False
_QUANTISED = integers.pack_panel, integers.gemm, integers.gemv, True

# For each weight dtype, the first row that runs on the target is the best. A float tile takes three
# quarters of the registers, and leaves the rest to a row of `b` and an element of `a`.
# fmt: off
MICROKERNELS = (
    #           input      weight      accumulator mr nr kr
    Microkernel("float32", "float32",  "float32",  6, 4, 1, FMA, *_FLOAT, registers=32),
    Microkernel("float32", "float32",  "float32",  6, 2, 1, FMA, *_FLOAT),
    Microkernel("float64", "float64",  "float64",  6, 4, 1, FMA, *_FLOAT, registers=32),
    Microkernel("float64", "float64",  "float64",  6, 2, 1, FMA, *_FLOAT),
    Microkernel("float32", "float16",  "float32",  6, 4, 1, FMA, *_FLOAT, registers=32),
    Microkernel("float32", "float16",  "float32",  6, 2, 1, FMA, *_FLOAT),
    Microkernel("bfloat16", "bfloat16", "float32", 6, 4, 2, VDPBF16PS, *_PAIRED,
                "avx512bf16", (64,)),
    Microkernel("float32", "bfloat16", "float32",  6, 4, 1, FMA, *_FLOAT, registers=32),
    Microkernel("float32", "bfloat16", "float32",  6, 2, 1, FMA, *_FLOAT),

    Microkernel("int8",  "int8", "int32", 4, 2, 4, VPDPBUSD,  *_QUANTISED, "avx512vnni", (64,)),
    Microkernel("int8",  "int8", "int32", 4, 2, 4, VPDPBUSD,  *_QUANTISED, "avxvnni", (16, 32)),
    Microkernel("int8",  "int8", "int32", 4, 2, 4, SDOT,      *_QUANTISED, "dotprod", (16,)),
    Microkernel("int16", "int8", "int32", 4, 2, 2, PMADDWD,   *_QUANTISED, "avx512bw", (64,)),
    Microkernel("int16", "int8", "int32", 4, 2, 2, PMADDWD,   *_QUANTISED, "ssse3", (16, 32)),
    Microkernel("int16", "int8", "int32", 4, 2, 2, PORTABLE,  *_QUANTISED),

    # `PMADDUBSW` adds in 16 bits, which hold the sums of a block only for weights of 4 bits.
    Microkernel("int8",  "int4", "int32", 4, 2, 4, VPDPBUSD,  *_QUANTISED, "avx512vnni", (64,)),
    Microkernel("int8",  "int4", "int32", 4, 2, 4, VPDPBUSD,  *_QUANTISED, "avxvnni", (16, 32)),
    Microkernel("int8",  "int4", "int32", 4, 2, 4, SDOT,      *_QUANTISED, "dotprod", (16,)),
    Microkernel("int8",  "int4", "int32", 4, 2, 4, PMADDUBSW, *_QUANTISED, "avx512bw", (64,)),
    Microkernel("int8",  "int4", "int32", 4, 2, 4, PMADDUBSW, *_QUANTISED, "ssse3", (16, 32)),
    Microkernel("int16", "int4", "int32", 4, 2, 2, PORTABLE,  *_QUANTISED),
)
# fmt: on


@functools.cache
def select(target: Target, weight_dtype: str, rounds_inputs: bool = False) -> Microkernel:
    """The best microkernel that the target can run for weights of this dtype.

    It takes its inputs in bfloat16 only if it `rounds_inputs`.
    """
    rows = (x for x in MICROKERNELS if rounds_inputs or x.input_dtype != "bfloat16")
    row = next(x for x in rows if x.weight_dtype == weight_dtype and x.runs_on(target))
    return row._replace(lanes=target.lanes(ITEM_SIZES[row.accumulator_dtype]))


@functools.cache
def for_words(target: Target) -> Microkernel:
    """The microkernel that sums a whole depth in int32, for `integer_gemm`.

    It is the float32 tile with the instruction for int8 weights. An element of either operand is a
    word of `kr` integers. If the instruction has an unsigned factor, that is the input.
    """
    dot = select(target, "int8")
    accumulate = dot.instruction.accumulate
    swapped = dot.instruction._replace(accumulate=lambda sums, b, a: accumulate(sums, a, b))
    return select(target, "float32")._replace(
        input_dtype=dot.input_dtype,
        weight_dtype=dot.input_dtype,
        accumulator_dtype=dot.accumulator_dtype,
        kr=dot.kr,
        instruction=swapped,
    )
