"""What a quantized export's weights are like, where its program does not say or is wrong.

Paddle's exporters replace a weight's data and leave its declaration as it was.
"""

from __future__ import annotations

import numpy as np
import paddle

from sotjit.graph.ops.quantization import dequantize_symmetric, quantize_symmetric
from sotjit.paddle_compat.ops import c_ops
from sotjit.saved.program import Program, Slot, calls_in


def is_quantized(program: Program) -> bool:
    return any(call.target is dequantize_symmetric for call in calls_in(program.body))


def may_be_int8(program: Program) -> set[Slot]:
    """The weights that may be stored as int8: only casts read them, as in `dequantize_linear`."""
    if not is_quantized(program):
        return set()
    others = (call for call in calls_in(program.body) if call.target is not c_ops.cast)
    return set(program.weights.values()).difference(*(call.reads for call in others))


def scales(program: Program) -> set[Slot]:
    """The weights that are only read as scales. They may be stored in any shape."""
    found = set(program.weights.values())
    for call in calls_in(program.body):
        has_scale = call.target in (quantize_symmetric, dequantize_symmetric)
        found.difference_update(call.reads[:1] if has_scale else call.reads)
    return found


def is_integral(weight: paddle.Tensor) -> bool:
    """Whether a matrix or a filter of floats holds only numbers that int8 could hold."""
    if weight.dtype != paddle.float32 or weight.ndim < 2:
        return False
    data = weight.numpy()
    return np.array_equal(data, np.rint(data).clip(-128, 127))
