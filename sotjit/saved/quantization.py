"""Converts Paddle's quantisation ops, for both formats of program, and finds quantised weights.

Each op becomes some of three steps: find the scales, quantise, and scale back. For example,

    fake_quantize_dequantize_abs_max(x)      scale = abs_max_scale(x)
                                             whole = quantize_symmetric(x, scale)
                                             dequantize_symmetric(whole, scale)

The converters are for ops in test mode. Like Paddle's CPU kernels, they ignore zero points and
`qmin`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from sotjit.graph.ops.quantization import (
    TIES_AWAY,
    TIES_TO_EVEN,
    abs_max_scale,
    dequantize_symmetric,
    quantize_symmetric,
)
from sotjit.paddle_compat.framework import DataType
from sotjit.paddle_compat.ops import c_ops
from sotjit.saved.program import Program, Slot, Unsupported, calls_in
from sotjit.saved.program_builder import ProgramBuilder

PER_TENSOR = -1


def _qmax(bits: int) -> int:
    if not 1 < bits <= 16:
        raise Unsupported(f"it quantises to {bits} bits")
    return 2 ** (bits - 1) - 1


def _check(axis: int, round_type: int = TIES_TO_EVEN) -> None:
    if axis > 1:
        raise Unsupported(f"it quantises along axis {axis}")
    if round_type not in (TIES_TO_EVEN, TIES_AWAY):
        raise Unsupported(f"it quantises with the round_type {round_type}")


def quantize_linear(
    w: ProgramBuilder, x: Slot, scale: Slot, axis: int, qmax: int, round_type: int, observes: bool
) -> None:
    _check(axis, round_type)
    if observes:
        w.call(c_ops.assign, x, results=w.results[:1])
    else:
        w.call(quantize_symmetric, x, scale, axis, qmax, round_type, results=w.results[:1])


def dequantize_linear(
    w: ProgramBuilder, x: Slot, scale: Slot, axis: int, qmax: int, observes: bool
) -> None:
    _check(axis)
    if observes:
        w.call(c_ops.assign, x, results=w.results[:1])
    else:
        floats = w.call(c_ops.cast, x, getattr(DataType, w.spec(scale).dtype.upper()))
        w.call(dequantize_symmetric, floats, scale, axis, qmax, results=w.results[:1])


def fake_quantize(
    w: ProgramBuilder,
    x: Slot,
    scale: Slot | None,
    axis: int | None,
    bits: int,
    round_type: int,
    scales_back: bool,
) -> None:
    """Without a `scale`, the op finds one in `x`, and gives it as its second result."""
    if axis is not None and axis < 0:
        raise Unsupported(f"it quantises along axis {axis}")
    axis, qmax, out = PER_TENSOR if axis is None else axis, _qmax(bits), w.results[:1]
    _check(axis, round_type)
    scale = scale or w.call(abs_max_scale, x, axis, results=w.results[1:2])
    arguments = x, scale, axis, qmax, round_type
    whole = w.call(quantize_symmetric, *arguments, results=() if scales_back else out)
    if scales_back:
        w.call(dequantize_symmetric, whole, scale, axis, qmax, results=out)


def fake_dequantize(w: ProgramBuilder, x: Slot, scale: Slot, max_range: float) -> None:
    w.last(dequantize_symmetric, x, scale, PER_TENSOR, max_range)


def fake_dequantize_channels(
    w: ProgramBuilder,
    x: Slot,
    scales: Sequence[Slot],
    bits: Sequence[int],
    axis: int,
    result_axis: int,
) -> None:
    """With one scale `x` is a weight. With two it is a product, and the second is its input's."""
    if len(scales) == 1 and bits and axis in (0, 1):
        w.last(dequantize_symmetric, x, scales[0], axis, _qmax(bits[0]))
    elif len(scales) == 2 <= len(bits) and result_axis > 0:
        x = w.call(dequantize_symmetric, x, scales[0], result_axis, 1)
        fake_dequantize(w, x, scales[1], _qmax(bits[0]) * _qmax(bits[1]))
    else:
        raise Unsupported("its op fake_channel_wise_dequantize_max_abs has unusual scales")


def is_quantized(program: Program) -> bool:
    return any(call.target is dequantize_symmetric for call in calls_in(program.body))


def may_be_int8(program: Program) -> set[Slot]:
    """The weights that a file may store as int8, whatever dtype the program declares.

    Paddle's exporter does so without a word. Only the cast of `dequantize_linear` may read them.
    """
    if not is_quantized(program):
        return set()
    others = (call for call in calls_in(program.body) if call.target is not c_ops.cast)
    return set(program.weights.values()).difference(*(call.reads for call in others))


def is_whole_weight(weight: Any) -> bool:
    """Whether a matrix or a filter of floats holds only numbers that int8 could hold."""
    if weight.dtype != paddle.float32 or weight.ndim < 2:
        return False
    data = weight.numpy()
    return np.array_equal(data, np.rint(data).clip(-128, 127))
