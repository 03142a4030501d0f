"""Turns a fragment of a saved model into a guarded call that the register machine can make."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sotjit.backends.native.codegen import machine
from sotjit.backends.native.codegen.assemble import Routine
from sotjit.backends.native.executable import planning, size_parsing
from sotjit.backends.native.runtime.frozen import DerivedInputs
from sotjit.backends.native.runtime.registers import MOST_AXES, TYPES
from sotjit.backends.native.target import Target
from sotjit.graph import sizes
from sotjit.graph.sizes import Number, Sym
from sotjit.saved.donation import InPlace
from sotjit.saved.fragments import ProgramFragment
from sotjit.saved.tracing import symbol_name, symbol_position

_MOST_VARIANTS = 8


class Variant(NamedTuple):
    guard: Routine
    body: Routine


class FragmentCalls:
    """The native forms of one fragment. There is none if it needs Python.

    Usually one serves all sizes. But formulas have only integer arithmetic, so a symbol that passes
    through a float, as in `int(n * 0.5)`, is *pinned*: it has a variant for each value.
    """

    def __init__(self, fragment: ProgramFragment, values: Sequence[Any], target: Target) -> None:
        self.fragment, self.target = fragment, target
        self.variants: dict[tuple[int, ...], Variant] = {}
        self.pinned: list[int] = []  # Positions among the symbols.
        outputs = fragment.callable.graph.outputs if fragment.callable else ()
        fits = all(len(x.meta.shape) <= MOST_AXES and x.meta.dtype in TYPES for x in outputs)
        derived = self.derived_inputs(values) if fits else None
        self.is_native = derived is not None
        self.derived_count = sum(len(part) for each in derived or () for part in each)
        if derived is None:
            return
        variant = self._build(derived, {})
        unknown = [x.contents for each in variant for x in each.scalars]
        unknown += (x for each in variant for x in each.sizes if sizes.symbols_in(x) != {x})
        self.pinned = sorted(map(symbol_position, set().union(*map(sizes.symbols_in, unknown))))
        if not unknown:
            self.variants[()] = variant
        # The capacity of a donation changes at any time, and so cannot be pinned.
        self.is_native = all(position < len(fragment.latest) for position in self.pinned)

    def derived_inputs(self, values: Sequence[Any]) -> list[DerivedInputs] | None:
        graph, inputs = self.fragment.callable, self.fragment.inputs
        return graph.derived_inputs([values[number] for number in inputs]) if graph else None

    @property
    def lacks_variant(self) -> bool:
        """Whether Python's last call of the fragment had sizes that another variant could take."""
        has_room = self.is_native and len(self.variants) < _MOST_VARIANTS
        return has_room and self._latest() not in self.variants

    def add_variant(self, values: Sequence[Any]) -> None:
        if (derived := self.derived_inputs(values)) is not None:
            numbers = self._latest()
            self.variants[numbers] = self._build(derived, dict(zip(self.pinned, numbers)))

    def _latest(self) -> tuple[int, ...]:
        return tuple([self.fragment.latest[position] for position in self.pinned])

    def _build(self, derived: Sequence[DerivedInputs], pins: Mapping[int, int]) -> Variant:
        fragment = self.fragment
        assert fragment.callable
        symbols = [sizes.symbol(symbol_name(k), n) for k, n in enumerate(fragment.latest)]
        fixed: dict[Sym, Number] = {symbols[k]: n for k, n in pins.items()}
        names = {x.text: fixed.get(x, x) for x in symbols}
        conditions = size_parsing.parse_conjunction(fragment.conditions, names)
        conditions += (planning.equal(symbols[k], n) for k, n in pins.items())
        donations, aliases = fragment.in_place or InPlace()
        rooms = [sizes.substitute(x.length, fixed) for x in donations]
        lengths = [sizes.substitute(x.length, fixed) for x in aliases]
        guard = machine.guard_routine(conditions, rooms, lengths, self.target)
        return Variant(guard, fragment.callable.routine(derived, fixed, self.target))
