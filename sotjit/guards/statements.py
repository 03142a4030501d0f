"""Words guards for reports, as plain data that keeps none of the guarded objects alive."""

from __future__ import annotations

import enum
import functools
from typing import NamedTuple

from sotjit.cpython._objects import MISSING
from sotjit.graph import sizes
from sotjit.guards import checks
from sotjit.guards.checks import Guard, Guards
from sotjit.guards.source_names import Names, bracketed, describe, is_machinery, length
from sotjit.guards.sources import (
    Aspect,
    Attribute,
    Call,
    Indirect,
    Item,
    Name,
    Source,
    SourceOperand,
)
from sotjit.paddle_compat.tensors import Parameter


class Role(enum.IntEnum):
    """How interesting a guard is to the user, most interesting first."""

    NOTABLE = 0  # On the user's arguments, attributes and globals.
    ON_PARAMETER = 1
    ROUTINE = 2  # On types, on the identity of code, and on libraries' own state.


class GuardStatement(NamedTuple):
    """One guard in words, with the facts by which reports sort and group it."""

    text: str
    subject: str  # What it is about, whichever value it expects.
    expected: str | None  # None if it expects no one value.
    aspect: Aspect
    role: Role
    depth: int = 0  # Of the subject, in attributes.
    sizes: tuple[int, ...] = ()  # Of a whole shape.
    is_next_item: bool = False  # The subject is an item that a loop has yet to take.

    def on_axis(self, axis: int) -> GuardStatement:
        """The statement about a single axis, taken from this statement about a whole shape."""
        subject, size = f"{self.subject}[{axis}]", str(self.sizes[axis])
        return GuardStatement(
            f"{subject} == {size}", subject, size, self.aspect, self.role, self.depth
        )


def statements(guards: Guards) -> list[GuardStatement]:
    """A `GuardStatement` for each guard, in order."""
    names, parameters = Names(guards.symbols), _parameters(guards)
    return [_shared(_classified(guard, names, parameters)) for guard in guards.checks]


def statement_at(guards: Guards, index: int) -> GuardStatement:
    """The `GuardStatement` for just one of the guards."""
    return _classified(guards.checks[index], Names(guards.symbols), _parameters(guards))


def _parameters(guards: Guards) -> set[object]:
    """The sources that are guarded to be parameters."""
    return {x.subject for x in guards.checks if type(x) is checks.HasType and x.cls is Parameter}


def _classified(guard: Guard, names: Names, parameters: set[object]) -> GuardStatement:
    statement = _statement(guard, names)
    if _is_next_item(guard.subject):
        statement = statement._replace(is_next_item=True)
    if statement.role is Role.NOTABLE and _tensor_of(guard.subject) in parameters:
        statement = statement._replace(role=Role.ON_PARAMETER)
    return statement


@functools.lru_cache(maxsize=2**15)
def _shared(statement: GuardStatement) -> GuardStatement:
    """Intern a statement, as the translations of a large model have thousands in common."""
    return statement


def _tensor_of(subject: SourceOperand) -> Source | None:
    """The source of the tensor whose shape, dtype or `stop_gradient` is `subject`, or None."""
    fact = subject.base if type(subject) is Item else subject
    if type(fact) is Attribute and fact.name in ("shape", "dtype", "stop_gradient"):
        return fact.base
    return None


def _is_next_item(subject: SourceOperand) -> bool:
    meaning = subject.meaning if type(subject) is Indirect else None
    if type(meaning) is Item:
        return type(meaning.base) is Call and meaning.base.function is list
    return type(meaning) is Call and meaning.function is next


def _as(aspect: Aspect, name: Name) -> Name:
    return name._replace(aspect=aspect)


