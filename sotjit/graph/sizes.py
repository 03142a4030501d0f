"""Symbolic sizes and numbers: expressions over symbols, with Python's arithmetic.

Each `Sym` carries a hint, which is its value in the traced call, and bounds on its value in any
call. Shape rules compute with `Sym`s as they would with ints.

Every condition that cannot be proved costs a guard. So integer expressions are kept as polynomials
in a canonical form, in which two ways to write one size compare equal, and comparisons are decided
from the bounds where possible. With `n = symbol("n", 5, low=2)`:

    written                     result
    (n + 1) * 4 - 4             (4*n)
    n * 12 // 4                 (3*n)
    n // 2 // 2                 (n // 4)
    apply("gt", n * 3, 1)       True
    apply("gt", n, 4)           (n > 4), with the hint True

The variables of a polynomial are called atoms: symbols, and operations such as `n // 4` that do not
expand. Float expressions are never rearranged, as that would change their rounding.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

Terms: TypeAlias = "dict[tuple[Sym, ...], int]"  # Maps a product of atoms to its coefficient.


def repeat_add(start: float, step: float, times: int) -> float:
    """`start` after `times` of `+= step`, each of which rounds."""
    return _series(operator.add, start.hex(), float(step).hex(), times.bit_length())[times]


def repeat_mul(start: float, step: float, times: int) -> float:
    """`start` after `times` of `*= step`, each of which rounds."""
    return _series(operator.mul, start.hex(), float(step).hex(), times.bit_length())[times]


@functools.lru_cache(maxsize=64)  # A loop asks for each term in turn.
def _series(op: Callable[[float, float], float], start: str, step: str, bits: int) -> array[float]:
    steps = itertools.repeat(float.fromhex(step), 2**bits)
    return array("d", itertools.accumulate(steps, op, initial=float.fromhex(start)))


# Each operation's meaning and its spelling as Python source.
OPERATIONS: dict[str, tuple[Callable[..., Any], str]] = {
    "add": (operator.add, "({} + {})"),
    "sub": (operator.sub, "({} - {})"),
    "mul": (operator.mul, "({} * {})"),
    "truediv": (operator.truediv, "({} / {})"),
    "floordiv": (operator.floordiv, "({} // {})"),
    "mod": (operator.mod, "({} % {})"),
    "pow": (operator.pow, "(({}) ** {})"),
    "and": (operator.and_, "({} & {})"),
    "eq": (operator.eq, "({} == {})"),
    "ne": (operator.ne, "({} != {})"),
    "lt": (operator.lt, "({} < {})"),
    "le": (operator.le, "({} <= {})"),
    "gt": (operator.gt, "({} > {})"),
    "ge": (operator.ge, "({} >= {})"),
    "neg": (operator.neg, "(-{})"),
    "min": (min, "min({}, {})"),
    "max": (max, "max({}, {})"),
    "int": (int, "int({})"),
    "sqrt": (math.sqrt, "sqrt({})"),
    "repeat_add": (repeat_add, "repeat_add({}, {}, {})"),
    "repeat_mul": (repeat_mul, "repeat_mul({}, {}, {})"),
}
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_OPPOSITES = dict(zip(COMPARISONS, ("ne", "eq", "ge", "gt", "le", "lt")))
NAMESPACE = {"inf": math.inf, "nan": math.nan, "sqrt": math.sqrt}  # What `Sym.text` refers to.
NAMESPACE |= {"repeat_add": repeat_add, "repeat_mul": repeat_mul}


class Sym:
    """A symbolic number: an expression whose value is known only at run time.

    `op` is "symbol", "poly" (then `args` holds (atoms, coefficient) pairs) or one of `OPERATIONS`.
    `text` is the expression as Python source, and `hint` is its value in the traced call. `==`
    compares the expressions, not their values.
    """

    __slots__ = ("args", "high", "hint", "low", "op", "text")

    def __init__(self, op: str, args: tuple[Any, ...], text: str, hint: Any) -> None:
        self.op, self.args, self.text, self.hint = op, args, text, hint
        self.low: float = -math.inf
        self.high: float = math.inf

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sym) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __add__(self, other: Number) -> Any:
        return apply("add", self, other)

    def __radd__(self, other: Number) -> Any:
        return apply("add", other, self)

    def __sub__(self, other: Number) -> Any:
        return apply("sub", self, other)

    def __rsub__(self, other: Number) -> Any:
        return apply("sub", other, self)

    def __mul__(self, other: Number) -> Any:
        return apply("mul", self, other)

    def __rmul__(self, other: Number) -> Any:
        return apply("mul", other, self)

    def __floordiv__(self, other: Number) -> Any:
        return apply("floordiv", self, other)

    def __rfloordiv__(self, other: Number) -> Any:
        return apply("floordiv", other, self)

    def __mod__(self, other: Number) -> Any:
        return apply("mod", self, other)

    def __rmod__(self, other: Number) -> Any:
        return apply("mod", other, self)

    def __neg__(self) -> Any:
        return apply("neg", self)


Number: TypeAlias = int | float | Sym
Size: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Size, ...]


def symbol(name: str, value: int | float, low: float = -math.inf) -> Sym:
    """Make a new symbol with the hint `value`. Guards must keep it at `low` or above."""
    result = Sym("symbol", (), name, value)
    result.low = low
    return result


def hint(number: Any) -> Any:
    """A symbolic number's value in the traced call. Anything else is returned unchanged."""
    return number.hint if isinstance(number, Sym) else number


