"""Lowerings of the quantization ops of saved models, with the roundings of Paddle's CPU kernels.

Every quantized tensor, be it an activation or a weight, gets its whole numbers from `whole`, or
from a cast of int8. So an activation that is quantized and scaled back becomes

    factor = qmax * (1 / scale)      # Has the shape of the scales, so freezing computes it once.
    y = whole(x * factor, -qmax - 1, qmax) * scale / qmax
"""

from __future__ import annotations

import numpy as np

from sotjit.graph.dtypes import FLOATS
from sotjit.graph.ops.quantization import TIES_AWAY, TIES_TO_EVEN
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr
from sotjit.prims.lowerings.registry import lowers

_FLOAT8_LIMITS = 448, 57344  # With these for `qmax`, Paddle rounds to a float of 8 bits.
_BELOW_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))


def whole(x: Expr, low: int, high: int, round_type: int = TIES_TO_EVEN) -> Expr:
    """`x` rounded to a whole number, and then clamped. NaN stays NaN."""
    if round_type == TIES_AWAY:  # Adding a full half would carry the float below it up to 1.
        rounded = p.pointwise(prims.TRUNC, x + p.pointwise(prims.COPYSIGN, _BELOW_HALF, x))
    else:
        rounded = p.pointwise(prims.RINT, x)
    return p.clamp(rounded, low, high)


def _along(scale: Expr, axis: int, x: Expr) -> Expr:
    """The scales in a shape that broadcasts against `x`."""
    return p.reshape(scale, [n if at == axis else 1 for at, n in enumerate(x.shape)])


@lowers("quantize_symmetric", ("float32",))
def quantize(x: Expr, scale: Expr, axis: int, qmax: int, round_type: int) -> Expr:
    p.require(0 < qmax < 2**20 and qmax not in _FLOAT8_LIMITS)
    scale = _along(scale, axis, x)
    factor = qmax * (1 / p.where(scale <= 1e-30, scale + 1e-6, scale))
    if round_type == TIES_TO_EVEN:
        return whole(x * factor, -qmax - 1, qmax)
    # Paddle clips before it scales. The limits then change nothing, but tell passes the range.
    return whole(p.clamp(x, -scale, scale) * factor, -qmax, qmax, TIES_AWAY)


@lowers("dequantize_symmetric", FLOATS)
def dequantize(x: Expr, scale: Expr, axis: int, qmax: float) -> Expr:
    scaled = x * _along(scale, axis, x)
    return scaled if qmax == 1 else scaled / qmax


@lowers("whole_weight", ("float32",))
def whole_weight(x: Expr) -> Expr:
    return whole(x, -128, 127)


@lowers("abs_max_scale", ("float32",))
def abs_max_scale(x: Expr, axis: int) -> Expr:
    """Paddle searches each run of elements by comparisons, so a NaN counts only if it is first.

    Along axis 1, it then skips that whole run.
    """
    magnitudes = first = p.absolute(x)
    run = range(max(axis + 1, 0), x.rank)
    for each in run:
        first = p.narrow(first, each, 0, 1)
    peaks = p.reduce(prims.MAX, p.where(magnitudes.equals(magnitudes), magnitudes, 0), run)
    if axis == 1:
        return p.reduce(prims.MAX, p.where(first.equals(first), peaks, 0), [0])
    return p.where(first.equals(first), peaks, first)
