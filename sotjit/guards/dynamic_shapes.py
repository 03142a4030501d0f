"""Dynamic shapes: picks the sizes and numbers that become symbols, and guards assumptions.

A size is fixed when first seen. The *shape profile* remembers it, and a size that then differs
becomes a symbol in the next translation:

    f(x), x.shape is [4, 8]     traced as [4, 8]     guard: x.shape == [4, 8]
    f(x), x.shape is [6, 8]     traced as [s0, 8]    guards: x.shape[0] >= 1, x.shape[1] == 8
    f(x), x.shape is [9, 8]     reuses that fragment

Code that branches on a symbol follows its hint, and adds a guard: `if x.shape[0] > 5` guards
`s0 > 5`. Code that needs the number itself specialises the symbol, and guards `s0 == 6`.

Sizes are symbols from the start with `dynamic=True`, on axes that the user has marked, and in the
passed tensors of a large inference graph. A parameter's sizes never are.
"""

from __future__ import annotations

import enum
import math
import re
from collections import Counter
from collections.abc import Container, Hashable
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

from sotjit.config import Options
from sotjit.directives import graph_breaks
from sotjit.graph import sizes
from sotjit.graph.assumptions import Assumptions, SizedByData
from sotjit.graph.sizes import Shape, Size, Sym
from sotjit.guards.checks import AtLeast, Equals, Exactly, Guards, HasShape, Truth
from sotjit.guards.source_names import Names
from sotjit.guards.sources import Item, Length, Source

# What earlier translations of a function saw: for each key a value, a count, or VARIES.
ShapeProfile: TypeAlias = dict[Hashable, Any]

VARIES = object()
_ALL_SIZES = "all sizes"  # In the profile's key for `with_all_dynamic`.
DISTRUSTED = 2  # The count in the profile at which a data size stays unknown (failed_checks.py).
_NUMBERED_INDEX = re.compile(r"(\[[^\d\]]*|\.)\d+")  # As in [3], ['layer_3'] or layers.3.
_MOST_RETIREMENTS = 6  # For one line's data sizes, after which they all stay unknown.


class Retrace(Exception):
    """Raised to start the translation again, with `key` added to the shape profile."""

    def __init__(self, key: Hashable) -> None:
        self.key = key


class _SizeNeeded(graph_breaks.Break, SizedByData):
    """Breaks the graph for a data size's value, unless the graph builder can do without."""


class DataSizeKey(NamedTuple):
    """Names a data size in the shape profile: the `number`th that a site defines on a line."""

    place: str
    line: tuple[str, int]
    number: int

    @property
    def of_line(self) -> DataSizeKey:
        return self._replace(number=0)


class InputRole(enum.Enum):
    """How an input tensor reaches the code, which predicts whether its sizes will change."""

    PARAMETER = enum.auto()  # Its sizes never become symbols.
    HELD = enum.auto()  # By a Layer, a module or a closure.
    PASSED = enum.auto()


