"""Converts Paddle's quantization ops, for both formats of program.

Each op becomes some of three steps: find the scales, quantize, and scale back. For example,

    fake_quantize_dequantize_abs_max(x)      scale = abs_max_scale(x)
                                             whole = quantize_symmetric(x, scale)
                                             dequantize_symmetric(whole, scale)

The converters are for ops in test mode. Like Paddle's CPU kernels, they ignore zero points and
`qmin`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sotjit.graph.ops.quantization import (
    TIES_AWAY,
    TIES_TO_EVEN,
    abs_max_scale,
    dequantize_symmetric,
    quantize_symmetric,
)
from sotjit.paddle_compat.framework import DataType
from sotjit.paddle_compat.ops import c_ops
from sotjit.saved.program import Slot, Unsupported
from sotjit.saved.program_builder import ProgramBuilder

PER_TENSOR = -1


def _qmax(bits: int) -> int:
    if not 1 < bits <= 16:
        raise Unsupported(f"it quantizes to {bits} bits")
    return 2 ** (bits - 1) - 1


def _check(axis: int, round_type: int = TIES_TO_EVEN) -> None:
    if axis > 1:
        raise Unsupported(f"it quantizes along axis {axis}")
    if round_type not in (TIES_TO_EVEN, TIES_AWAY):
        raise Unsupported(f"it quantizes with the round_type {round_type}")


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
        raise Unsupported(f"it quantizes along axis {axis}")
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


# Programs of Paddle's IR

_SCALES_BACK = "fake_quantize_dequantize", "fake_channel_wise_quantize_dequantize"
_FINDS_SCALES = """fake_channel_wise_quantize_dequantize_abs_max fake_quantize_abs_max
    fake_quantize_dequantize_abs_max""".split()
# In test mode, these set only their first result.
CALIBRATED = """dequantize_linear fake_quantize_dequantize_moving_average_abs_max
    fake_quantize_moving_average_abs_max fake_quantize_range_abs_max moving_average_abs_max_scale
    quantize_linear""".split()


def convert(w: ProgramBuilder, op: str, o: Mapping[str, Any]) -> bool:
    """Convert an op of Paddle's IR, if it is one of quantization that keeps no state."""
    is_test = o.get("is_test", False)
    if op == "dequantize_linear":
        dequantize_linear(w, *(o[k] for k in "x scale quant_axis qmax only_observer".split()))
    elif op == "quantize_linear" and is_test:
        names = "x scale quant_axis qmax round_type only_observer".split()
        quantize_linear(w, *(o[name] for name in names))
    elif op == "moving_average_abs_max_scale" and is_test:
        w.call(c_ops.assign, o["x"], results=w.results[:1])
    elif op in (CALIBRATED if is_test else _FINDS_SCALES):
        options = o.get("quant_axis"), o["bit_length"], o["round_type"]
        fake_quantize(w, o["x"], o.get("in_scale"), *options, op.startswith(_SCALES_BACK))
    elif op == "fake_dequantize_max_abs":
        fake_dequantize(w, o["x"], o["scale"], o["max_range"])
    elif op == "fake_channel_wise_dequantize_max_abs":
        names = "x scales quant_bits quant_axis x_num_col_dims".split()
        fake_dequantize_channels(w, *(o[name] for name in names))
    else:
        return False
    return True


def deleted_by_predictor(pir: Any) -> set[int]:
    """The ids of the `quantize_linear` and `dequantize_linear` ops that Paddle's predictor deletes.

    It deletes each pair. On any other `dequantize_linear` it fails or gives nonsense, so there is
    no result to match, and all ops are left to do what they mean.
    """
    ids = set()
    for op in _walk(pir.global_block()):
        if op.name() == "pd_op.dequantize_linear":
            whole = op.operand_source(0)
            first = whole.get_defining_op()
            is_pair = first and first.name() == "pd_op.quantize_linear" and whole.has_one_use()
            if not (is_pair and first.operand_source(1).persistable):
                return set()
            ids |= {first.id(), op.id()}
    return ids


def _walk(block: Any) -> Iterator[Any]:
    for op in block.ops:
        yield op
        for inner in op.blocks():
            yield from _walk(inner)
