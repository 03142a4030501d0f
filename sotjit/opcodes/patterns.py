"""Handlers for the instructions of the `match` statement."""

from __future__ import annotations

import operator

from sotjit.cpython.flags import MAPPING, MATCHES_ITSELF, SEQUENCE
from sotjit.guards.checks import Claim
from sotjit.guards.sources import Attribute, Call, Fixed
from sotjit.interpreter.eval_loop import Interpreter
from sotjit.interpreter.frame import Frame
from sotjit.opcodes.registry import handles
from sotjit.semantics.python import operators
from sotjit.semantics.python.attributes import find_attribute, get_attribute
from sotjit.semantics.python.classes import is_instance
from sotjit.values.base import NONE, Value, boolean
from sotjit.values.containers import Sequence


def _has_flag(t: Interpreter, cls: type, flag: int) -> bool:
    flags = type.__getattribute__(cls, "__flags__") & flag
    if not flags:  # Registering with an abstract class can set it later.
        test = Call(operator.and_, (Attribute(Fixed(cls), "__flags__"), flag))
        t.heap.guards.require(Claim(cls, "does not match this kind of pattern", test, False))
    return bool(flags)


@handles("GET_LEN")
def get_len(t: Interpreter, frame: Frame, _: None) -> None:
    frame.push(operators.length(t, frame.stack[-1]))


@handles("MATCH_SEQUENCE")
def match_sequence(t: Interpreter, frame: Frame, _: None) -> None:
    frame.push(boolean(_has_flag(t, frame.stack[-1].cls, SEQUENCE)))


@handles("MATCH_MAPPING")
def match_mapping(t: Interpreter, frame: Frame, _: None) -> None:
    frame.push(boolean(_has_flag(t, frame.stack[-1].cls, MAPPING)))


@handles("MATCH_KEYS")
def match_keys(t: Interpreter, frame: Frame, _: None) -> None:
    subject, keys = frame.stack[-2], frame.stack[-1].forced()
    absent, seen, values = t.call(t.heap.known(object)), set(), []
    for key in keys:
        if key.key() in seen:
            raise t.error(ValueError)
        seen.add(key.key())
        values.append(t.call(get_attribute(t, subject, "get"), key, absent))
        if values[-1] is absent:
            return frame.push(NONE)
    return frame.push(Sequence(t.heap, tuple, values))


@handles("MATCH_CLASS")
def match_class(t: Interpreter, frame: Frame, count: int) -> None:
    subject, cls, keywords = frame.pop_many(3)
    if not issubclass(cls.cls, type):
        raise t.error(TypeError)
    if not is_instance(t, subject, cls).python():
        return frame.push(NONE)
    values: list[Value] = []
    names = list(keywords.python())
    if declared := count and find_attribute(t, cls, "__match_args__"):
        if declared.cls is not tuple or len(declared.python()) < count:
            raise t.error(TypeError)
        names[:0] = declared.python()[:count]
    elif count:
        if count > 1 or not _has_flag(t, cls.real, MATCHES_ITSELF):
            raise t.error(TypeError)
        values.append(subject)
    for at, name in enumerate(names):
        if type(name) is not str or name in names[:at]:
            raise t.error(TypeError)
        if (value := find_attribute(t, subject, name)) is None:
            return frame.push(NONE)
        values.append(value)
    return frame.push(Sequence(t.heap, tuple, values))
