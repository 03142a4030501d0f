"""Formulas: the arithmetic that computes the words of descriptors from a call's sizes.

A formula is four words: an operation and three arguments. The arguments are the positions of
earlier formulas, except that "constant" holds its number and "argument" the position of a size.
"threads" takes none, and gives the call's number of threads. `runtime/binding.c` evaluates them.
"""

from __future__ import annotations

import functools
import operator
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from sotjit.backends.native.executable import float_formulas
from sotjit.graph import sizes
from sotjit.graph.sizes import Size, Sym

# A divisor can be 0 only in a choice that is not taken.
_ARITHMETIC: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "lt": operator.lt,
    "eq": operator.eq,
    "select": lambda condition, a, b: a if condition else b,
    **float_formulas.ARITHMETIC,
}
_OPERATIONS = ("constant", "argument", "threads", *_ARITHMETIC)  # As in the runner's enum.
_LIMIT = 2**63
_LARGEST_EXPONENT = 8

# The most threads that a call may use. What must be chosen when compiling is chosen for one.
NUM_THREADS = sizes.symbol("num_threads", 1, low=1)


@dataclass(eq=False)
class Formula:
    position: int


IntOrFormula: TypeAlias = "int | Formula"


class Formulas:
    """The distinct formulas of one executable. `arguments` are the sizes that they read."""

    def __init__(self) -> None:
        self.arguments: list[Sym] = []
        self._rows: dict[tuple[int, ...], Formula] = {}
        self._known: dict[Sym, IntOrFormula] = {}

    def of(self, size: Size | Formula) -> IntOrFormula:
        """The formula that computes a symbolic size, or the plain int for a constant one."""
        if not isinstance(size, Sym):
            return size if isinstance(size, Formula) else int(size)
        if size not in self._known:
            self._known[size] = self._translate(size)
        return self._known[size]

    def apply(self, op: str, *args: Size | Formula) -> IntOrFormula:
        numbers = [self.of(arg) for arg in args]
        if not any(isinstance(number, Formula) for number in numbers):
            return int(_ARITHMETIC[op](*numbers))
        neutral = {"add": 0, "mul": 1}.get(op)
        if neutral in numbers:
            return numbers[1 - numbers.index(neutral)]
        return self._row(op, *(self.formula(number).position for number in numbers))

    def reduce(self, op: str, items: Iterable[Size | Formula], initial: int) -> IntOrFormula:
        return functools.reduce(functools.partial(self.apply, op), items, self.of(initial))

    def formula(self, number: IntOrFormula) -> Formula:
        return number if isinstance(number, Formula) else self._row("constant", number)

    def to_bytes(self) -> bytes:
        return array("q", [word for row in self._rows for word in row]).tobytes()

    def _row(self, op: str, first: int, second: int = 0, third: int = 0) -> Formula:
        row = _OPERATIONS.index(op), first, second, third
        return self._rows.setdefault(row, Formula(len(self._rows)))

    def _translate(self, size: Sym) -> IntOrFormula:
        if size == NUM_THREADS:
            return self._row("threads", 0)
        if size.op == "poly" and all(_fits(coefficient) for _, coefficient in size.args):
            products = (self.reduce("mul", atoms, coefficient) for atoms, coefficient in size.args)
            return self.reduce("add", products, 0)
        if size.op in _ARITHMETIC and all(map(_fits, size.args)):
            return self.apply(size.op, *size.args)
        if all(map(_fits, size.args)) and (simpler := self._derived(size)) is not None:
            return simpler
        if type(size.hint) is not float and (rewritten := float_formulas.on_words(size)):
            return self.of(rewritten)
        # A symbol, or what only Python can compute, such as a size from a float argument.
        self.arguments.append(size)
        return self._row("argument", len(self.arguments) - 1)

    def _derived(self, size: Sym) -> IntOrFormula | None:
        """An integer operation that has no formula of its own, in terms of those that do."""
        match size.op, size.args:
            case "int", [condition]:
                return self.of(condition)
            case "and", [a, b] if type(size.hint) is bool:
                return self.apply("mul", a, b)
            case "and", [a, int(mask)] if (
                mask >= 0 and (mask + 1).bit_count() == 1 and _fits(mask + 1)
            ):
                return self.apply("mod", a, mask + 1)
            case "pow", [base, int(exponent)] if 0 <= exponent <= _LARGEST_EXPONENT:
                return self.reduce("mul", [base] * exponent, 1)
        return None


def _fits(number: Size | float) -> bool:
    """Whether a formula can take `number`: it is an integer symbol, or a constant within int64."""
    if isinstance(number, Sym):
        return isinstance(sizes.hint(number), int)
    return isinstance(number, int) and -_LIMIT <= number < _LIMIT


def evaluate(formulas: bytes, arguments: Sequence[int], num_threads: int = 1) -> list[int]:
    """Evaluate all formulas with Python's integers, for a call whose sizes overflow int64 in C."""
    words, values = array("q", formulas), list[int]()
    for code, *args in zip(*[iter(words)] * 4):
        op = _OPERATIONS[code]
        if op in _ARITHMETIC:
            values.append(_ARITHMETIC[op](*(values[k] for k in args[: 2 + (op == "select")])))
        elif op == "threads":
            values.append(num_threads)
        else:
            values.append(args[0] if op == "constant" else arguments[args[0]])
    return values
