"""Shortens the pointwise ops between one quantized convolution and the next.

An export may round a convolution's result, scale it back, apply batch norm and ReLU, and round
again. That can take longer than the integer products. But each of those ops is monotonic in each
channel, so a clamp can move past them, with its limits. Factors and biases then meet, and merge:

    before:  t = clamp(rint(sums * a * b), -128, 127) * c / 127 * scale + shift
             y = clamp(rint(relu(t) * d), -128, 127)

    after:   y = clamp(rint(rint(sums * a2) * c2 + shift2), low, high)

The new constants have one element for each channel, and freezing computes them once. Those that
move are guarded, as an infinite factor is not monotonic: it turns a sum of 0 into NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.passes.freezing import constants_of
from sotjit.prims.passes.quantized_exports import constant_factor, guard_of, is_integral, unclamped
from sotjit.prims.primitives import Kind
from sotjit.prims.traversal import reachable

_LARGEST_SUM = 2.0**40


class _Affine(NamedTuple):
    """A value in the form `clamp(source * scale + bias, low, high)`."""

    source: Expr
    scale: Expr | None
    bias: Expr | None
    low: Expr
    high: Expr
    is_clamped: bool  # If not, the value is known to lie between the limits.
    may_be_nan: bool

    def mapped(self, function: Callable[[Expr], Expr]) -> _Affine:
        """The form with a monotonic function applied to its limits."""
        ends = function(self.low), function(self.high)
        return self._replace(low=p.minimum(*ends), high=p.maximum(*ends))

    def times(self, factor: Expr) -> _Affine:
        scale, bias = (
            self.scale * factor if self.scale else factor,
            self.bias and self.bias * factor,
        )
        return self.mapped(lambda x: x * factor)._replace(scale=scale, bias=bias)

    def plus(self, term: Expr) -> _Affine:
        return self.mapped(lambda x: x + term)._replace(
            bias=self.bias + term if self.bias else term
        )

    def rounded(self) -> _Affine:
        rint = lambda x: p.pointwise(prims.RINT, x)
        return self.mapped(rint)._replace(source=rint(self._linear()), scale=None, bias=None)

    def _linear(self) -> Expr:
        x = self.source * self.scale if self.scale else self.source
        return x + self.bias if self.bias else x

    def value(self) -> Expr:
        x = self._linear()
        if not self.is_clamped:
            return x
        if self.may_be_nan:
            return p.clamp(x, self.low, self.high)
        # A NaN among the weights may have passed a ReLU, which left its 0 in both limits.
        x = p.where(self.low < x, x, self.low)
        return p.where(x < self.high, x, self.high)


def _under_relu(x: Expr) -> Expr | None:
    """If `x` is a ReLU, which turns NaN into 0, its argument."""
    if x.prim is not prims.WHERE or x.args[0].prim is not prims.LT:
        return None
    (zero, tested), (_, kept, other) = x.args[0].args, x.args
    return kept if tested is kept and zero.number == other.number == 0 else None


def _may_be_nan(x: Expr) -> bool:
    """Whether a quantized tensor may hold a NaN. It cannot if it was rounded from a ReLU."""
    while not _under_relu(x):
        if found := unclamped(x):
            x = found[0]
        elif x.prim is prims.RINT or x.kind is Kind.VIEW:
            x = x.args[0]
        elif x.prim is prims.MUL and p.viewed(x.args[1]).count == 1:
            x = x.args[0]
        else:
            return True
    return False


def _is_sum_of_whole_numbers(x: Expr) -> bool:
    return x.prim in (prims.CONV, prims.INTEGER_CONV) and all(map(is_integral, x.args))


def merge_requantization(computation: Computation) -> Computation:
    values = reachable(computation.results) if computation.frozen else ()
    if not any(map(_is_sum_of_whole_numbers, values)):
        return computation
    constants, forms = constants_of(computation), dict[Expr, _Affine]()
    moved: list[Expr] = []

    def form_of(value: Expr, args: Sequence[Expr]) -> _Affine | None:
        if _is_sum_of_whole_numbers(value):
            low, high = (p.const(n, value.dtype) for n in (-_LARGEST_SUM, _LARGEST_SUM))
            may_be_nan = _may_be_nan(value.args[0])
            return _Affine(value.with_args(args), None, None, low, high, False, may_be_nan)
        if (found := unclamped(value)) and (form := forms.get(found[0])):
            return form.mapped(lambda x: p.clamp(x, *found[1:]))._replace(is_clamped=True)
        if (kept := _under_relu(value)) and (form := forms.get(kept)) and not form.may_be_nan:
            return form.mapped(lambda x: p.where(x > 0, x, 0))._replace(is_clamped=True)
        if not value.args or not (form := forms.get(value.args[0])):
            return None
        if value.prim is prims.RINT:
            return form.rounded()
        if value.prim not in (prims.ADD, prims.MUL, prims.DIV):
            return None
        if not (other := constant_factor(value.args[1], constants)):
            return None
        moved.append(other)
        if value.prim is prims.DIV:
            return form.times(1 / other) if other.number else None
        return form.plus(other) if value.prim is prims.ADD else form.times(other)

    def rule(value: Expr, args: Sequence[Expr]) -> Expr | None:
        if not (form := form_of(value, args)):
            return None
        forms[value] = form
        return form.value()

    return computation.guarded(computation.rewritten(rule, known=constants), guard_of(moved))
