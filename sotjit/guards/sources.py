"""Sources say how to reach a value from the state of a call; guards are sources that must be true.

Both are Python expressions kept as data: a format string, and parts that are other sources,
symbolic sizes or constants. None of them may run the user's code.
"""

from __future__ import annotations

from types import CodeType, ModuleType
from typing import Any

import numpy as np

from sotjit.graph.sizes import Sym


class Source:
    """`label` is the user's name for the value. `shown` replaces `form` in messages."""

    __slots__ = ("form", "label", "parts", "shown", "trusted")

    def __init__(self, form: str, *parts: Any, shown: str | None = None) -> None:
        self.form, self.parts, self.shown = form, parts, shown
        self.label: str | None = None
        # What our own polyfills refer to never changes, and needs no guard.
        self.trusted: bool = bool(parts) and type(parts[0]) is Source and parts[0].trusted

    def __str__(self) -> str:
        return self.text({})

    def text(self, known: dict[Any, str]) -> str:
        """The expression in the user's terms. `known` remembers the texts of parts."""
        if self.label:
            return self.label
        if self not in known:
            parts = [p.text(known) if type(p) is Source else describe(p) for p in self.parts]
            known[self] = (self.shown or self.form).format(*parts)
        return known[self]


def describe(part: Any) -> str:
    """A part of a source or a value, in a few words, and with no `__repr__` of the user's run."""
    if type(part) is str and len(part) < 58:
        return repr(part)
    if type(part) is Source or type(part) is Sym:
        return str(part)
    if issubclass(type(part), np.number | np.bool_ | np.dtype):
        return repr(part)
    if type(part) is CodeType:
        return f"<code of {part.co_qualname} at line {part.co_firstlineno}>"
    if type(part) in (list, tuple):
        return ("[{}]" if type(part) is list else "({})").format(", ".join(map(describe, part)))
    if issubclass(type(part), type | ModuleType) or type(part).__module__ == "builtins":
        if isinstance(name := getattr(part, "__name__", None), str):
            return name
    if type(part) in (type(None), bool, int, float, str, bytes, range, complex):
        text = repr(part) if type(part) is not int or part.bit_length() < 999 else "<a large int>"
        return text if len(text) <= 60 else f"{text[:57]}..."
    return str(part) if hasattr(type(part), "__entries") else f"<{type(part).__name__} object>"


class Guards:
    """The checks that make one trace valid for another call, in the order they must run."""

    def __init__(self) -> None:
        self.checks: list[Source] = []
        self.symbols: dict[Sym, Source] = {}
        # By id: objects that exist for this trace only, each with what to raise if code needs it.
        self.transient: dict[int, Exception] = {}

    def require(self, form: str, *parts: Any, shown: str | None = None) -> None:
        check = Source(form, *parts, shown=shown)
        if not check.trusted:
            self.checks.append(check)

    def require_readable(self, source: Source) -> None:
        """Reading the source must not raise, even if nothing looks at its value."""
        self.require(READABLE, source, shown="{} exists")


READABLE = "{0!s}"
STATE = Source("state")
