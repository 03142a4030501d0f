"""Decides which sizes and numbers are symbols, and turns questions about them into guards."""

from __future__ import annotations

import math
from typing import Any

from sotjit.graph import sizes
from sotjit.graph.assumptions import Assumptions
from sotjit.graph.sizes import Sym
from sotjit.guards.checks import AtLeast, Equals, Exactly, Guards, HasShape, Truth
from sotjit.guards.sources import Item, Length, Source
from sotjit.steering import breaks

VARIES = object()


class Shapes(Assumptions):
    """`history` maps a source's name to its value in earlier translations, or to VARIES.

    All places in one function share what is known of numbers, so a loop's counter is found to vary
    once. Sizes are kept apart by `place`, since one name often goes through many shapes.
    """

    def __init__(self, history: dict[Any, Any], place: object, dynamic: bool | None) -> None:
        super().__init__()
        self.guards, self.history, self.place, self.dynamic = Guards(), history, place, dynamic
        self.seen: dict[Any, Any] = {}  # What this trace adds to the history.

    def assume(self, expression: Sym, outcome: bool) -> None:
        super().assume(expression, outcome)
        self.guards.require(Truth(expression, outcome))

    def fix(self, number: Sym) -> None:
        super().fix(number)
        self.guards.require(Exactly(number, number.hint))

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

    def input_shape(self, whole: Source, shape: list[int], static: bool) -> tuple[Any, ...]:
        """Guard a tensor's shape, with symbols for the sizes that may change."""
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
