"""Which inputs a compiled program takes, beyond those that its file declares.

Paddle's predictor checks no declared size, rank or dtype: each op gets what it is given. Sizes and
ranks need nothing from us, as ops are traced on the real tensors. Dtypes do, because eager ops
promote their operands where static ones refuse them.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from sotjit.graph.dtypes import FLOATS
from sotjit.paddle_compat import versions
from sotjit.saved.program import Move, OpCall, Ops, Program, Slot, statements

_INDEX_DTYPES = {"int32", "int64"}
# The ops whose result has elements of their operand, and those that take any dtype.
_MOVEMENTS = {"assign", "flatten", "reshape", "squeeze", "unsqueeze"}
_UNTYPED = {"cast", "full_like", "shape", "shape64"}


def dtype_of(data: Any, declared: str) -> str:
    """The dtype's name for an array or tensor. A uint16 array is bfloat16 if that is `declared`."""
    name = versions.name_of(data.dtype)
    is_bits = isinstance(data, np.ndarray | np.generic) and name == "uint16"
    return declared if is_bits and declared == "bfloat16" else name


def accepted_dtypes(program: Program, slot: Slot, is_legacy: bool) -> set[str]:
    """The dtypes that a program's input may have: the declared one, or for indices either width.

    Paddle's old executor picks kernels by the real dtype, and its new one by the declared one.
    """
    spec = program.specs[slot.number]
    assert spec
    if spec.dtype in _INDEX_DTYPES and (is_legacy or _is_only_an_index(program, slot)):
        return _INDEX_DTYPES
    return {spec.dtype}


def _is_only_an_index(program: Program, start: Slot) -> bool:
    """Whether an integer input is used only as indices, so that its width does not matter."""
    reached, size = {start}, 0
    while size < len(reached):  # A loop may carry them back to an earlier statement.
        size = len(reached)
        for statement in statements(program.body):
            if isinstance(statement, Move):
                pairs = zip(statement.targets, statement.sources)
                reached.update([target for target, source in pairs if source in reached])
            for call in statement.calls if isinstance(statement, Ops) else ():
                if call.name in _MOVEMENTS:
                    reached.update(filter(None, call.results) if call.reads[0] in reached else ())
                elif not (reached.isdisjoint(call.reads) or _takes_either(program, call)):
                    return False
    return True


def _takes_either(program: Program, call: OpCall) -> bool:
    """Whether an op treats int32 and int64 alike. Beside floats, they are indices or lengths."""
    specs = (program.specs[slot.number] for slot in call.reads)
    return call.name in _UNTYPED or any(spec and spec.dtype in FLOATS for spec in specs)
