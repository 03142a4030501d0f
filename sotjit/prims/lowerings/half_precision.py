"""Lowerings of ops on float16 and bfloat16 tensors, which compute in float32.

Paddle has few such kernels for CPUs. Their shape rules are not certain of these dtypes, so only a
call that eager has run gets here, with the dtype that eager gave it.

    float32 x, bfloat16 w       x * w         x * float32(w)
    bfloat16 h and w            h * w         bfloat16(float32(h) * float32(w))
"""

from __future__ import annotations

from sotjit.graph.dtypes import FLOATS, HALVES
from sotjit.graph.ir import Meta
from sotjit.graph.sizes import Number
from sotjit.paddle_compat import versions
from sotjit.prims import build as p
from sotjit.prims.build import Expr, Operand
from sotjit.prims.lowerings import pointwise, products
from sotjit.prims.lowerings.registry import lowers_half

_ARITHMETIC = {
    "add": pointwise.add,
    "subtract": pointwise.subtract,
    "multiply": pointwise.multiply,
    "divide": pointwise.divide,
}


def _widened(x: Expr, out: Meta) -> Expr:
    """An operand in float32, if it is a half. Eager would round a wider one for a half result."""
    p.require(("float32", out.dtype) not in versions.IRREGULAR_CASTS)
    if x.dtype not in HALVES:
        p.require(x.dtype == out.dtype)
        return x
    p.require(out.dtype in (x.dtype, *FLOATS))
    return p.cast(x, "float32")


def _wide(out: Meta) -> Meta:
    return out._replace(dtype="float32") if out.dtype in HALVES else out


def _rounded(x: Expr, dtype: str) -> Expr:
    return p.cast(p.cast(p.cast(x, "float32"), dtype), "float32")


@lowers_half(" ".join(_ARITHMETIC))
def arithmetic(x: Operand, y: Operand, name: str, out: Meta) -> Expr:
    if isinstance(x, Expr) and isinstance(y, Expr):
        return p.cast(_ARITHMETIC[name](_widened(x, out), _widened(y, out), _wide(out)), out.dtype)
    tensor, number = (x, y) if isinstance(x, Expr) else (y, x)
    assert isinstance(tensor, Expr)
    given = p.const(number, "float64")
    if name == "divide":
        p.require(tensor is x and out.dtype == tensor.dtype)
        return p.cast(_widened(tensor, out) / _rounded(given, out.dtype), out.dtype)
    if name == "multiply":  # With a Python number, the other operators run as `scale`.
        return _scaled(tensor, given, p.const(0, "float64"), out)
    factor = p.const(-1 if name == "subtract" and tensor is y else 1, "float64")
    return _scaled(tensor, factor, -given if name == "subtract" and tensor is x else given, out)


@lowers_half("scale")
def scale(x: Expr, scale: Number, bias: Number, bias_after_scale: bool, out: Meta) -> Expr:
    p.require(bias_after_scale)
    return _scaled(x, p.const(scale, "float64"), p.const(bias, "float64"), out)


def _scaled(x: Expr, factor: Expr, bias: Expr, out: Meta) -> Expr:
    """`x * factor + bias`, with both numbers and the product rounded to a half, as in eager."""
    p.require(out.dtype == x.dtype)
    product = _rounded(_widened(x, out) * _rounded(factor, x.dtype), x.dtype)
    return p.cast(product + _rounded(bias, x.dtype), x.dtype)


@lowers_half("matmul")
def matmul(x: Expr, y: Expr, transpose_x: bool, transpose_y: bool, out: Meta) -> Expr:
    p.require(out.dtype == "float32")
    return products.matmul(_widened(x, out), _widened(y, out), transpose_x, transpose_y)
