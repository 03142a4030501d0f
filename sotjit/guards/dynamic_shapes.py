"""Decides which sizes and numbers are symbols, and turns questions about them into guards."""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Container, Hashable
from types import CodeType
from typing import Any, TypeAlias

from sotjit.config import Options
from sotjit.directives import graph_breaks
from sotjit.graph import sizes
from sotjit.graph.assumptions import Assumptions
from sotjit.graph.sizes import Sym
from sotjit.guards.checks import AtLeast, Equals, Exactly, Guards, HasShape, Truth
from sotjit.guards.source_names import Names
from sotjit.guards.sources import Item, Length, Source

# What earlier translations of a function saw: for each key a value, a count, or VARIES.
ShapeProfile: TypeAlias = dict[Hashable, Any]

VARIES = object()
_ALL_SIZES = "all sizes"  # In the history, in place of a name.


class InputRole(enum.Enum):
    """How an input comes to the code, which says how likely its sizes are to change."""

    PARAMETER = enum.auto()  # They never become symbols.
    HELD = enum.auto()  # By a Layer, a module or a closure.
    PASSED = enum.auto()


class Shapes(Assumptions):
    """`profile` maps a source's name to its value in earlier translations, or to VARIES.

    All places in one function share what is known of numbers, so a loop's counter is found to vary
    once. Sizes are kept apart by `place`, since one name often goes through many shapes.
    """

    def __init__(self, profile: ShapeProfile, place: str, options: Options) -> None:
        super().__init__(least_size=1 if options.is_native else 2)
        self.guards, self.profile, self.place = Guards(), profile, place
        self.dynamic, self.seen = options.dynamic, ShapeProfile()  # What this trace adds to it.
        self.all_dynamic = (_ALL_SIZES, place) in profile
        self.may_go_dynamic = options.is_native and options.dynamic is None and not self.all_dynamic
        self.has_static_input = False  # Some passed size is fixed.
        self._names = Names(self.guards.symbols)
        self._series_shapes: dict[Hashable, tuple[list[int], tuple[Any, ...]]] = {}

    def make_all_dynamic(self) -> None:
        """Let later traces take the sizes of all passed tensors as symbols."""
        self.profile[_ALL_SIZES, self.place] = VARIES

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
        if type(value) is CodeType:  # The history goes when its function's code does.
            value = hash(value)
        return self._varies((self._names.of(source).text, place), value)

    def _varies(self, key: Hashable, value: object) -> bool:
        before = self.profile.get(key, value)
        changed = type(before) is not type(value) or not (before is value or before == value)
        self.seen[key] = VARIES if changed else value
        return changed

    def keeps_changing(self, where: object, value: object) -> bool:
        count, values = self.profile.get((where, self.place), (0, ()))
        if value in values:
            return False
        values = self.seen.get((where, self.place), (0, values))[1]
        self.seen[where, self.place] = count + 1, (*values[-64:], value)
        return count >= graph_breaks.MAX_SPECIALISATIONS

    def new_symbol(self, source: Source, value: Any, low: float = -math.inf) -> Sym:
        symbol = sizes.symbol(f"s{len(self.guards.symbols)}", value, low)
        self.guards.symbols[symbol] = source
        return symbol

    def input_shape(
        self, whole: Source, shape: list[int], role: InputRole, marked: Container[int]
    ) -> tuple[Any, ...]:
        """Guard a tensor's shape, with symbols for the sizes that may change or are `marked`."""
        is_fixed = role is InputRole.PARAMETER or self.dynamic is False or whole.trusted
        name = "" if is_fixed else self._names.of(whole).text
        dynamic_axes = [
            not is_fixed and self._is_dynamic(f"{name}[{axis}]", axis, size, role, axis in marked)
            for axis, size in enumerate(shape)
        ]
        if not any(dynamic_axes):
            self.guards.require(HasShape(whole, tuple(shape)))
            return tuple(shape)
        self.guards.require(Equals(Length(whole), len(shape)))
        if self.all_dynamic and (shared := self._shape_of_series(whole, name, shape)):
            return shared
        result, least = [], self.least_size
        for axis, (size, is_dynamic) in enumerate(zip(shape, dynamic_axes)):
            source = Item(whole, axis)
            self.guards.require(AtLeast(source, least) if is_dynamic else Equals(source, size))
            result.append(self.new_symbol(source, size, low=least) if is_dynamic else size)
        self._series_shapes.setdefault(_series(name), (shape, (whole, *result)))
        return tuple(result)

    def _is_dynamic(
        self, name: str, axis: int, size: int, role: InputRole, is_marked: bool
    ) -> bool:
        has_varied = self._varies((name, self.place), size)
        if size < self.least_size:
            return False
        if self.dynamic or is_marked:
            return True
        if role is InputRole.PASSED and self.all_dynamic:
            # A 1 is mostly an axis to broadcast, or the one step of a decoder. A batch may grow.
            return size > 1 or axis == 0
        self.has_static_input |= role is InputRole.PASSED and not has_varied
        return has_varied

    def _shape_of_series(self, whole: Source, name: str, shape: list[int]) -> tuple[Any, ...]:
        """Tensors such as each layer's cache share their symbols, until two of them differ."""
        key = f"the shapes of {_series(name)}", self.place
        if key in self.profile or _series(name) not in self._series_shapes:
            return ()
        seen, (first, *result) = self._series_shapes[_series(name)]
        if seen != shape:
            self.seen[key] = VARIES
            return ()
        self.guards.require(Equals(whole, first))
        return tuple(result)


def _series(name: str) -> str:
    return re.sub(r"\[\d+\]", "[...]", name)
