"""Replaces attributes of Paddle's modules and classes, and restores them.

Importing sotjit patches nothing. A feature applies its patches when it is first needed, under a
group of its own, such as "to_static".
"""

from __future__ import annotations

from typing import NamedTuple

_ABSENT = object()


class _Patch(NamedTuple):
    group: str
    owner: object
    name: str
    original: object


_applied: list[_Patch] = []


def apply(group: str, owner: object, name: str, replacement: object) -> None:
    """Set an attribute, which the owner may also inherit or lack. Only one group may patch it."""
    for patch in _applied:
        if patch.owner is owner and patch.name == name and patch.group != group:
            raise ValueError(f"{name} of {owner!r} is already patched for {patch.group!r}")
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, replacement)
    _applied.append(_Patch(group, owner, name, original))


def is_applied(group: str) -> bool:
    return any(patch.group == group for patch in _applied)


def restore(group: str) -> None:
    """Undo a group's patches, the latest first."""
    for patch in [each for each in reversed(_applied) if each.group == group]:
        if patch.original is _ABSENT:
            delattr(patch.owner, patch.name)
        else:
            setattr(patch.owner, patch.name, patch.original)
    _applied[:] = [each for each in _applied if each.group != group]