class Shapes(Assumptions):
    """The symbols of one trace. It turns each assumption about them into a guard.

    `profile` maps a source's name to its value in earlier translations, or to VARIES. All sites of
    a function share the entries for numbers, so a loop's counter is found to vary only once. Sizes
    are kept per site, named by `place`, since one variable often goes through many shapes.
    """

    def __init__(self, profile: ShapeProfile, place: str, options: Options) -> None:
        super().__init__(least_size=1 if options.is_native else 2)
        self.guards, self.profile, self.place = Guards(), profile, place
        # This trace's additions to the profile.
        self.dynamic, self.seen = options.dynamic, ShapeProfile()
        self.all_dynamic = (_ALL_SIZES, place) in profile
        self.may_go_dynamic = options.is_native and options.dynamic is None and not self.all_dynamic
        self.has_static_input = False  # Some passed size is fixed.
        self.defines_sizes = not callable(options.backend)
        self.symbols_vary = not self.all_dynamic
        self.data_keys: dict[Sym, DataSizeKey] = {}
        self.guessed: set[Sym] = set()
        self._data_sizes_on = Counter[Hashable]()
        self._has_distrusted = False
        self._names = Names(self.guards.symbols)
        self._series_shapes: dict[Hashable, tuple[list[int], Source, Shape]] = {}

    def with_all_dynamic(self) -> Retrace:
        """What to raise so that this site uses symbols for the sizes of all passed tensors."""
        return Retrace((_ALL_SIZES, self.place))

    @property
    def assertions_key(self) -> Hashable:
        """The key that is in the profile once this site's assertions have failed too often."""
        return "assertions", self.place

    def assume(self, expression: Sym, outcome: bool) -> None:
        super().assume(expression, outcome)
        self.guards.require(Truth(expression, outcome))

    def fix(self, number: Sym) -> None:
        super().fix(number)
        self.guards.require(Exactly(number, number.hint))

    def data_size(self, line: tuple[str, int], value: int, guess: Size | None) -> Sym | None:
        self._data_sizes_on[line] += 1
        own = DataSizeKey(self.place, line, self._data_sizes_on[line])
        doubts = self.profile.get(own, 0)
        if doubts >= DISTRUSTED or self.profile.get(own.of_line, 0) >= _MOST_RETIREMENTS:
            self._has_distrusted = True
            return None
        symbol = super().data_size(line, value, None if doubts else guess)
        assert symbol
        self.data_keys[symbol] = own
        if guess is not None and not doubts:
            self.guessed.add(symbol)
        return symbol

    def needs_data(self) -> graph_breaks.Break:
        return _SizeNeeded(self.reason_for_size)

    @property
    def reason_for_size(self) -> graph_breaks.Reason:
        """The reason for a break that needs a size which depends on data."""
        return graph_breaks.CHANGING_SIZE if self._has_distrusted else graph_breaks.DATA_SIZE

    def varies(self, source: Source, value: object, place: object = None) -> bool:
        """Whether an earlier translation saw another value at `source`.

        It also records this one.
        """
        if self.dynamic is False or source.trusted:
            return False
        if type(value) is CodeType:  # The profile goes when its function's code does.
            value = hash(value)
        return self._varies((self._names.of(source).text, place), value)

    def _varies(self, key: Hashable, value: object) -> bool:
        before = self.profile.get(key, value)
        changed = type(before) is not type(value) or not (before is value or before == value)
        self.seen[key] = VARIES if changed else value
        return changed

    def keeps_changing(self, where: object, value: object) -> bool:
        """Whether the line `where` has been specialised too often to do so for this new value."""
        count, values = self.profile.get((where, self.place), (0, ()))
        if value in values:
            return False
        values = self.seen.get((where, self.place), (0, values))[1]
        self.seen[where, self.place] = count + 1, (*values[-64:], value)
        return count >= graph_breaks.MAX_SPECIALISATIONS

    def new_symbol(self, source: Source, value: float, low: float = -math.inf) -> Sym:
        symbol = sizes.symbol(f"s{len(self.guards.symbols)}", value, low)
        self.guards.symbols[symbol] = source
        return symbol

    def input_shape(
        self, whole: Source, shape: list[int], role: InputRole, marked: Container[int]
    ) -> Shape:
        """Guard an input's shape, and return it with symbols for the sizes that may change.

        `whole` is the source of the shape, and `marked` has the axes that the user made dynamic.
        """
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
        may_share = self.all_dynamic or (role is InputRole.HELD and not self.dynamic)
        if may_share and (shared := self._shape_of_series(whole, name, shape)):
            return shared
        result, least = list[Size](), self.least_size
        for axis, (size, is_dynamic) in enumerate(zip(shape, dynamic_axes)):
            source = Item(whole, axis)
            self.guards.require(AtLeast(source, least) if is_dynamic else Equals(source, size))
            result.append(self.new_symbol(source, size, low=least) if is_dynamic else size)
        for series in _series(name):
            self._series_shapes.setdefault(series, (shape, whole, tuple(result)))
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
            # A 1 is mostly a broadcast axis or a decoder's one time step. A batch may grow.
            return size > 1 or axis == 0
        self.has_static_input |= role is InputRole.PASSED and not has_varied
        return has_varied

    def _shape_of_series(self, whole: Source, name: str, shape: list[int]) -> Shape:
        """The symbolic shape of an earlier input whose name differs only in an index, or ().

        Such tensors, like each layer's KV cache, share their symbols until two are seen to differ.
        """
        for series in _series(name):
            key = f"the shapes of {series}", self.place
            if key in self.profile or series not in self._series_shapes:
                continue
            seen, first, result = self._series_shapes[series]
            if seen == shape:
                self.guards.require(Equals(whole, first))
                return result
            self.seen[key] = VARIES
        return ()


def _series(name: str) -> list[str]:
    """The name without the numbers in any of its indices, and without that in just the first.

    So `past[3][2]` is like all of `past[...][...]`, or else like the same part of other layers.
    """
    return [_NUMBERED_INDEX.sub(r"\1...", name, count) for count in (0, 1)]
