"""Lowerings of ops on complex tensors, to arithmetic on their real and imaginary parts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from sotjit.graph.dtypes import COMPLEX, FLOATS, real_of
from sotjit.graph.ir import Meta, map_leaves
from sotjit.graph.sizes import Number
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr, Operand
from sotjit.prims.complex_parts import Complex
from sotjit.prims.lowerings import movement
from sotjit.prims.lowerings.registry import Arguments, Lift, lifts, lowers, lowers_complex

# Ops that reuse their real rule


def _with_real_results(arguments: Arguments) -> Arguments:
    real = lambda x: x._replace(dtype=real_of(x.dtype)) if isinstance(x, Meta) else x
    return {name: map_leaves(real, value) for name, value in arguments.items()}


def _parts(x: Complex | Operand, dtype: str) -> tuple[Operand, Operand]:
    """The real and imaginary part of a tensor or a number. Those of a number stay numbers."""
    if isinstance(x, Complex | Expr):
        z = Complex.of(x, dtype)
        return z.real, z.imag
    return (x.real, x.imag) if isinstance(x, complex) else (x, 0)


def linear_in(names: str) -> Lift:
    """The lift of an op that is linear in these parameters: its rule runs once for each part."""

    def lift(rule: Callable[..., Any], arguments: Arguments, dtype: str) -> Any:
        p.require(dtype in COMPLEX)
        given = _with_real_results(arguments)
        linear = {k: given[k] for k in names.split() if k in given}
        real = rule(**given | map_leaves(lambda z: _parts(z, dtype)[0], linear))
        imag = rule(**given | map_leaves(lambda z: _parts(z, dtype)[1], linear))
        return [*map(Complex, real, imag)] if isinstance(real, list) else Complex(real, imag)

    return lift


lifts(
    """reshape view_shape flatten squeeze unsqueeze assign clone contiguous detach transpose
    diagonal expand expand_as tile repeat_interleave flip roll concat stack split split_with_num
    unbind unstack tril triu getitem setitem slice strided_slice set_value_with_tensor gather
    index_select gather_nd take_along_axis pad pad3d masked_fill where full full_like sum mean
    cumsum trace add_n frame overlap_add""",
    linear_in("x y xs value"),
)


def _bilinear(rule: Callable[..., Any], arguments: Arguments, dtype: str) -> Any:
    """The lift of a product of two tensors, which are `x` and `y`, or else the list `xs`."""
    given, is_list = _with_real_results(arguments), "xs" in arguments
    if is_list and len(given["xs"]) == 1:
        return linear_in("xs")(rule, arguments, dtype)
    x, y = (Complex.of(z, dtype) for z in (given["xs"] if is_list else (given["x"], given["y"])))
    return x.product(
        y, lambda a, b: rule(**given | ({"xs": [a, b]} if is_list else dict(x=a, y=b)))
    )


lifts("matmul einsum dot kron", _bilinear)


# Making complex tensors, and taking them apart


@lowers_complex("zeros ones empty zeros_like ones_like empty_like")
def filled(name: str, out: Meta) -> Expr:
    return p.const(int(name.startswith("ones")), out.dtype, out.shape)


@lowers_complex("shape64")
def shape(x: Complex, out: Meta) -> Expr:
    return movement.shape(x.real, out)


@lowers_complex("as_complex")
def as_complex(x: Expr) -> Expr:
    return x


@lowers_complex("as_real")
def as_real(x: Complex) -> Expr:
    return x.pairs()


@lowers_complex("complex")
def from_parts(real: Expr, imag: Expr, out: Meta) -> Complex:
    return Complex(p.broadcast(real, out.shape), p.broadcast(imag, out.shape))


@lowers_complex("real imag")
def part(x: Complex, name: str) -> Expr:
    return x.real if name == "real" else x.imag


@lowers_complex("cast")
def cast(x: Complex | Expr, out: Meta) -> Complex | Expr:
    if out.dtype in COMPLEX:
        return Complex.of(x, out.dtype)
    p.require(out.dtype in FLOATS)
    return p.cast(x.real if isinstance(x, Complex) else x, out.dtype)


@lowers_complex("conj")
def conj(x: Complex) -> Complex:
    return x.conj()


@lowers("conj")
def conj_of_real(x: Expr) -> Expr:
    return x


# Arithmetic. As in eager, a real operand gets an imaginary part of 0, which takes part in products.


@lowers_complex("scale")
def scale(
    x: Complex, scale: Number, bias: Number, out: Meta, bias_after_scale: bool = True
) -> Complex:
    factor, term = Complex.of(scale, out.dtype), Complex.of(bias, out.dtype)
    return x * factor + term if bias_after_scale else (x + term) * factor


@lowers_complex("add subtract")
def add(x: Complex | Operand, y: Complex | Operand, name: str, out: Meta) -> Complex:
    a, b = Complex.of(x, out.dtype), Complex.of(y, out.dtype)
    return a + b if name == "add" else a - b


def _factor(x: Complex | Operand, dtype: str) -> Complex:
    """Convert an operand of `*` or `/`. Paddle rounds a complex number there to complex64."""
    return Complex.of(Complex.of(x, "complex64") if isinstance(x, complex) else x, dtype)


@lowers_complex("multiply")
def multiply(x: Complex | Operand, y: Complex | Operand, out: Meta) -> Complex:
    return _factor(x, out.dtype) * _factor(y, out.dtype)


@lowers_complex("divide")
def divide(x: Complex | Operand, y: Complex | Operand, out: Meta) -> Complex:
    a, b = (_factor(z, out.dtype).map(lambda x: p.broadcast(x, out.shape)) for z in (x, y))
    result = a / b
    return result.with_gradient([a, b], lambda g: [g / b.conj(), -g * (result / b).conj()])


@lowers_complex("reciprocal")
def reciprocal(x: Complex, out: Meta) -> Complex:
    result = Complex.of(1, out.dtype) / x
    return result.with_gradient([x], lambda g: [-g * (result * result).conj()])


@lowers_complex("square")
def square(x: Complex) -> Complex:
    return x * x


@lowers_complex("pow elementwise_pow")
def power(x: Complex | Operand, y: Complex | Operand, out: Meta) -> Complex:
    if not (isinstance(x, Complex) and isinstance(y, int | float) and y in (2, 3, 4)):
        raise p.NotLowerable
    return math.prod([x] * (int(y) - 1), start=x)


# Polar form


def _modulus(z: Complex) -> Expr:
    """`hypot` of the parts, which overflows only if the result does."""
    a, b = p.absolute(z.real), p.absolute(z.imag)
    if a.dtype == "float32":
        wide = Complex.of(z, "complex128")
        root = p.cast(p.sqrt(wide.real * wide.real + wide.imag * wide.imag), a.dtype)
    else:
        large = p.maximum(a, b)
        ratio = p.where(large.equals(0), 0, p.minimum(a, b) / large)
        root = large * p.sqrt(1 + ratio * ratio)
    return p.where(a.equals(math.inf) | b.equals(math.inf), math.inf, root)


def _of_complex(result: Expr, x: Complex, gradient: Callable[[Expr], Complex]) -> Expr:
    """Give a real function of `x` a gradient rule. Like eager's, the gradient at 0 is 0."""
    is_zero = x.real.equals(0) & x.imag.equals(0)

    def rule(g: Expr) -> list[Expr]:
        found = gradient(g)
        return [p.where(is_zero, 0, each) for each in (found.real, found.imag)]

    return p.custom(result, [x.real, x.imag], rule)


