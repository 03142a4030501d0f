"""Decides which sizes and numbers are symbols, and turns questions about them into guards."""

from __future__ import annotations

import math
from typing import Any

from sotjit.graph import sizes
from sotjit.graph.sizes import Sym
from sotjit.guards.checks import AtLeast, Equals, Exactly, Guards, HasShape, Truth
from sotjit.guards.sources import Attribute, Item, Length, Source
from sotjit.steering import breaks

VARIES = object()


class Shapes:
    """`history` maps a source's name to its value in earlier translations, or to VARIES.

    All places in one function share what is known of numbers, so a loop's counter is found to vary
    once. Sizes are kept apart by `place`, since one name often goes through many shapes.
    """

    def __init__(self, history: dict[Any, Any], place: object, dynamic: bool | None) -> None:
        self.guards, self.history, self.place, self.dynamic = Guards(), history, place, dynamic
        self.seen: dict[Any, Any] = {}  # What this trace adds to the history.
        self.equalities: dict[Sym, Any] = {}
        self.decided: set[Sym] = set()

    def varies(self, source: Source, value: object, place: object = None) -> bool:
        """Whether an earlier translation saw another value here."""
        if self.dynamic is False or source.trusted:
            return False
        key = self.guards.name(source).text, place
        before = self.history.get(key, value)
        changed = type(before) is not type(value) or not (before is value or before == value)
        self.seen[key] = VARIES if changed else value
        return changed

    def keeps_changing(self, where: object, value: object) -> bool:
        """Note a specialisation to a value, and tell whether earlier ones there were in vain."""
        count, values = self.history.get((where, self.place), (0, ()))
        if value in values:
            return False
        values = self.seen.get((where, self.place), (0, values))[1]
        self.seen[where, self.place] = count + 1, (*values[-64:], value)
        return count >= breaks.MAX_SPECIALISATIONS

    def new_symbol(self, source: Source, value: Any, low: float = -math.inf) -> Sym:
        symbol = sizes.symbol(f"s{len(self.guards.symbols)}", value, low)
        self.guards.symbols[symbol] = source
        return symbol

    def input_shape(self, tensor: Source, shape: list[int], static: bool) -> tuple[Any, ...]:
        """Guard a tensor's shape, with symbols for the sizes that may change."""
        whole = Attribute(tensor, "shape")
        axes = [Item(whole, axis) for axis in range(len(shape))]
        free = [
            not static and (self.varies(axis, size, self.place) or bool(self.dynamic)) and size > 1
            for axis, size in zip(axes, shape)
        ]
        if not any(free):
            self.guards.require(HasShape(whole, tuple(shape)))
            return tuple(shape)
        self.guards.require(Equals(Length(whole), len(shape)))
        result = []
        for axis, size, is_free in zip(axes, shape, free):
            self.guards.require(AtLeast(axis, 2) if is_free else Equals(axis, size))
            result.append(self.new_symbol(axis, size, low=2) if is_free else size)
        return tuple(result)

    def simplify(self, number: Any) -> Any:
        """Rewrite by the equalities that guards have established so far."""
        return sizes.substitute(number, self.equalities) if self.equalities else number

    def holds(self, op: str, left: Any, right: Any) -> bool:
        """The outcome of a comparison, which a guard then keeps."""
        return self.decide(sizes.apply(op, self.simplify(left), self.simplify(right)))

    def decide(self, condition: Any) -> bool:
        condition = self.simplify(condition)
        if not isinstance(condition, Sym):
            return bool(condition)
        outcome = bool(condition.hint)
        if condition not in self.decided:
            self.decided.add(condition)
            self.guards.require(Truth(condition, outcome))
            if condition.op == ("eq" if outcome else "ne"):
                self._learn(*condition.args)
        return outcome

    def specialise(self, number: Any) -> Any:
        """The number's value in this call, which a guard then keeps."""
        number = self.simplify(number)
        if not isinstance(number, Sym):
            return number
        if type(number.hint) is bool:
            return self.decide(number)
        if type(number.hint) is float:
            self.guards.require(Exactly(number, number.hint))
            self.equalities[number] = number.hint
        else:
            self.holds("eq", number, number.hint)
        return number.hint

    def _learn(self, left: Any, right: Any) -> None:
        if type(sizes.hint(left)) is not int or type(sizes.hint(right)) is not int:
            return
        # Replace a constant for anything, and otherwise the symbol that has the weaker bounds.
        pairs = sorted([(left, right), (right, left)], key=lambda pair: sizes.bounds(pair[0])[0])
        for old, new in pairs:
            if isinstance(old, Sym) and (old.op == "symbol" or not isinstance(new, Sym)):
                if old not in sizes.symbols_in(new):
                    self.equalities[old] = new
                    return