def _statement(guard: Guard, names: Names) -> GuardStatement:
    name = names.of(guard.subject)
    match guard:
        case checks.HasType():
            subject, cls = f"type({name.text})", describe(guard.cls)
            return GuardStatement(f"{subject} is {cls}", subject, cls, Aspect.TYPE, Role.ROUTINE)
        case checks.Is():
            return _identity(guard, name, names)
        case checks.IsCode():
            return _equation(_as(Aspect.IDENTITY, name), "is", guard.description, routine=True)
        case checks.Exists():
            return _about(name, f"{name.text} exists", routine=True)
        case checks.Contains():
            text = f"{describe(guard.key)} {'in' if guard.outcome else 'not in'} {name.text}"
            return _about(_as(Aspect.PRESENCE, name), text, routine=is_machinery(name))
        case checks.Equals():
            is_dtype = name.aspect is Aspect.DTYPE and _tensor_of(guard.subject)
            return _equation(name, "is" if is_dtype else "==", describe(guard.value))
        case checks.Exactly():
            return _equation(name, "==", repr(guard.value))
        case checks.HasShape():
            return _equation(name, "==", str(list(guard.sizes)))._replace(sizes=guard.sizes)
        case checks.AtLeast():
            return _about(name, f"{name.text} >= {guard.bound}")
        case checks.LongerThan():
            name, sign = length(name), ">" if guard.outcome else "<="
            # A loop has one of the first kind for each turn, and one of the second at its end.
            return _about(name, f"{name.text} {sign} {guard.count}", routine=guard.outcome)
        case checks.Truth():
            return _truth(guard, name, names)
        case checks.Claim():
            words = [name.text, guard.phrase, *(names.of(each).text for each in guard.objects)]
            name = name if name.aspect is Aspect.DATA_SIZE else _as(Aspect.TEST, name)
            return _about(name, " ".join(words), routine=True)
    raise NotImplementedError(type(guard).__name__)


def _about(
    name: Name, text: str, expected: str | None = None, routine: bool = False
) -> GuardStatement:
    role = Role.ROUTINE if routine or name.internal else Role.NOTABLE
    return GuardStatement(text, name.text, expected, name.aspect, role, name.depth)


def _equation(name: Name, sign: str, expected: str, routine: bool = False) -> GuardStatement:
    return _about(name, f"{name.text} {sign} {expected}", expected, routine)


def _identity(guard: checks.Is, name: Name, names: Names) -> GuardStatement:
    if guard.other is MISSING:
        return _about(_as(Aspect.PRESENCE, name), f"{name.text} is absent", routine=True)
    other = names.of(guard.other)
    if name.aspect is not Aspect.DTYPE:
        is_member = issubclass(type(guard.other), enum.Enum)
        name = _as(Aspect.FLAG if is_member else Aspect.IDENTITY, name)
    if not guard.outcome:
        return _about(name, f"{name.text} is not {other.text}", routine=other.internal)
    if guard.other is None or type(guard.other) is bool:
        flag = Name(name.text, name.internal, Aspect.FLAG, name.depth)
        return _equation(flag, "is", other.text, guard.other is None and _is_op_name(guard.subject))
    return _equation(name, "is", other.text, routine=name.aspect is not Aspect.DTYPE)


def _is_op_name(subject: SourceOperand) -> bool:
    """Whether a source is a Layer's `name` or `_name`, which only static mode uses."""
    return type(subject) is Item and type(subject.key) is str and subject.key in ("name", "_name")


def _truth(guard: checks.Truth, name: Name, names: Names) -> GuardStatement:
    text = name.text if guard.outcome else f"not {bracketed(name)}"
    if type(guard.subject) is not sizes.Sym or guard.subject.op not in sizes.COMPARISONS:
        return _about(name, f"bool({text})" if guard.outcome else text)
    left, sign, right = names.comparison(guard.subject)
    expected = right.text if sign == ("==" if guard.outcome else "!=") else None
    if expected and name.aspect is Aspect.SIZE and type(guard.subject.args[1]) is int:
        name = _as(Aspect.NEEDED_SIZE, name)
    return _about(name._replace(text=left.text), text, expected)
