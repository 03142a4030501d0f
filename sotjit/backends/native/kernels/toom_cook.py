"""Writes the three transforms of Toom and Cook's convolution, which is Winograd's along one axis.

Filters and tiles are taken as polynomials, and evaluated at *points*: 0, pairs +p and -p, and
infinity, in that order. There are as many points as an input tile has pixels, its *span*.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sotjit.backends.native.llvm.irbuilder import Register

# By the span. Points on both sides of 1 round far less than 1 and 2.
_PAIRS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}


def _dot(weights: Sequence[float], values: Sequence[Register]) -> Register:
    terms = sorted(zip(map(float, weights), values), key=lambda term: term[0] != 1)
    (weight, value), *rest = terms
    total = value if weight == 1 else value * weight
    for weight, value in rest:
        total = total + value if weight == 1 else value.fma(weight, total)
    return total


def _vanishing(points: Sequence[float]) -> list[float]:
    """The coefficients, lowest first, of the polynomial in x**2 that is zero at each +p and -p."""
    return list(np.polynomial.polynomial.polyfromroots([p * p for p in points]))


def _both_signs(point: float, even: Register, odd: Register) -> list[Register]:
    return [even + odd, even - odd] if point == 1 else [odd.fma(s * point, even) for s in (1, -1)]


def input_transform(span: int, pixels: Sequence[Register]) -> list[Register]:
    """Winograd's input transform, B^T d, of `span` pixels along one axis."""
    pairs = _PAIRS[span]
    result = [_dot(_vanishing(pairs), pixels[0::2])]
    for point in pairs:
        others = _vanishing([p for p in pairs if p != point])
        result += _both_signs(point, _dot(others, pixels[2::2]), _dot(others, pixels[1::2]))
    return [*result, _dot(_vanishing(pairs), pixels[1::2])]


def filter_transform(span: int, coefficients: Sequence[Register]) -> list[Register]:
    """Winograd's filter transform, G g, along one axis: a polynomial's value at each point."""
    result = [coefficients[0]]
    for point in _PAIRS[span]:
        even, odd = (_dot((1, point**2, point**4), coefficients[i::2]) for i in (0, 1))
        result += _both_signs(point, even, odd)
    return [*result, coefficients[-1]]


def inverse_transform(span: int, count: int, products: Sequence[Register]) -> list[Register]:
    """Winograd's output transform, A^T m, along one axis: `count` results from the products.

    It also applies the divisors of interpolation, which `filter_transform` leaves out. The
    product at infinity may be missing, if it is zero.
    """
    pairs = _PAIRS[span]
    divisors = [2 * p * p * math.prod(p * p - q * q for q in pairs if q != p) for p in pairs]
    halves = list(zip(products[1::2], products[2::2]))
    parities = [plus + minus for plus, minus in halves], [plus - minus for plus, minus in halves]
    result = []
    for power in range(count):
        terms = [(p**power / d, value) for p, d, value in zip(pairs, divisors, parities[power % 2])]
        terms += [(1 / _vanishing(pairs)[0], products[0])] if power == 0 else []
        terms += [(1.0, products[-1])] if power == count - 1 and len(products) == span else []
        result.append(_dot(*zip(*terms)))
    return result
