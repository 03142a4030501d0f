"""Turns a fragment of a saved model into a guarded call that the register machine can make."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from sotjit.backends.native.callable_graph import in_order
from sotjit.backends.native.codegen import machine
from sotjit.backends.native.codegen.assemble import Routine
from sotjit.backends.native.executable import size_parsing
from sotjit.backends.native.runtime.frozen import DerivedInputs
from sotjit.backends.native.runtime.registers import MOST_AXES, TYPES
from sotjit.backends.native.target import Target
from sotjit.graph import sizes
from sotjit.saved.donation import InPlace
from sotjit.saved.fragments import ProgramFragment
from sotjit.saved.tracing import symbol_name


class GuardedCall(NamedTuple):
    guard: Routine
    body: Routine


class FragmentCalls:
    """The `native` form of one fragment, for all sizes. It is None if the fragment needs Python."""

    def __init__(self, fragment: ProgramFragment, values: Sequence[Any], target: Target) -> None:
        self.fragment = fragment
        outputs = fragment.callable.graph.outputs if fragment.callable else ()
        fits = all(len(x.meta.shape) <= MOST_AXES and x.meta.dtype in TYPES for x in outputs)
        derived = self.derived_inputs(values) if fits else None
        self.derived_count = len(in_order(derived or ()))
        self.native = None if derived is None else self._build(derived, target)

    def derived_inputs(self, values: Sequence[Any]) -> list[DerivedInputs] | None:
        graph, inputs = self.fragment.callable, self.fragment.inputs
        return graph.derived_inputs([values[number] for number in inputs]) if graph else None

    def _build(self, derived: Sequence[DerivedInputs], target: Target) -> GuardedCall | None:
        """None if it has a number that no formula gives, such as `n // 0.5`."""
        fragment = self.fragment
        assert fragment.callable
        symbols = (sizes.symbol(symbol_name(k), n, low=0) for k, n in enumerate(fragment.hints))
        names = {x.text: x for x in symbols}
        conditions = size_parsing.parse_conjunction(fragment.conditions, names)
        donations, aliases = fragment.in_place or InPlace()
        rooms, lengths = [x.length for x in donations], [x.length for x in aliases]
        guard = machine.guard_routine(conditions, rooms, lengths, target)
        call = GuardedCall(guard, fragment.callable.routine(derived, target))
        is_plain = all(sizes.symbols_in(x) == {x} for each in call for x in each.sizes)
        return call if is_plain and not any(each.scalars for each in call) else None
