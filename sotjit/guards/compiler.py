"""Compiles sources and guards to straight-line Python that reads each source once."""

from __future__ import annotations

import enum
import functools
import re
import sys
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from sotjit.cpython import _objects
from sotjit.graph import sizes
from sotjit.guards.sources import READABLE, Guards, Source, describe

IMMUTABLE_TYPE = 1 << 8  # A flag of a type.
_NAMESPACE = {
    **sizes.NAMESPACE,
    **{
        name: getattr(_objects, name) for name in ("MISSING", "lookup", "instance_dict", "distinct")
    },
}


class Writer:
    """The body of a function of `state`, and the constants that it refers to."""

    def __init__(self, guards: Guards) -> None:
        self.symbols = guards.symbols
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = dict(_NAMESPACE)
        self.names: dict[object, str] = {}
        self.constants: dict[int, str] = {}
        self.count = 0

    def assign(self, expression: str, lines: list[str] | None = None) -> str:
        self.count += 1
        (self.lines if lines is None else lines).append(f"v{self.count} = {expression}")
        return f"v{self.count}"

    def hold(self, value: object) -> str:
        """A name for an object that the function keeps alive."""
        name = f"k{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def spell(self, part: Any) -> str:
        """An expression for a source's part. Reads that it needs are added to the lines."""
        if type(part) is Source:
            if part not in self.names:
                text = self.expression(part)
                self.names[part] = text if text.isidentifier() else self.assign(text)
            return self.names[part]
        if type(part) is sizes.Sym:
            for symbol in sorted(sizes.symbols_in(part) - self.names.keys(), key=repr):
                self.lines.append(f"{symbol} = {self.spell(self.symbols[symbol])}")
                self.names[symbol] = symbol.text
            return part.text
        if part is None or type(part) is bool or (type(part) is int and 0 <= part < 2**63):
            return repr(part)
        if id(part) not in self.constants:
            name = self._hold_weakly(part) if _is_local(part) else self.hold(part)
            self.constants[id(part)] = name
        return self.constants[id(part)]

    def _hold_weakly(self, value: object) -> str:
        name = self.assign(f"{self.hold(weakref.ref(value))}()")
        self.lines.append(f"if {name} is None: raise ReferenceError")
        return name

    def expression(self, source: Source) -> str:
        return source.form.format(*map(self.spell, source.parts))

    def check(self, check: Source, otherwise: str) -> None:
        text = self.expression(check)
        if check.form != READABLE:
            self.lines.append(f"if not ({text}): {otherwise}")

    def function(self, lines: Sequence[str], filename: str) -> Callable[..., Any]:
        source = "\n    ".join(["def fragment(state):", *lines])
        exec(compile(source, filename, "exec"), self.namespace)
        return self.namespace.pop("fragment")


def _is_local(value: Any) -> bool:
    """Whether this is a class, module or enumeration member that may be freed, with all it holds."""
    if issubclass(type(value), ModuleType):
        return sys.modules.get(vars(value).get("__name__", "")) is not value
    if issubclass(type(value), enum.Enum):
        return bool(type(value).__weakrefoffset__) and _is_local(type(value))
    if not issubclass(type(value), type):
        return False
    read = functools.partial(type.__getattribute__, value)
    names = getattr(sys.modules.get(read("__module__")), "__dict__", {})
    return not read("__flags__") & IMMUTABLE_TYPE and names.get(read("__name__")) is not value


class Diagnosis:
    """Finds and describes the first guard that fails. It holds no more alive than the guards."""

    def __init__(self, guards: Guards) -> None:
        self.texts = [_text(check, guards) for check in guards.checks]
        self.writer = writer = Writer(guards)
        for number, check in enumerate(guards.checks):
            writer.lines.append(f"at = {number}")
            subject = check.parts[0] if check.parts else None
            if type(subject) is sizes.Sym and subject.op in sizes.COMPARISONS:
                subject = subject.args[0]
            found = writer.spell(subject)
            writer.check(check, f"return at, {found}")
        writer.names, writer.symbols = {}, {}
        self.find: Callable[..., Any] | None = None

    def explain(self, state: list[Any]) -> tuple[int, str, str] | None:
        """How many guards held, the one that failed, and what its subject now is."""
        if self.find is None:
            body = [f"    {line}" for line in self.writer.lines or ["pass"]]
            lines = ["try:", *body, "except Exception: return at, MISSING"]
            self.find = self.writer.function(lines, "<sotjit guards>")
        if (failure := self.find(state)) is None:
            return None
        at, found = failure
        if issubclass(type(found), list):
            found = list.copy(found)
        return at, self.texts[at], "absent" if found is _objects.MISSING else describe(found)


def _text(check: Source, guards: Guards) -> str:
    """A guard in the user's terms, with each symbol replaced by where it came from."""
    if not guards.symbols:
        return str(check)
    origins = {symbol.text: source for symbol, source in guards.symbols.items()}

    def expand(text: str, below: int) -> str:
        def replace(match: re.Match[str]) -> str:
            known = match[0] in origins and below < 4
            return expand(str(origins[match[0]]), below + 1) if known else match[0]

        return re.sub(r"(?<![\w.'])s\d+\b", replace, text)

    return expand(str(check), 0)
