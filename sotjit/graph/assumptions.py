"""Decides conditions on symbols by their hints, and records the outcomes for the guards."""

from __future__ import annotations

from typing import Any

from sotjit.graph import sizes
from sotjit.graph.sizes import Number, Shape, Size, Sym


class SizedByData(Exception):
    """The value of a data size is needed while tracing. It would be another in the next call."""


class Assumptions:
    """The conditions on symbols that a graph relies on.

    The graph is valid for all values of its symbols under which each expression in `outcomes` has
    the recorded value. A size stays symbolic only if it is at least `least_size`, which is 1 or 2.
    The conditions on data sizes are in `checks` too, as the graph must test those itself.
    """

    defines_sizes = False  # Sizes that depend on data may become symbols.
    symbols_vary = False  # Each symbol is known or meant to change, so specialising one is futile.

    def __init__(self, least_size: int = 2) -> None:
        self.least_size = least_size
        self.outcomes: dict[Sym, bool | float] = {}
        self.equalities: dict[Sym, Number] = {}
        self.data_sizes: dict[Sym, int] = {}  # Each one's position in the order of definition.
        self.checks: list[Sym] = []
        self._simplified: dict[tuple[str, int], Number] = {}
        self._held: dict[tuple[str, str, str], bool] = {}

    def assume(self, expression: Sym, outcome: bool) -> None:
        self.outcomes[expression] = outcome

    def data_size(self, line: tuple[str, int], value: int, guess: Size | None) -> Sym | None:
        """A new symbol for a size that an op on `line` computes from data, with the hint `value`.

        It is assumed to equal `guess`, if there is one. None says to leave the size unknown.
        """
        symbol = sizes.symbol(f"u{len(self.data_sizes)}", value, low=0)
        self.data_sizes[symbol] = len(self.data_sizes)
        if guess is None and value >= self.least_size:
            self.holds("ge", symbol, self.least_size)
            symbol.low = self.least_size
        else:
            self.holds("eq", symbol, value if guess is None else guess)
        return symbol

    def latest_data_size(self, number: object) -> Sym | None:
        """The data size in an expression that is defined last, or None if it has none."""
        found = sizes.symbols_in(number) & self.data_sizes.keys() if self.data_sizes else ()
        return max(found, key=self.data_sizes.__getitem__, default=None)

    def depends_on_data(self, number: object) -> bool:
        return bool(self.data_sizes and self.latest_data_size(self.simplify(number)))

    def needs_data(self) -> Exception:
        """What to raise where the value of a data size is needed."""
        return SizedByData()

    def keeps_changing(self, where: object, value: object) -> bool:
        """Record that the code at `where` is specialised to `value`; say if that keeps failing.

        A subclass that remembers earlier translations returns True once they saw other values.
        """
        return False

    def simplify(self, number: Any) -> Any:
        """Rewrite an expression with the equalities that have been assumed so far."""
        if type(number) is not Sym or not self.equalities:
            return number
        key = number.text, len(self.equalities)
        if key not in self._simplified:
            self._simplified[key] = sizes.substitute(number, self.equalities)
        return self._simplified[key]

    def holds(self, op: str, left: Number, right: Number) -> bool:
        """Compare two numbers by their hints, and assume that outcome from now on."""
        if type(left) is not Sym and type(right) is not Sym:
            return bool(sizes.OPERATIONS[op][0](left, right))
        if (key := (op, repr(left), repr(right))) not in self._held:
            condition = sizes.apply(op, self.simplify(left), self.simplify(right))
            self._held[key] = self.decide(condition)
        return self._held[key]

    def same(self, left: Shape, right: Shape) -> bool:
        """Like `holds`, for the equality of two shapes. An unknown size equals no other."""
        return len(left) == len(right) and all(
            a is not None and b is not None and self.holds("eq", a, b) for a, b in zip(left, right)
        )

    def decide(self, condition: Sym | bool) -> bool:
        """Evaluate a condition by its hint, and assume that outcome from now on."""
        condition = _cancelled(self.simplify(condition))
        if not isinstance(condition, Sym):
            return bool(condition)
        outcome = bool(condition.hint)
        if condition not in self.outcomes:
            if self.latest_data_size(condition):
                self.outcomes[condition] = outcome
                self.checks.append(condition if outcome else sizes.negated(condition))
            else:
                self.assume(condition, outcome)
            if condition.op == ("eq" if outcome else "ne"):
                self._learn(*condition.args)
            elif condition.op in ("lt", "le", "gt", "ge"):
                self._learn_from_bound(condition)
        return outcome

    def specialise(self, number: Number) -> Any:
        """Return a number's value in the traced call, and assume that it always has that value."""
        number = self.simplify(number)
        if not isinstance(number, Sym):
            return number
        if type(number.hint) is bool:
            return self.decide(number)
        if self.latest_data_size(number):
            raise self.needs_data()
        if type(number.hint) is float:
            self.fix(number)
        else:
            self.holds("eq", number, number.hint)
        return number.hint

    def fix(self, number: Sym) -> None:
        """Assume that a symbolic float always equals its hint, bit for bit."""
        self.outcomes[number] = self.equalities[number] = number.hint

    def _learn_from_bound(self, condition: Sym) -> None:
        """Derive an equality from an inequality that pins a symbol to its lower bound.

        For example, a size that is at least 1 and not above 1 equals 1.
        """
        for side, other in (condition.args, condition.args[::-1]):
            if type(other) is int and side.op == "symbol" and side.hint == side.low:
                if sizes.substitute(condition, {side: side.hint + 1}) != condition.hint:
                    self.equalities[side] = side.hint

    def _known_from(self, number: Number) -> int:
        """How many data sizes must have been defined for an expression to have a value."""
        latest = self.latest_data_size(number)
        return self.data_sizes[latest] + 1 if latest else 0

    def _learn(self, left: Number, right: Number) -> None:
        """Turn an assumed integer equation into a substitution for `simplify`, if possible."""
        if type(sizes.hint(left)) is not int or type(sizes.hint(right)) is not int:
            return
        # Substitute a constant if there is one, or else replace the symbol with the weaker bounds.
        pairs = sorted([(left, right), (right, left)], key=lambda pair: sizes.bounds(pair[0])[0])
        pairs = [pair for pair in pairs if self._known_from(pair[1]) <= self._known_from(pair[0])]
        for old, new in pairs:
            if isinstance(old, Sym) and (old.op == "symbol" or not isinstance(new, Sym)):
                if old not in sizes.symbols_in(new):
                    self.equalities[old] = new
                    return
        # From `n // 2 == 2 * (n // 4)` or the like, as when upsampling restores an image's size,
        # replace the quotient by the polynomial.
        for old, new in pairs:
            if isinstance(old, Sym) and isinstance(new, Sym):
                if (old.op, new.op) == ("floordiv", "poly") and old.text not in new.text:
                    self.equalities[old] = new
                    return


def _cancelled(condition: Sym | bool) -> Sym | bool:
    """An integer equation without what its sides share, which may leave no data size to check."""
    if isinstance(condition, Sym) and condition.op in ("eq", "ne"):
        if all(type(sizes.hint(side)) is int for side in condition.args):
            return sizes.apply(condition.op, *sizes.cancel(*condition.args))
    return condition
