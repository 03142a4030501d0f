"""Lowerings of factorisations and solvers for small matrices, and for batches of them."""

from __future__ import annotations

import math
from typing import NamedTuple

from sotjit.graph import sizes
from sotjit.graph.dtypes import FLOATS
from sotjit.graph.ir import Meta
from sotjit.graph.sizes import Size
from sotjit.prims import autodiff
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr
from sotjit.prims.lowerings.movement import triangle
from sotjit.prims.lowerings.registry import lowers
from sotjit.prims.primitives import Kind, Primitive

# The kernels do not block for the cache, so Paddle's are faster for larger matrices. By primitive:
# the largest order with a few right-hand sides or none, and that with many. See docs/ops.md.
_LARGEST_ORDERS = {"cholesky": (1024, 0), "substitute": (1024, 512), "solve": (512, 128)}
# Paddle's gradients are slow, so it catches up sooner where there is none.
_LARGEST_UNTRACKED = _LARGEST_ORDERS | {"cholesky": (256, 0), "solve": (256, 96)}
_FEW_SIDES = 32


class Triangle(NamedTuple):
    """The half of a matrix that a primitive reads."""

    upper: bool
    unit_diagonal: bool = False  # The diagonal is taken to be all ones.


def _system_fits(_: Expr, out: p.ExprShape, a: p.ExprShape, b: p.ExprShape) -> bool:
    return out == b and a[:-1] == b[:-1]


# (a): the Cholesky factor, which ends in NaN if `a` is not positive definite.
CHOLESKY = Primitive(
    "cholesky", Kind.COMPOUND, 1, FLOATS, Triangle, shapes_fit=lambda _, out, a: out == a
)
# (a, b): the solution x of `a @ x = b` for a triangular `a`.
SUBSTITUTE = Primitive("substitute", Kind.COMPOUND, 2, FLOATS, Triangle, shapes_fit=_system_fits)
# (a, b): the same for any `a`. It is not finite if `a` is singular.
SOLVE = Primitive("solve", Kind.COMPOUND, 2, FLOATS, shapes_fit=_system_fits)
# (a): its last two axes stay, with size 1.
DETERMINANT = Primitive(
    "determinant", Kind.COMPOUND, 1, FLOATS, shapes_fit=lambda _, out, a: out == (*a[:-2], 1, 1)
)


def _require_small(prim: Primitive, x: Expr, sides: Size = 0) -> None:
    has_many = sizes.hint(sides) > _FEW_SIDES
    largest = _LARGEST_ORDERS if x.tracked else _LARGEST_UNTRACKED
    p.require(sizes.hint(x.shape[-1]) <= largest[prim.name][has_many])


def _system(prim: Primitive, a: Expr, b: Expr, attrs: Triangle | None = None) -> Expr:
    p.require(a.dtype == b.dtype)
    batch = p.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (p.broadcast(each, batch + each.shape[-2:]) for each in (a, b))
    return Expr(prim, (a, b), b.shape, b.dtype, attrs)


def _identity(like: Expr) -> Expr:
    square = like.shape[-2:]
    return p.broadcast(p.cast(p.iota(square, 0).equals(p.iota(square, 1)), like.dtype), like.shape)


def _half(x: Expr, half: Triangle) -> Expr:
    skipped = int(half.unit_diagonal)
    return triangle(x, skipped, "triu") if half.upper else triangle(x, -skipped, "tril")


def _system_gradient(g: Expr, out: Expr, a: Expr, b: Expr) -> list[Expr]:
    half = out.attrs if isinstance(out.attrs, Triangle) else None
    by_b = _system(out.prim, p.transposed(a), g, half and half._replace(upper=not half.upper))
    by_a = -p.matmul(by_b, p.transposed(out))
    return [_half(by_a, half) if half else by_a, by_b]


def _cholesky_gradient(g: Expr, out: Expr, a: Expr) -> list[Expr]:
    """The symmetric part of U^-1 @ M @ U^-T, where M is half of U @ g.T for the upper factor U."""
    factor, g = (out, p.transposed(g)) if out.attrs_as(Triangle).upper else (p.transposed(out), g)
    result = _half(p.matmul(factor, g), Triangle(False)) * (1 - 0.5 * _identity(out))
    for _ in range(2):
        result = p.transposed(_system(SUBSTITUTE, factor, result, Triangle(True)))
    return [(result + p.transposed(result)) * 0.5]


def _inverse_transposed(x: Expr) -> Expr:
    return _system(SOLVE, p.transposed(x), _identity(x))


autodiff.RULES |= {
    CHOLESKY: _cholesky_gradient,
    SUBSTITUTE: _system_gradient,
    SOLVE: _system_gradient,
    DETERMINANT: lambda g, out, a: [g * out * _inverse_transposed(a)],
}


