"""Arithmetic and conditions on sizes that may be symbolic, for planning a launch.

Each function returns a plain result if the sizes' bounds decide it. Otherwise it returns a `Sym`,
which becomes a formula of the executable. Python's `==` on two sizes is true only if they are equal
in every call.
"""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import TypeAlias

from sotjit.graph import sizes
from sotjit.graph.sizes import Size, Sym

Condition: TypeAlias = "bool | Sym"


def less(left: Size, right: Size) -> Condition:
    return sizes.apply("lt", left, right)


def at_most(left: Size, right: Size) -> Condition:
    return less(left, right + 1)


def equal(left: Size, right: Size) -> Condition:
    return sizes.apply("eq", left, right)


def select(condition: Condition, if_true: Size, if_false: Size) -> Size:
    if not isinstance(condition, Sym) or if_true == if_false:
        return if_true if condition else if_false
    text = f"({if_true} if {condition} else {if_false})"
    hint = sizes.hint(if_true if condition.hint else if_false)
    result = Sym("select", (condition, if_true, if_false), text, hint)
    lows, highs = zip(sizes.bounds(if_true), sizes.bounds(if_false))
    result.low, result.high = min(lows), max(highs)
    return result


def all_of(*conditions: Condition) -> Condition:
    return functools.reduce(_both, (True, *conditions))


def any_of(*conditions: Condition) -> Condition:
    return functools.reduce(_either, (False, *conditions))


def _both(first: Condition, second: Condition) -> Condition:
    result = first if second is True else select(first, second, False)
    return result if isinstance(result, Sym) else bool(result)


def _either(first: Condition, second: Condition) -> Condition:
    result = first if second is False else select(first, True, second)
    return result if isinstance(result, Sym) else bool(result)


def smallest(*numbers: Size) -> Size:
    return functools.reduce(functools.partial(sizes.apply, "min"), numbers)


def largest(*numbers: Size) -> Size:
    return functools.reduce(functools.partial(sizes.apply, "max"), numbers)


def ceil_div(number: Size, divisor: Size) -> Size:
    """`number / divisor`, rounded up. A divisor of 0, which only empty work has, counts as 1."""
    if number == divisor and sizes.bounds(number)[0] >= 1:
        return 1
    divisor = largest(divisor, 1)
    result = (number + divisor - 1) // divisor
    if isinstance(result, Sym) and result.op == "floordiv" and sizes.bounds(number)[0] >= 1:
        result.low = max(result.low, 1)
    return result


def round_up(number: Size, multiple: Size) -> Size:
    return ceil_div(number, multiple) * multiple


def even_blocks(size: Size, limit: Size, multiple: Size) -> Size:
    """The block size that cuts `size` into the fewest near-equal blocks of about `limit` or less.

    It is a multiple of `multiple`.
    """
    return round_up(ceil_div(size, ceil_div(size, largest(limit, multiple))), multiple)


def excess(number: Size, limit: Size) -> Size:
    """`max(number - limit, 0)`, as a plain 0 in more cases than the sizes' bounds can prove.

    For example, it sees that `2 * (n // 2)` never exceeds `n`.
    """
    difference = number - limit
    terms: dict[tuple[Sym, ...], Fraction] = {}
    _add_upper_bound(terms, difference, Fraction(1))
    constant = terms.pop((), Fraction(0))
    return 0 if math.floor(constant) <= 0 and not any(terms.values()) else largest(difference, 0)


def _add_upper_bound(terms: dict[tuple[Sym, ...], Fraction], size: Size, scale: Fraction) -> None:
    """Add an upper bound of `scale * size`, free of rounding, to the polynomial `terms`."""
    for atoms, coefficient in sizes.terms(size).items():
        factor = scale * coefficient
        if len(atoms) == 1 and atoms[0].op == "floordiv":
            dividend, divisor = atoms[0].args
            if type(divisor) is int and divisor > 0 and type(atoms[0].hint) is int:
                least = dividend - divisor + 1
                _add_upper_bound(terms, dividend if factor > 0 else least, factor / divisor)
                continue
        terms[atoms] = terms.get(atoms, Fraction(0)) + factor
