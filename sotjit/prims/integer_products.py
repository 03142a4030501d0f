"""Builds `integer_matmul` and `integer_conv`, for the two passes that make them."""

from __future__ import annotations

from collections.abc import Sequence

from sotjit.graph.sizes import hint
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Conv
from sotjit.prims.build import Expr

_IN_INTEGERS = {prims.CONV: prims.INTEGER_CONV, prims.MATMUL: prims.INTEGER_MATMUL}
_FEWEST_CHANNELS = 16  # Most kernels take a whole vector of channels at a time.
_MOST_TERMS = 2**31 // (255 * 128)  # A longer sum could overflow.


def weight_axes(product: Expr) -> tuple[int, int]:
    """The axes of a `conv`'s or `matmul`'s weight that are its output and its input channels."""
    return (0, 1) if product.prim is prims.CONV else (1, 0)


def can_compute(value: Expr, is_integral: bool = False) -> bool:
    """Whether the integer kernels take `value`. If its input `is_integral`, they take more."""
    if value.prim not in _IN_INTEGERS or (w := value.args[1]).dtype != "float32":
        return False
    if not (value.attrs_as(Conv).groups == 1 if value.prim is prims.CONV else w.rank == 2):
        return False
    outputs, inputs = (hint(w.shape[axis]) for axis in weight_axes(value))
    fewest = 1 if is_integral and value.prim is prims.CONV else _FEWEST_CHANNELS
    return inputs >= fewest and 0 < w.count <= outputs * _MOST_TERMS


def like(product: Expr, args: Sequence[Expr]) -> Expr:
    """The integer form of a `conv` or `matmul`, on new arguments."""
    return Expr(_IN_INTEGERS[product.prim], args, product.shape, product.dtype, product.attrs)


def scaled(product: Expr, scales: Expr) -> Expr:
    """A product times `scales`, which are one number or one for each output channel."""
    spatial = (1,) * (product.rank - 2) if product.prim.gives_image else ()
    return product * p.reshape(scales, (scales.count, *spatial))