@lowers("cholesky", FLOATS)
def cholesky(x: Expr, upper: bool) -> Expr:
    _require_small(CHOLESKY, x)
    factor = Expr(CHOLESKY, (x,), x.shape, x.dtype, Triangle(upper))
    last = x.shape[-1] - 1
    corner = p.narrow(p.narrow(factor, -1, last, 1), -2, last, 1)
    return p.checked(factor, corner.differs(corner))


@lowers("triangular_solve", FLOATS)
def triangular_solve(x: Expr, y: Expr, upper: bool, transpose: bool, unit_diagonal: bool) -> Expr:
    _require_small(SUBSTITUTE, x, y.shape[-1])
    # Eager's gradient of a lower unit triangle also covers the diagonal and the one above it.
    p.require(upper or not unit_diagonal or not x.tracked)
    matrix = p.transposed(x) if transpose else x
    return _system(SUBSTITUTE, matrix, y, Triangle(upper != transpose, unit_diagonal))


@lowers("cholesky_solve", FLOATS)
def cholesky_solve(x: Expr, factor: Expr, upper: bool) -> Expr:
    """Lower `cholesky_solve`. As in Paddle, the gradient reads both halves of the factor."""
    _require_small(SUBSTITUTE, factor, x.shape[-1])
    batch = p.broadcast_shapes(x.shape[:-2], factor.shape[:-2])
    x, factor = (p.broadcast(each, batch + each.shape[-2:]) for each in (x, factor))
    lower = p.transposed(factor) if upper else factor

    def solved(b: Expr) -> Expr:
        halfway = _system(SUBSTITUTE, lower, b, Triangle(False))
        return _system(SUBSTITUTE, p.transposed(lower), halfway, Triangle(True))

    def gradient(g: Expr) -> list[Expr]:
        outer = p.matmul(by_x := solved(g), p.transposed(result))
        return [by_x, _half(-p.matmul(outer + p.transposed(outer), lower), Triangle(False))]

    result = solved(x)
    return p.custom(result, [x, lower], gradient)


def _unless_singular(solution: Expr) -> Expr:
    return p.checked(solution, ~(p.absolute(solution) < math.inf))


@lowers("solve", FLOATS)
def solve(x: Expr, y: Expr, out: Meta) -> Expr:
    if len(out.shape) < max(x.rank, y.rank):
        y = p.reshape(y, (*y.shape, 1))
    _require_small(SOLVE, x, y.shape[-1])
    return _unless_singular(_system(SOLVE, x, y))


@lowers("inverse", FLOATS)
def inverse(x: Expr) -> Expr:
    _require_small(SOLVE, x, x.shape[-1])
    result = _system(SOLVE, x, _identity(x))
    gradient = lambda g: [-p.matmul(p.transposed(result), p.matmul(g, p.transposed(result)))]
    return _unless_singular(p.custom(result, [x], gradient))


@lowers("matrix_power", FLOATS)
def matrix_power(x: Expr, n: int) -> Expr:
    if n == 0:
        return p.custom(_identity(x), [x], lambda g: [p.const(0, g.dtype, g.shape)])
    result = base = inverse(x) if n < 0 else x
    for bit in bin(abs(n))[3:]:
        result = p.matmul(result, result)
        result = p.matmul(result, base) if bit == "1" else result
    return result


def _determinant(x: Expr) -> Expr:
    _require_small(SOLVE, x, x.shape[-1] if x.tracked else 0)  # The gradient takes the inverse.
    return Expr(DETERMINANT, (x,), (*x.shape[:-2], 1, 1), x.dtype)


def _any_tiny(x: Expr) -> Expr:
    """Whether any of `x` is so near 0 that Paddle gives up the gradient of the whole batch."""
    is_tiny = p.absolute(x) < (1e-5 if x.dtype == "float32" else 1e-12)
    return p.reduce(prims.MAX, is_tiny, range(x.rank))


@lowers("det", FLOATS)
def det(x: Expr) -> Expr:
    result = _determinant(x)
    gradient = lambda g: [p.where(_any_tiny(result), 0, g * result * _inverse_transposed(x))]
    return p.custom(result, [x], gradient)


@lowers("slogdet slogdet_v2", FLOATS)
def slogdet(x: Expr, name: str) -> Expr | list[Expr]:
    """Lower `slogdet`, which Paddle takes from the determinant, so that it overflows with that."""
    value = p.detach(_determinant(x))
    sign, size = p.cast(value > 0, x.dtype) - p.cast(value < 0, x.dtype), p.log(p.absolute(value))
    fails = _any_tiny(sign if name == "slogdet" else size)
    size = p.custom(size, [x], lambda g: [p.where(fails, math.nan, g * _inverse_transposed(x))])
    if name == "slogdet":
        return p.concat([p.reshape(each, (1, *each.shape)) for each in (sign, size)], 0)
    return [p.custom(sign, [size], lambda g: [p.const(0, g.dtype, g.shape)]), size]