def apply(op: str, *args: Any) -> Any:
    """Apply one of `OPERATIONS`. Returns a plain number if the result is provably constant."""
    function, spelling = OPERATIONS[op]
    if not any(isinstance(arg, Sym) for arg in args):
        return function(*args)
    args = tuple(arg.item() if isinstance(arg, np.generic) else arg for arg in args)
    value = function(*map(hint, args))
    integral = all(type(hint(arg)) is int for arg in args)
    if integral and (simpler := _simplify(op, *args)) is not None:
        return simpler
    result = Sym(op, args, spelling.format(*map(repr, args)), value)
    if integral and op in ("floordiv", "mod", "min", "max"):
        result.low, result.high = _bounds_of_operation(op, bounds(args[0]), bounds(args[1]))
    return result


def negated(condition: Sym) -> Sym:
    """The opposite of a condition. It is not simplified, so it is symbolic too."""
    is_exact = condition.op in COMPARISONS and all(type(hint(x)) is int for x in condition.args)
    op, args = (
        (_OPPOSITES[condition.op], condition.args) if is_exact else ("eq", (condition, False))
    )
    return Sym(op, args, OPERATIONS[op][1].format(*map(repr, args)), not condition.hint)


def product(sizes: Iterable[Size]) -> Any:
    return math.prod(sizes)


def bounds(number: Number) -> tuple[float, float]:
    return (number.low, number.high) if isinstance(number, Sym) else (number, number)


def symbols_in(number: object) -> set[Sym]:
    if not isinstance(number, Sym):
        return set()
    if number.op == "symbol":
        return {number}
    parts = [a for atoms, _ in number.args for a in atoms] if number.op == "poly" else number.args
    return set().union(*map(symbols_in, parts))


def substitute(number: Any, values: Mapping[Sym, Number]) -> Any:
    """Replace symbols in an expression. With a number for each symbol, this evaluates it."""
    if not isinstance(number, Sym):
        return number
    if number in values:
        return substitute(values[number], values)
    if number.op == "symbol":
        return number
    if number.op == "poly":
        return sum(c * product(substitute(a, values) for a in atoms) for atoms, c in number.args)
    return apply(number.op, *(substitute(arg, values) for arg in number.args))


def terms(size: Size) -> Terms:
    """An integer expression as a polynomial: the coefficient of each product of atoms."""
    if not isinstance(size, Sym):
        return {(): size} if size else {}
    return dict(size.args) if size.op == "poly" else {(size,): 1}


def _collect(pairs: Iterable[tuple[Iterable[Sym], int]]) -> Size:
    """The canonical form of a sum of products."""
    sums: Terms = {}
    for factors, coefficient in pairs:
        key = tuple(sorted(factors, key=repr))
        sums[key] = sums.get(key, 0) + coefficient
    args = sorted(((k, c) for k, c in sums.items() if c), key=lambda t: (-len(t[0]), repr(t[0])))
    if not any(atoms for atoms, _ in args):
        return sums.get((), 0)
    if len(args) == 1 and len(args[0][0]) == 1 and args[0][1] == 1:
        return args[0][0][0]
    words = ("*".join(map(repr, atoms if c == 1 and atoms else (c, *atoms))) for atoms, c in args)
    value = sum(c * math.prod(atom.hint for atom in atoms) for atoms, c in args)
    result = Sym("poly", tuple(args), f"({' + '.join(words).replace('+ -', '- ')})", value)
    ranges = [_bounds_of_term(atoms, c) for atoms, c in args]
    result.low, result.high = sum(r[0] for r in ranges), sum(r[1] for r in ranges)
    return result


