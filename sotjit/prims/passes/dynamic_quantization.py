"""Dynamic quantization: runs frozen convolutions and products in integers, for `precision="int8"`.

    before:  y = conv(x, w)

    after:   once:       f = sqrt(max(abs(w)))           for each input channel
                         s = max(abs(w / f)) / 127       for each output channel
             each call:  y = integer_conv(x, w / f / s, f) * s

The kernel multiplies `x` by `f`, and rounds it on scales that it takes from the data, so nothing is
calibrated. `f` is *channel equalisation*. A channel with large weights would set their scale for
all the other channels, so half of its excess moves to the input.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from sotjit.graph.sizes import hint
from sotjit.prims import build as p
from sotjit.prims import integer_products
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Conv
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.passes.freezing import constants_of

_SMALLEST = 2.0**-100
_FEWEST_TERMS, _FEWEST_OUTPUTS = 32, 16  # With fewer, rounding the input costs what integers save.


def quantize_products(computation: Computation) -> Computation:
    if not (computation.frozen and computation.int8_window):
        return computation
    constants = constants_of(computation)

    def rule(value: Expr, args: Sequence[Expr]) -> Expr | None:
        if integer_products.can_compute(value) and constants.get(value.args[1]):
            return _quantized(value, *args) if _gains(value, computation) else None
        return None

    return computation.rewritten(rule, known=constants)


def _gains(product: Expr, computation: Computation) -> bool:
    """Whether integers are faster."""
    w = product.args[1]
    outputs = hint(w.shape[integer_products.weight_axes(product)[0]])
    if outputs < _FEWEST_OUTPUTS or w.count // outputs < _FEWEST_TERMS:
        return False
    if product.prim is prims.MATMUL:
        return computation.weight_format == "fp32"
    if (
        math.prod(product.args[0].shape[2:]) == 1
    ):  # A pooled image, whose gate scales a whole channel.
        return False
    if w.rank != 4 or any(n != 1 for n in product.attrs_as(Conv).window.strides):
        return True
    return min(map(hint, w.shape[2:])) <= computation.int8_window


def _quantized(product: Expr, x: Expr, w: Expr) -> Expr:
    outputs, inputs = integer_products.weight_axes(product)

    def peaks(values: Expr, axis: int) -> Expr:
        largest = p.reduce(prims.MAX, p.absolute(values), set(range(w.rank)) - {axis})
        return p.maximum(largest, _SMALLEST)

    factors = peaks(p.where(p.absolute(w) < math.inf, w, 0), inputs)  # NaN spoils one output only.
    if math.prod(w.shape[2:]) != 1:  # A whole image has one scale, which no channel may widen.
        factors = p.minimum(factors, p.mean(factors, [inputs]))
    factors = p.sqrt(factors)
    scales = peaks(w / factors, outputs) / 127
    args = x, w / factors / scales, p.reshape(factors, (w.shape[inputs],))
    return integer_products.scaled(integer_products.like(product, args), scales)