@lowers_complex("abs")
def absolute(x: Complex) -> Expr:
    modulus = _modulus(x.map(p.detach))
    return _of_complex(modulus, x, lambda g: x.map(lambda a: g * (p.detach(a) / modulus)))


def _phase(z: Complex) -> Expr:
    return p.pointwise(prims.ATAN2, z.imag, z.real)


@lowers_complex("angle")
def angle(x: Complex) -> Expr:
    squared = x.real * x.real + x.imag * x.imag
    gradient = lambda g: Complex(-g * x.imag / squared, g * x.real / squared)
    return _of_complex(_phase(x.map(p.detach)), x, gradient)


@lowers_complex("exp")
def exp(x: Complex) -> Complex:
    root = p.exp(x.real * 0.5)  # The whole power may overflow where the result does not.
    cosine, sine = (p.pointwise(each, x.imag) * root * root for each in (prims.COS, prims.SIN))
    result = Complex(cosine, p.where(x.imag.equals(0), x.imag, sine))
    result = result.map(lambda each: p.where(x.real.equals(-math.inf), 0, each))
    return result.with_gradient([x], lambda g: [g * result.conj()])


@lowers_complex("log")
def log(x: Complex) -> Complex:
    plain = x.map(p.detach)
    size = p.log(_modulus(Complex.of(plain, "complex128")))  # Float32 would lose a modulus near 1.
    result = Complex(p.cast(size, x.real.dtype), _phase(plain))
    return result.with_gradient([x], lambda g: [g / x.conj()])
