"""`Complex`, a complex tensor as two real values, on which lowering rules do arithmetic.

Primitives have no complex dtype. Between ops, a complex tensor is a real value with a last axis of
2, as it is in memory. Each rule takes that value apart and joins its result again, and `simplify`
cancels those steps. So only a segment's inputs and outputs are ever interleaved.

Differentiating the parts gives Paddle's gradient, `dL/dreal + i * dL/dimag`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sotjit.graph.dtypes import real_of
from sotjit.graph.sizes import Sym
from sotjit.prims import build as p
from sotjit.prims.build import Expr


@dataclass(frozen=True)
class Complex:
    """A real and an imaginary part, of one shape and dtype."""

    real: Expr
    imag: Expr

    @staticmethod
    def from_pairs(pairs: Expr) -> Complex:
        return Complex(*(p.reshape(p.narrow(pairs, -1, k, 1), pairs.shape[:-1]) for k in (0, 1)))

    @staticmethod
    def of(x: Complex | Expr | complex | Sym, dtype: str) -> Complex:
        """Convert a tensor or a number to the complex `dtype`."""
        part = real_of(dtype)
        if isinstance(x, Complex):
            return x.map(lambda each: p.cast(each, part))
        if isinstance(x, complex):
            return Complex(p.const(x.real, part), p.const(x.imag, part))
        real = p.cast(x, part) if isinstance(x, Expr) else p.const(x, part)
        return Complex(real, p.const(0, part, real.shape))

    def pairs(self) -> Expr:
        return p.stack([self.real, self.imag], -1)

    def map(self, function: Callable[[Expr], Expr]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    def __neg__(self) -> Complex:
        return self.map(Expr.__neg__)

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        return self.product(other, Expr.__mul__)

    def product(self, other: Complex, times: Callable[[Expr, Expr], Expr]) -> Complex:
        """Extend `times`, a function that is linear in each of two real tensors."""
        return Complex(
            times(self.real, other.real) - times(self.imag, other.imag),
            times(self.imag, other.real) + times(self.real, other.imag),
        )

    def __truediv__(self, other: Complex) -> Complex:
        """Divide by Smith's method, as Paddle does. It squares nothing, so it does not overflow."""
        is_flat = p.absolute(other.real) >= p.absolute(other.imag)
        large, small = _swapped_unless(is_flat, other)
        first, second = _swapped_unless(is_flat, self)
        ratio = small / large
        factor = 1 / (large + small * ratio)
        across = p.where(is_flat, second - first * ratio, first * ratio - second)
        return Complex((first + second * ratio) * factor, across * factor)

    def with_gradient(
        self, inputs: Sequence[Complex], gradient: Callable[[Complex], Sequence[Complex]]
    ) -> Complex:
        """This value with a custom gradient rule, as `build.custom` gives one."""
        rule = lambda g: [each.pairs() for each in gradient(Complex.from_pairs(g))]
        return Complex.from_pairs(p.custom(self.pairs(), [x.pairs() for x in inputs], rule))


def _swapped_unless(keep: Expr, z: Complex) -> tuple[Expr, Expr]:
    return p.where(keep, z.real, z.imag), p.where(keep, z.imag, z.real)
