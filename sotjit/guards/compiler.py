"""Assembles sources and guards into a program for _checker.c, which reads each source once.

The common forms have an operation of their own. Any other becomes a call of a small Python
function, so a new kind of guard needs no change here.
"""

from __future__ import annotations

import array
import bisect
import enum
import functools
import re
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from sotjit.cpython import _objects
from sotjit.graph import sizes
from sotjit.guards import _checker
from sotjit.guards.sources import READABLE, STATE, Guards, Source, describe

IMMUTABLE_TYPE = 1 << 8  # A flag of a type.
# What the forms of sources, and of the code that builds values, may refer to.
NAMESPACE = {
    **sizes.NAMESPACE,
    **{name: getattr(_objects, name) for name in ("MISSING", "lookup", "instance_dict")},
}

Op = enum.IntEnum(
    "Op",
    "ITEM ATTRIBUTE METHOD LOOKUP DICT LENGTH CALL HAS_TYPE IS IS_NOT EQUAL LACKS TRUE FALSE BODY",
    start=0,
)
_FORMS = {
    "{0}[{1}]": Op.ITEM,
    "lookup({0}, {1})": Op.LOOKUP,
    "instance_dict({0})": Op.DICT,
    "len({0})": Op.LENGTH,
}
_CHECKS = {
    "type({0}) is {1}": Op.HAS_TYPE,
    "{0} is {1}": Op.IS,
    "{0} is not {1}": Op.IS_NOT,
    "{0} == {1}": Op.EQUAL,
    "{1} not in {0}": Op.LACKS,
    "{0}": Op.TRUE,
    "not {0}": Op.FALSE,
}
_ATTRIBUTE = re.compile(r"\{0\}\.(\w+)(\(\))?")
_CALL = re.compile(r"\{\d+\}\((\{\d+\}(, )?)*\)")
_SYMBOL = re.compile(r"(?<![\w.'])s\d+\b")


@functools.lru_cache(4096)
def _parse(form: str, count: int, checking: bool) -> tuple[Op | None, tuple[Any, ...]]:
    """A form's operation and operands: an int for a part, and anything else for a constant."""
    numbered = form.format(*(f"{{{at}}}" for at in range(count)))
    slots = tuple(map(int, re.findall(r"\{(\d+)\}", numbered)))
    if (op := (_CHECKS if checking else _FORMS).get(numbered)) is not None:
        return op, tuple(sorted(slots))
    if checking:
        return (Op.IS, (0, _objects.MISSING)) if numbered == "{0} is MISSING" else (None, ())
    if found := _ATTRIBUTE.fullmatch(numbered):
        return Op.METHOD if found[2] else Op.ATTRIBUTE, (0, sys.intern(found[1]))
    if _CALL.fullmatch(numbered):
        return Op.CALL, slots
    names = [f"p{at}" for at in range(count)]
    return Op.CALL, (_function(names, form.format(*names)), *range(count))


def _function(parameters: list[str], expression: str) -> Callable[..., Any]:
    return eval(f"lambda {', '.join(parameters)}: {expression}", NAMESPACE)


class Program:
    """It starts with the guards. Further reads may be added until it is given a body."""

    def __init__(self, guards: Guards) -> None:
        self.symbols, self.transient = guards.symbols, guards.transient
        self.code = array.array("i", [1])
        self.length = 0
        self.constants: list[Any] = []
        self.operands: dict[Any, int] = {STATE: 0}  # By source or `Sym`, or by a constant's id.
        self.checked: list[tuple[int, int]] = []  # Where each guard ends, and what it is about.
        for check in guards.checks:
            self._check(check)

    def operand(self, part: Any) -> int:
        """The register or constant that holds a part of a source."""
        key = part if type(part) in (Source, sizes.Sym) else id(part)
        if (operand := self.operands.get(key)) is None:
            operand = self.operands[key] = self._load(part)
        return operand

    def _load(self, part: Any) -> int:
        if type(part) is Source:
            if part.form == "{}":
                return self.operand(part.parts[0])
            return self._emit(*_parse(part.form, len(part.parts), False), part.parts)
        if type(part) is sizes.Sym:
            if part.op == "symbol":
                return self.operand(self.symbols[part])
            symbols = sorted(sizes.symbols_in(part), key=repr)
            function = _function([symbol.text for symbol in symbols], part.text)
            return self._emit(Op.CALL, (function, *range(len(symbols))), symbols)
        if id(part) in self.transient:
            raise self.transient[id(part)]
        if _is_local(part):
            register = self._emit(Op.CALL, (weakref.ref(part),), ())
            self._add(Op.IS_NOT, [register, self.operand(None)])
            return register
        self.constants.append(part)
        return ~(len(self.constants) - 1)

    def _emit(self, op: Any, pattern: tuple[Any, ...], parts: Any) -> int:
        self._add(op, [self.operand(parts[at] if type(at) is int else at) for at in pattern])
        self.code[0] += op <= Op.CALL
        return self.code[0] - 1

    def _add(self, op: int, operands: list[int]) -> None:
        self.code.extend((op, len(operands), *operands))
        self.length += 1

    def _check(self, check: Source) -> None:
        subject = check.parts[0]
        if type(subject) is sizes.Sym and subject.op in sizes.COMPARISONS:
            subject = subject.args[0]
        about = self.operand(subject)
        if check.form != READABLE:
            op, pattern = _parse(check.form, len(check.parts), True)
            self._emit(*((op, pattern, check.parts) if op else (Op.TRUE, (0,), (check,))))
        self.checked.append((self.length, about))

    def finish(self, body: Callable[..., Any], arguments: list[int]) -> Callable[[list[Any]], Any]:
        """A function of the state: None if a guard fails, and else the body's result."""
        self._add(Op.BODY, [self.operand(body), *arguments])
        return functools.partial(_checker.run, self.code.tobytes(), tuple(self.constants))


def _is_local(value: Any) -> bool:
    """Whether this is a class, module or enum member that may be freed, with all that it holds."""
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

    def __init__(self, guards: Guards, program: Program) -> None:
        known: dict[Any, str] = {}
        origins = {symbol.text: source.text(known) for symbol, source in guards.symbols.items()}
        self.texts = [_without_symbols(check.text(known), origins) for check in guards.checks]
        self.checked, self.code = program.checked, program.code.tobytes()
        self.constants = tuple(program.constants)

    def explain(self, state: list[Any]) -> tuple[int, str, str] | None:
        """How many guards held, the one that failed, and what its subject now is."""
        if (failure := _checker.diagnose(self.code, self.constants, state)) is None:
            return None
        instruction, registers = failure
        at = bisect.bisect_right(self.checked, instruction, key=lambda check: check[0])
        if at == len(self.checked):
            return at, "all that the code uses still exists", "absent"
        about = self.checked[at][1]
        values = (*registers, *[_objects.MISSING] * (about + 1))
        found = self.constants[~about] if about < 0 else values[about]
        if issubclass(type(found), list):
            found = list.copy(found)
        return at, self.texts[at], "absent" if found is _objects.MISSING else describe(found)


def _without_symbols(text: str, origins: dict[str, str], depth: int = 0) -> str:
    """The text with each symbol replaced by where it came from."""

    def replace(match: re.Match[str]) -> str:
        return _without_symbols(origins.get(match[0], match[0]), origins, depth + 1)

    return _SYMBOL.sub(replace, text) if origins and depth < 4 else text
