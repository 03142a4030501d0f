"""Assembles sources and guards into a checklist for _checker.c, which reads each source once."""

from __future__ import annotations

import array
import enum
import functools
import operator
import sys
import weakref
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

from sotjit.cpython.flags import IMMUTABLE_TYPE
from sotjit.directives import markers
from sotjit.graph import sizes
from sotjit.graph.sizes import Sym
from sotjit.guards import _checker, checks, sources
from sotjit.guards.checks import Guard, Guards
from sotjit.guards.source_names import describe
from sotjit.guards.sources import STATE, Source, SourceOperand
from sotjit.paddle_compat import fields
from sotjit.paddle_compat.framework import CPU_ONLY

Opcode = enum.IntEnum(
    "Opcode",
    "ITEM ATTRIBUTE METHOD LOOKUP DICT LENGTH CALL "
    "HAS_TYPE IS IS_NOT REFERS EQUAL LACKS TRUE FALSE BODY",
    start=0,
)
_LAST_READ = int(Opcode.CALL)


class Checklist:
    """Compiles guards into the register program that the checker in C runs.

    More guards and reads can be added until `finish` is called. A *location* is a register if it
    is 0 or more, and otherwise `~index` of a constant.
    """

    def __init__(self, guards: Guards) -> None:
        self.symbols, self.trace_local = guards.symbols, guards.trace_local
        self.code = array.array("i", [1])
        self.length, self.holds_weakly = 0, False
        self.constants: list[Any] = []
        self.locations: dict[object, int] = {STATE: 0}  # By source or `Sym`, or by a constant's id.
        # For each guard, the instruction at which it ends and the location that it is about.
        self.ends, self.subjects = array.array("i"), array.array("i")
        self.add_guards(guards)

    def add_guards(self, guards: Guards) -> None:
        """Compile the guards that have been required since the last call."""
        new = guards.checks[len(self.ends) :] = [*map(_weakened, guards.checks[len(self.ends) :])]
        for guard in new:
            subject = guard.subject
            if type(subject) is Sym and subject.op in sizes.COMPARISONS:
                subject = subject.args[0]
            self.subjects.append(about := self.locate(subject))
            self._check(guard, about if subject is guard.subject else self.locate(guard.subject))
            self.ends.append(self.length)

    def locate(self, operand: Any) -> int:
        """The location of a source, `Sym` or constant, after emitting any reads that it needs."""
        is_source = issubclass(type(operand), Source)
        key = operand if is_source or type(operand) is Sym else id(operand)
        if (location := self.locations.get(key)) is None:
            if is_source:
                location = self._read(operand)
            elif type(operand) is Sym:
                location = self._compute(operand)
            else:
                location = self._hold(operand)
            self.locations[key] = location
        return location

    def _read(self, source: Source) -> int:
        at = self.locate
        match source:
            case sources.Item():
                return self._add(Opcode.ITEM, at(source.base), at(source.key))
            case sources.Attribute():
                return self._add(Opcode.ATTRIBUTE, at(source.base), at(sys.intern(source.name)))
            case sources.ClassEntry():
                return self._add(Opcode.LOOKUP, at(source.cls), at(source.name))
            case sources.Namespace():
                return self._add(Opcode.DICT, at(source.base))
            case sources.Method():
                return self._add(Opcode.METHOD, at(source.base), at(sys.intern(source.name)))
            case sources.Length():
                return self._add(Opcode.LENGTH, at(source.base))
            case sources.Fixed():
                return at(source.value)
            case sources.Call() | sources.Indirect():
                return self._call(source.function, *map(at, source.args))
            case sources.Collection():
                return self._call(_collect, at(source.cls), *map(at, source.items))
        raise NotImplementedError(type(source).__name__)

    def _compute(self, number: Sym) -> int:
        if number.op == "symbol":
            return self.locate(self.symbols[number])
        if number.op != "poly":
            return self._call(sizes.OPERATIONS[number.op][0], *map(self.locate, number.args))
        terms = []
        for atoms, coefficient in number.args:
            factors = map(
                self.locate, atoms if coefficient == 1 and atoms else (coefficient, *atoms)
            )
            terms.append(functools.reduce(functools.partial(self._call, operator.mul), factors))
        return functools.reduce(functools.partial(self._call, operator.add), terms)

    def _hold(self, constant: object) -> int:
        if id(constant) in self.trace_local:
            raise self.trace_local[id(constant)]
        if _is_local(constant):
            register, self.holds_weakly = self._call(weakref.ref(constant)), True
            self._add(Opcode.IS_NOT, register, self.locate(None))
            return register
        self.constants.append(constant)
        return ~(len(self.constants) - 1)

    def _check(self, guard: Guard, subject: int) -> None:
        at = self.locate
        match guard:
            case checks.HasType():
                self._add(Opcode.HAS_TYPE, subject, at(guard.cls))
            case checks.Is():
                self._add(Opcode.IS if guard.outcome else Opcode.IS_NOT, subject, at(guard.other))
            case checks.IsCode():
                self._add(Opcode.REFERS, subject, at(guard.reference))
            case checks.Exists():
                pass  # Locating the subject has read it.
            case checks.Contains() if guard.base is None and not guard.outcome:
                self._add(Opcode.LACKS, subject, at(guard.key))
            case checks.Contains():
                contains = guard.base.__contains__ if guard.base else operator.contains
                self._expect(self._call(contains, subject, at(guard.key)), guard.outcome)
            case checks.Equals():
                self._add(Opcode.EQUAL, subject, at(guard.value))
            case checks.HasShape():
                self._add(Opcode.EQUAL, subject, at(list(guard.sizes)))
            case checks.Exactly():
                to_text: Callable[..., str] = float.hex if type(guard.value) is float else repr
                self._add(Opcode.EQUAL, self._call(to_text, subject), at(to_text(guard.value)))
            case checks.AtLeast():
                self._expect(self._call(operator.ge, subject, at(guard.bound)), True)
            case checks.LongerThan():
                rest = self._add(Opcode.ITEM, subject, at(slice(guard.count, None)))
                self._expect(rest, guard.outcome)
            case checks.Truth():
                self._expect(subject, guard.outcome)
            case checks.Claim():
                self._expect(at(guard.test), guard.outcome)
            case _:
                raise NotImplementedError(type(guard).__name__)

    def _expect(self, location: int, outcome: bool) -> None:
        self._add(Opcode.TRUE if outcome else Opcode.FALSE, location)

    def _call(self, function: SourceOperand, *locations: int) -> int:
        return self._add(Opcode.CALL, self.locate(function), *locations)

    def _add(self, opcode: int, *locations: int) -> int:
        """Append an instruction. If it is a read, the result is the register that it fills."""
        self.code.extend((opcode, len(locations), *locations))
        self.length += 1
        self.code[0] += opcode <= _LAST_READ
        return self.code[0] - 1

    def finish(self, body: Callable[..., Any], arguments: list[int]) -> Callable[[list[Any]], Any]:
        """End the checklist with a call of `body` on the locations in `arguments`.

        The result is a function of the state, which returns the body's result, or None if a guard
        fails.
        """
        self._add(Opcode.BODY, self.locate(body), *arguments)
        if CPU_ONLY:  # On a GPU, the tuning of layouts may permute a shape.
            _checker.configure(fields.deciding_words())
        memory = new_memory()
        return functools.partial(_checker.run, self.code.tobytes(), tuple(self.constants), memory)


