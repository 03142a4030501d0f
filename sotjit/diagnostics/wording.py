"""Puts guards into the user's terms, and tells those about their data from the routine ones."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

_ATTRIBUTE = re.compile(r"\.__dict__(?:\['_(?:parameters|buffers|sub_layers)'\])?\['(\w+)'\]")
_PUBLIC_NAMES = {"_has_grad()": "paddle.is_grad_enabled()"}
_EXACT_FLOAT = re.compile(r"\.hex\(\) == '(-?0x[\da-f]\.[\da-f]+p[+-]\d{1,4})'$")
_END_OF_LOOP = re.compile(r"not (range\(.*\))\[(\d+):\]")
_BRACKETED_NUMBER = re.compile(r"(?<![\w\])])\((\d[\d.]*)\)")
_BRACKETED_TWICE = re.compile(r"\((\([^(),]*\))\)")
_SHAPE = re.compile(r"(.*\.shape) == \[(.+)\]")
_EQUATION = re.compile(r"(.*?) (?:==|is) (?!not |an? |the |absent|unset)(.*)")
_ON_A_VALUE = re.compile(r" [=!<>]= | [<>] | is (True|False|None|not .*)$|\.dtype is paddle|^not ")
_ON_MACHINERY = re.compile(
    r"__\w+__|\((args|kwargs)\)|<unnamed|^may_be_active"
    r"|^(not )?(len\(|repr\()?(_|in_\w+\(|issubclass\(|paddle\.(?!is_grad))"
    r"|\._(forward_\w+_hooks|sub_layers|parameters|buffers)\)|\._?name is None$"
)
_PARAMETER = re.compile(r"type\((.*)\) is EagerParamBase")
_TENSOR_FACT = re.compile(r"(.*)\.(shape\[\d+\]|shape|dtype|stop_gradient) ")


class SortedGuards(NamedTuple):
    notable: list[str]  # On the user's arguments, attributes and globals.
    on_parameters: list[str]
    routine: list[str]  # On types, on the identity of code, and on libraries' own state.

    def summary(self) -> str:
        routine = f"{len(self.routine)} routine checks of types, functions and library state"
        parameters = f"{len(self.on_parameters)} checks of parameters, and "
        return f"also {parameters if self.on_parameters else ''}{routine}"


def reword(guard: str) -> str:
    guard = _ATTRIBUTE.sub(r".\1", guard)
    guard = _EXACT_FLOAT.sub(lambda match: f" == {float.fromhex(match[1])}", guard)
    guard = _END_OF_LOOP.sub(r"len(\1) <= \2", guard)
    guard = _BRACKETED_TWICE.sub(r"\1", _BRACKETED_NUMBER.sub(r"\1", guard))
    for private, public in _PUBLIC_NAMES.items():
        guard = guard.replace(private, public)
    return guard


def _by_axis(guard: str) -> list[str]:
    if match := _SHAPE.fullmatch(guard):
        return [f"{match[1]}[{axis}] == {size}" for axis, size in enumerate(match[2].split(", "))]
    return [guard]


def sort_guards(guards: Iterable[str]) -> SortedGuards:
    texts = dict.fromkeys(part for guard in guards for part in _by_axis(reword(guard)))
    parameters = {match[1] for text in texts if (match := _PARAMETER.fullmatch(text))}
    result = SortedGuards([], [], [])
    for text in texts:
        if (fact := _TENSOR_FACT.match(text)) and fact[1] in parameters:
            result.on_parameters.append(text)
        elif _ON_A_VALUE.search(text) and not _ON_MACHINERY.search(text):
            result.notable.append(text)
        else:
            result.routine.append(text)
    result.notable.sort(key=lambda text: max(subject(text).count("."), 1))
    return result


def change(guard: str, found: str) -> tuple[str, str | None, str]:
    """A failed guard, narrowed to one axis if it is on a shape, with the old and new value."""
    guard = reword(guard)
    if match := _SHAPE.fullmatch(guard):
        old, new = match[2].split(", "), found.strip("[]").split(", ")
        changed = [axis for axis, sizes in enumerate(zip(old, new)) if sizes[0] != sizes[1]]
        if len(old) == len(new) and len(changed) == 1:
            return _by_axis(guard)[changed[0]], old[changed[0]], new[changed[0]]
    if guard.startswith("len(") and ".shape) ==" in guard:
        found = str(found.count(",") + (found != "[]"))
    if guard.startswith("type(") and (instance := re.fullmatch(r"<(\w+) object>", found)):
        found = instance[1]
    equation = None if guard.startswith("not ") else _EQUATION.fullmatch(guard)
    return guard, equation[2] if equation else None, found


def subject(guard: str) -> str:
    """What a guard is about, whichever value it expects."""
    return re.split(r" (?:[=!<>]=|[<>]|is) ", guard.removeprefix("not "), maxsplit=1)[0]
