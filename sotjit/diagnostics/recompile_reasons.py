"""Sorts guards by their interest to the user, and says what changed when one fails."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from sotjit.cpython._objects import MISSING
from sotjit.guards.source_names import describe
from sotjit.guards.sources import Aspect
from sotjit.guards.statements import GuardStatement, Role

_ONCE_EACH = "Each type, dtype and rank is compiled once. Convert the value before the call."
HINTS = {
    **dict.fromkeys((Aspect.TYPE, Aspect.DTYPE, Aspect.RANK), _ONCE_EACH),
    Aspect.SIZE: "A size turns symbolic when it changes; dynamic=True does so from the start.",
    Aspect.LENGTH: "This loop is unrolled. Make its turns alike, or decorate only the body.",
    Aspect.FLAG: "Each setting of a flag is compiled once.",
    Aspect.VALUE: "Keep it the same, or compute what depends on it outside and pass in a tensor.",
    Aspect.DATA_SIZE: (
        "It was often empty or took another branch, so the new code assumes less of it."
    ),
    Aspect.PRESENCE: (
        "Code is compiled once with an attribute or item and once without. Set it before the call."
    ),
    Aspect.IDENTITY: "Code is compiled for the very objects that it used. Make this one only once.",
    Aspect.TEST: "Each outcome of this test is compiled once.",
    Aspect.NEEDED_SIZE: (
        "Python or an op needs this size as a number, so each value is compiled once. "
        "Pad the input to a few sizes."
    ),
}
LOOP_END = (
    "A loop with a break is compiled once for going on and once for its end, with the code that "
    "follows. Remove the break to have one graph."
)
AFTER_BREAK = "The code after a break is compiled once for each type, dtype and rank that reach it."
# `dynamic=True` helps with neither of these.
SMALL_SIZE = "Sizes of 0 and 1 are compiled once each, apart from all larger ones."
TESTED_SIZE = "The code depends on a test of this size, and each outcome is compiled once."

_INDEX = re.compile(r"(?<=[^\d.]\.)\d+(?=\.)|(?<=\[)(?<!shape\[)\d+(?=\])")
_FOLDED = 3  # Fewer guards are listed.


class SortedGuards(NamedTuple):
    """The texts of a fragment's guards, without repeats, grouped by their interest to the user."""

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


def sort_guards(guards: Iterable[GuardStatement]) -> SortedGuards:
    distinct: dict[str, GuardStatement] = {}
    for guard in guards:
        for part in [guard.on_axis(axis) for axis in range(len(guard.sizes))] or [guard]:
            distinct.setdefault(part.text, part)
    result = SortedGuards([], [], [])
    for guard in sorted(distinct.values(), key=_distance):
        result[guard.role].append(guard.text)
    return result


def _distance(guard: GuardStatement) -> int:
    """A sort key that puts guards on arguments before guards on values deep inside a model."""
    return max(guard.depth, 1) if guard.role is Role.NOTABLE else 0


def folded(guards: Iterable[str]) -> list[str]:
    """Merge guard texts that differ only in an index, as those on a stack of layers do."""
    alike: dict[str, list[str]] = {}
    for guard in guards:
        subject, space, rest = guard.partition(" ")
        alike.setdefault(_INDEX.sub("*", subject) + space + rest, []).append(guard)
    return [
        text
        for pattern, texts in alike.items()
        for text in (texts if len(texts) < _FOLDED else [f"{pattern} ({len(texts)} times)"])
    ]


def hint_inside(package: str, hint: str) -> str:
    """The hint for a recompile of code that the user cannot edit."""
    if hint == _ONCE_EACH:
        return (
            "Each type, dtype and rank is compiled once. If the value is yours, convert it first."
        )
    if hint not in (HINTS[Aspect.LENGTH], HINTS[Aspect.VALUE]):
        return hint
    return (
        f"If this follows from what you pass to {package}, keep that the same. "
        "Otherwise decorate only the Layers inside the call that do not depend on it."
    )


def change(guard: GuardStatement, found: Any, follows_break: bool) -> Change:
    """Describe a failed guard by its old and new value. A shape is narrowed to the changed axis."""
    aspect = guard.aspect
    if guard.is_next_item and (found is MISSING or aspect is Aspect.PRESENCE):
        now = "the loop ends" if found is MISSING else "the loop goes on"
        return Change(guard.text, None, now, "whether the loop ends", LOOP_END)
    if found is MISSING:
        return Change(guard.text, guard.expected, "absent", guard.subject, HINTS[Aspect.PRESENCE])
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
    new = describe(found)
    hint = _size_hint(guard, new) if aspect in (Aspect.SIZE, Aspect.NEEDED_SIZE) else HINTS[aspect]
    if hint == _ONCE_EACH and follows_break:
        hint = AFTER_BREAK
    return Change(guard.text, guard.expected, new, guard.subject, hint)


def _size_hint(guard: GuardStatement, new: str) -> str:
    if {guard.expected, new} & {"0", "1"}:
        return SMALL_SIZE
    return TESTED_SIZE if guard.expected is None else HINTS[guard.aspect]