def new_memory() -> list[Any]:
    """A new list in which the checker keeps a checklist's fast path between runs."""
    return [False, 0, {}]


def _collect(cls: type, *items: object) -> object:
    return cls(items)


def _weakened(guard: Guard) -> Guard:
    """Turn an identity guard on a user's code object into one that refers to it weakly.

    A function's fragments are dropped when its code dies, so they must not keep it alive.
    """
    if type(guard) is checks.Is and type(code := guard.other) is CodeType and guard.outcome:
        if not markers.is_library_file(code.co_filename):
            return checks.IsCode(guard.subject, weakref.ref(code), describe(code))
    return guard


def _is_local(value: Any) -> bool:
    """Whether an object is a class, module or enum member that no importable name keeps alive.

    A checklist holds those weakly, so that they can still be freed.
    """
    if issubclass(type(value), ModuleType):
        # Some of Paddle's have another module's `__name__`.
        return id(value) not in map(id, [*sys.modules.values()])
    if issubclass(type(value), enum.Enum):
        return bool(type(value).__weakrefoffset__) and _is_local(type(value))
    if not issubclass(type(value), type):
        return False
    read = functools.partial(type.__getattribute__, value)
    if read("__module__") == "pybind11_builtins":
        return False
    names = getattr(sys.modules.get(read("__module__")), "__dict__", {})
    if read("__flags__") & IMMUTABLE_TYPE or names.get(read("__name__")) is value:
        return False
    *outer_names, name = read("__qualname__").split(".")
    for outer in outer_names:
        if not issubclass(type(cls := names.get(outer)), type):
            return True
        names = type.__getattribute__(cls, "__dict__")
    return names.get(name) is not value