def _bounds_of_term(atoms: tuple[Sym, ...], coefficient: int) -> list[float]:
    if abs(coefficient) > 2**64 or (len(atoms) > 1 and any(a.low <= 0 for a in atoms)):
        return [-math.inf, math.inf]
    ends = math.prod(a.low for a in atoms), math.prod(a.high for a in atoms)
    return sorted(coefficient * end for end in ends)


def _bounds_of_operation(
    op: str, left: tuple[float, float], right: tuple[float, float]
) -> tuple[float, float]:
    if op in ("min", "max"):
        pick = OPERATIONS[op][0]
        return pick(left[0], right[0]), pick(left[1], right[1])
    if op == "mod" and right[0] > 0:
        return 0, right[1] - 1
    if op == "floordiv" and right[0] > 0 and left[0] >= 0:
        return left[0] // right[1], left[1]
    return -math.inf, math.inf


def _divide(left: Size, right: Size) -> Size | None:
    """The exact quotient of two sizes, if `right` divides `left` as a polynomial."""
    if left == right:
        return 1
    divisor = terms(right)
    if len(divisor) != 1:
        return _long_division(left, right) if divisor else None
    ((factors, scale),) = divisor.items()
    quotient = []
    for atoms, coefficient in terms(left).items():
        rest = list(atoms)
        for factor in factors:
            if factor not in rest:
                return None
            rest.remove(factor)
        if coefficient % scale:
            return None
        quotient.append((rest, coefficient // scale))
    return _collect(quotient)


def cancel(left: Any, right: Any) -> tuple[Size, Size]:
    """The sides of an integer equation, without the terms and positive factors that they share."""
    theirs = terms(right)
    shared = _collect((k, min(c, theirs[k])) for k, c in terms(left).items() if k in theirs)
    left, right = left - shared, right - shared
    if len(terms(left)) != 1 or len(terms(right)) != 1:
        return left, right
    ((atoms, scale),), ((others, other_scale),) = terms(left).items(), terms(right).items()
    common = (x for x in (Counter(atoms) & Counter(others)).elements() if x.low >= 1)
    factor = _collect([(common, math.gcd(scale, other_scale))])
    return left // factor, right // factor


def _long_division(left: Size, right: Size) -> Size | None:
    def leading(size: Size) -> Size:
        return _collect(
            [max(terms(size).items(), key=lambda x: (len(x[0]), sorted(map(repr, x[0]))))]
        )

    quotient: Size = 0
    while terms(left):
        if (term := _divide(leading(left), leading(right))) is None:
            return None
        quotient, left = quotient + term, left - term * right
    return quotient


def _simplify(op: str, left: Size, right: Size = 0) -> Any:
    """An integer operation's result in a simpler form, or None."""
    if op in ("add", "sub"):
        sign = 1 if op == "add" else -1
        return _collect([*terms(left).items(), *((k, sign * c) for k, c in terms(right).items())])
    if op == "mul":
        pairs = terms(left).items(), terms(right).items()
        return _collect((a + b, c * d) for a, c in pairs[0] for b, d in pairs[1])
    if op == "neg":
        return left * -1
    if op == "int":
        return left
    if op in ("floordiv", "mod") and (quotient := _divide(left, right)) is not None:
        return quotient if op == "floordiv" else 0
    if op == "floordiv" and type(right) is int and right > 0:
        rest = terms(left).get((), 0)
        if (quotient := _divide(left - rest, right)) is not None:
            return quotient + rest // right
        # (a // b + c) // d is (a + b * c) // (b * d), which keeps strided sizes short.
        for atoms, coefficient in terms(left).items():
            if coefficient == len(atoms) == 1 and atoms[0].op == "floordiv":
                inner, divisor = atoms[0].args
                if type(divisor) is int and divisor > 0:
                    return (inner + divisor * (left - atoms[0])) // (divisor * right)
    if op in COMPARISONS or op in ("min", "max"):
        low, high = bounds(left - right)
        if op in ("min", "max"):
            ordered = (right, left) if low >= 0 else (left, right) if high <= 0 else (None, None)
            return ordered[op == "max"]
        compare = OPERATIONS[op][0]
        outcomes = {compare(low, 0), compare(high, 0), compare(min(max(0, low), high), 0)}
        return outcomes.pop() if len(outcomes) == 1 else None
    return None
