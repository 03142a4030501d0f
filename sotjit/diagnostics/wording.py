"""Sorts guards by their interest to the user, and says what changed when one fails."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from sotjit.cpython._objects import MISSING
from sotjit.guards.names import describe
from sotjit.guards.sources import Aspect
from sotjit.guards.statements import Role, Statement

_ONCE_EACH = "Each type, dtype and rank is compiled once. Convert the value before the call."
HINTS = {
    **dict.fromkeys((Aspect.TYPE, Aspect.DTYPE, Aspect.RANK), _ONCE_EACH),
    Aspect.SIZE: "A size turns symbolic when it changes; dynamic=True does so from the start.",
    Aspect.LENGTH: "Loops are unrolled. Keep the length the same, or decorate only the body.",
    Aspect.FLAG: "Each setting of a flag is compiled once.",
    Aspect.VALUE: "Keep it the same, or compute what depends on it outside and pass in a tensor.",
}


class SortedGuards(NamedTuple):
    """The distinct texts for each `Role`."""

    notable: list[str]
    on_parameters: list[str]
    routine: list[str]

    def summary(self) -> str:
        routine = f"{len(self.routine)} routine checks of types, functions and library state"
        parameters = f"{len(self.on_parameters)} checks of parameters, and "
        return f"also {parameters if self.on_parameters else ''}{routine}"


class Change(NamedTuple):
    guard: str
    old: str | None
    new: str
    subject: str
    hint: str


def sort_guards(guards: Iterable[Statement]) -> SortedGuards:
    distinct: dict[str, Statement] = {}
    for guard in guards:
        for part in [guard.on_axis(axis) for axis in range(len(guard.sizes))] or [guard]:
            distinct.setdefault(part.text, part)
    result = SortedGuards([], [], [])
    for guard in sorted(distinct.values(), key=_distance):
        result[guard.role].append(guard.text)
    return result


def _distance(guard: Statement) -> int:
    """Arguments and their own attributes come before what lies deep inside a model."""
    return max(guard.depth, 1) if guard.role is Role.NOTABLE else 0


def change(guard: Statement, found: Any) -> Change:
    """A failed guard with the old and new value, narrowed to one axis if it is on a shape."""
    aspect = guard.aspect
    if found is MISSING:
        return Change(guard.text, guard.expected, "absent", guard.subject, HINTS[aspect])
    if aspect is Aspect.TYPE:
        found = type(found)
    elif issubclass(type(found), list):  # Such as `paddle.Size`.
        found = list.copy(found)
    if aspect is Aspect.SIZE and type(found) is list:
        changed = [axis for axis, (old, new) in enumerate(zip(guard.sizes, found)) if old != new]
        if len(found) != len(guard.sizes):
            aspect = Aspect.RANK
        elif len(changed) == 1:
            guard, found = guard.on_axis(changed[0]), found[changed[0]]
    elif aspect is Aspect.LENGTH and type(found) is range:
        found = max(-((found.start - found.stop) // found.step), 0)  # `len` may overflow.
    elif aspect is Aspect.VALUE and (found is None or type(found) is bool):
        aspect = Aspect.FLAG
    return Change(guard.text, guard.expected, describe(found), guard.subject, HINTS[aspect])
