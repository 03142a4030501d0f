"""The inlined calls of one cached function, and the guard that its cache agrees with them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, TypeGuard

from sotjit.guards import cache_entries
from sotjit.guards.checks import Claim
from sotjit.guards.dynamic_shapes import Retrace
from sotjit.guards.sources import Call, Collection, SourceOperand
from sotjit.values.base import Constant, Object, Value
from sotjit.values.containers import Mapping, Sequence

_MOST_CALLS = 64  # Distinct ones, in one trace.


class InlinedCalls:
    """The distinct calls of `function` that a trace has inlined.

    `retrace` is raised if a hit could give another result than the traced one. That hit may be on
    an old entry, or on one that an earlier call of the same trace makes.
    """

    def __init__(self, function: Object, retrace: Retrace) -> None:
        self.function, self.retrace = function, retrace
        self._entries: dict[Hashable, tuple[SourceOperand, cache_entries.Entry]] = {}

    def add(self, keywords: tuple[str, ...], arguments: list[Value], result: Value) -> int:
        """Note a call, and return its position among the distinct ones."""
        key = keywords, *map(_expression, (*arguments, result))
        if key not in self._entries:
            operands, reals = operands_and_reals(arguments)
            pattern, real_pattern = _pattern(result)
            entry = Collection(tuple, (keywords, Collection(tuple, operands), pattern))
            self._entries[key] = entry, (keywords, reals, real_pattern)
        if len(self._entries) > _MOST_CALLS:
            raise self.retrace
        return [*self._entries].index(key)

    def require_agreement(self) -> None:
        """Add the guard, once the trace has ended and all that it mutates is known."""
        function, heap = self.function, self.function.heap
        assert function.source
        mutated = [value for value in heap.mutated if value.cls in (list, dict)]
        entries, reals = zip(*self._entries.values())
        if not cache_entries.agree(function.real, tuple(x.real for x in mutated), *reals):
            raise self.retrace
        sources = Collection(tuple, tuple(x.source for x in mutated))
        test = Call(cache_entries.agree, (function.source, sources, *entries))
        test.trusted = False  # Even if its first argument is.
        heap.guards.require(Claim(function.source, "has cached only what it computes now", test))


def operands_and_reals(values: list[Value]) -> tuple[tuple[SourceOperand, ...], tuple[Any, ...]]:
    """Constants, external objects and tuples of those, as a source's operands and as they are now.

    Their values get no guard.
    """
    pairs = [*map(_operand_and_real, values)]
    return tuple(operand for operand, _ in pairs), tuple(real for _, real in pairs)


def _operand_and_real(value: Value) -> tuple[SourceOperand, Any]:
    if isinstance(value, Sequence) and value.cls is tuple:
        operands, reals = operands_and_reals(value.forced())
        return Collection(tuple, operands), reals
    if isinstance(value, Constant) and not value.source:
        return value.real if value.sym is None else value.part(), value.real
    return value.source, value.real


def _is_structure(value: Value) -> TypeGuard[Sequence | Mapping]:
    return isinstance(value, Sequence | Mapping) and (value.cls is tuple or not value.source)


def _members(container: Sequence | Mapping) -> list[Value]:
    if isinstance(container, Sequence):
        return container.forced()
    return [part for pair in container.entries.values() for part in pair]


def _expression(value: Value) -> Hashable:
    """A key that two values share only if they are the same in every call."""
    if _is_structure(value):
        return value.cls, *map(_expression, _members(value))
    if isinstance(value, Constant) and not value.source:
        return value.cls, repr(value.real if value.sym is None else value.sym)
    return value.source


def _pattern(value: Value) -> tuple[SourceOperand, cache_entries.Pattern]:
    """A result in the form that the guard compares, as a source's operand and as it is now."""
    if _is_structure(value):
        parts = [*map(_pattern, _members(value))]
        operands, reals = (x for x, _ in parts), (x for _, x in parts)
        return Collection(tuple, (value.cls, *operands)), (value.cls, *reals)
    operand, real = _operand_and_real(value)
    return Collection(tuple, (None, operand)), (None, real)
