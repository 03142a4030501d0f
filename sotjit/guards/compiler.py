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

from sotjit import config
from sotjit.cpython import _objects
from sotjit.graph import sizes
from sotjit.guards.sources import READABLE, Guards, Source, describe

IMMUTABLE_TYPE = 1 << 8  # A flag of a type.
_FAIL = "return None"
_SYMBOL = re.compile(r"(?<![\w.'])s\d+\b")
_NAMESPACE = {
    **sizes.NAMESPACE,
    **{
        name: getattr(_objects, name) for name in ("MISSING", "lookup", "instance_dict", "distinct")
    },
}


class Writer:
    """Writes a function of `state` that starts with the guards, and keeps its constants."""

    def __init__(self, guards: Guards) -> None:
        self.symbols = guards.symbols
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = dict(_NAMESPACE)
        self.names: dict[object, str] = {}
        self.constants: dict[int, str] = {}
        self.count = 0
        self.transient = guards.transient
        self.checked: list[tuple[int, str]] = []  # Where each check ends, and what it is about.
        for check in guards.checks:
            self._check(check)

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
            for symbol in sorted(sizes.symbols_in(part), key=repr):
                if symbol not in self.names:
                    self.lines.append(f"{symbol} = {self.spell(self.symbols[symbol])}")
                    self.names[symbol] = symbol.text
            return part.text
        if part is None or type(part) is bool or (type(part) is int and 0 <= part < 2**63):
            return repr(part)
        if id(part) in self.transient:
            raise self.transient[id(part)]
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

    def _check(self, check: Source) -> None:
        text = self.expression(check)
        if check.form != READABLE:
            self.lines.append(f"if not ({text}): {_FAIL}")
        subject = check.parts[0] if check.parts else None
        if type(subject) is sizes.Sym and subject.op in sizes.COMPARISONS:
            subject = subject.args[0]
        self.checked.append((len(self.lines), self.spell(subject)))

    def function(self, body: Sequence[str], filename: str) -> Callable[..., Any]:
        """A function of the state that gives None if a guard fails, and else runs the body."""
        return _define(self.lines, _FAIL, body, self.namespace, filename)


def _define(
    reads: list[str], on_error: str, body: Sequence[str], namespace: dict[str, Any], filename: str
) -> Callable[..., Any]:
    tried = [f"    {line}" for line in reads or ["pass"]]
    lines = ["def fragment(state):", "try:", *tried, f"except Exception: {on_error}", *body]
    source = "\n    ".join(lines)
    config.logger("bytecode").info("%s:\n%s", filename, source)
    exec(compile(source, filename, "exec"), namespace)
    return namespace.pop("fragment")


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

    def __init__(self, guards: Guards, writer: Writer) -> None:
        known: dict[Any, str] = {}
        origins = {symbol.text: source.text(known) for symbol, source in guards.symbols.items()}
        self.texts = [_without_symbols(check.text(known), origins) for check in guards.checks]
        self.lines, self.namespace, self.checked = writer.lines, writer.namespace, writer.checked
        self.find: Callable[..., Any] | None = None

    def _compile(self) -> Callable[..., Any]:
        body, start = [], 0
        for number, (end, subject) in enumerate(self.checked):
            body.append(f"at = {number}")
            body += [line.replace(_FAIL, f"return at, {subject}") for line in self.lines[start:end]]
            start = end
        return _define(body, "return at, MISSING", [], self.namespace, "<sotjit guards>")

    def explain(self, state: list[Any]) -> tuple[int, str, str] | None:
        """How many guards held, the one that failed, and what its subject now is."""
        self.find = self.find or self._compile()
        if (failure := self.find(state)) is None:
            return None
        at, found = failure
        if issubclass(type(found), list):
            found = list.copy(found)
        return at, self.texts[at], "absent" if found is _objects.MISSING else describe(found)


def _without_symbols(text: str, origins: dict[str, str], depth: int = 0) -> str:
    """The text with each symbol replaced by where it came from."""

    def replace(match: re.Match[str]) -> str:
        return _without_symbols(origins.get(match[0], match[0]), origins, depth + 1)

    return _SYMBOL.sub(replace, text) if origins and depth < 4 else text
