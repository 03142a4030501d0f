"""Call keys: hashable descriptions of a call's arguments, under which summaries are cached.

A key holds all that tracing can learn about a value without calling a `reader`. Objects that may
differ between matching calls are replaced by numbered *slots*, so aliasing is part of the key:

    arguments   block,               x,          (x, 2)
    key         ("external", Block), (Tensor,),  (tuple, slot 1, (int, 2))
    slots       0: block             1: x        2: the tuple
"""

from __future__ import annotations

import threading
import types
from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import Any

import paddle

from sotjit.cpython.flags import IMMUTABLE_TYPE
from sotjit.directives import markers
from sotjit.values.base import Constant, Lazy, Object, Value
from sotjit.values.containers import Mapping, Sequence, Slice
from sotjit.values.tensors import ConstantArray, Tensor

_LONGEST = 256  # Items of a container.
_BY_VALUE = frozenset({int, bool, str, bytes, type(None), paddle.dtype})
_BY_IDENTITY = (types.CodeType, frozenset)
# Built-in classes whose whole state readers expose, and classes that have more.
_READ_WHOLE = frozenset(map(id, (list, tuple, dict, OrderedDict, types.MethodType)))
_WITH_HIDDEN_STATE = (str, int, float, set, deque, threading.local, BaseException, type)


class NoCallKey(Exception):
    """Raised when a call cannot be memoised, as a key or a summary would miss some state."""


class CallKeyBuilder:
    """Builds the call keys of symbolic values, and numbers the objects in them as `slots`.

    Values with equal keys are traced alike, as long as their readers give equal results.
    """

    def __init__(self) -> None:
        self.slots: list[Any] = []
        self.numbers: dict[Value, int] = {}

    def add(self, value: Value) -> None:
        self.numbers[value] = len(self.slots)
        self.slots.append(value)

    def keep(self, count: int) -> None:
        """Forget all but the first `count` slots."""
        for value in self.slots[count:]:
            self.numbers.pop(value, None)
        del self.slots[count:]

    def of_result(self, result: Any) -> Hashable:
        """The call key for the result of a `reader`: a value, a list, a dict or a constant."""
        cls = type(result)
        if issubclass(cls, Value):
            return self.of(result)
        if cls is list:
            return tuple(map(self.of, _short(result)))
        if cls is dict:
            return tuple([(self.of(key), self.of(item)) for key, item in _short(result).values()])
        return "no value", _of_constant(result)

    def of(self, value: Any) -> Hashable:
        kind = type(value)
        if kind is Constant and not value.source:
            if value.sym is None:
                return _of_constant(value.real)
            number = value.heap.shapes.simplify(value.sym)
            return value.cls, number if value.cls is not float else repr(number)
        if value.pinned or value.is_ambient or kind is ConstantArray:
            return value
        if (number := self.numbers.get(value)) is not None:
            return number
        if kind is Lazy:
            self.add(value)
            return "unread"
        if value.source:
            if not _is_replaceable(value):
                return value
            self.add(value)
            return "external", id(value.cls)
        if not isinstance(value, Object) or has_attributes(value):
            raise NoCallKey
        if value.escape_break or value.stands_in:
            raise NoCallKey
        self.add(value)
        return id(value.cls), *self._parts(value)

    def _parts(self, value: Object) -> list[Hashable]:
        kind = type(value)
        if kind is Slice or (kind is Object and value.cls is types.MethodType):
            return [self.of(part) for part in value.fields.values()]
        if value.fields:
            raise NoCallKey
        if kind is Tensor:
            return []
        if isinstance(value, Sequence) and value.base is not deque:
            return [self.of(item) for item in _short(value.known)]
        if isinstance(value, Mapping) and value.cls is dict and not value.owner:
            return [(self.of(key), self.of(item)) for key, item in _short(value.entries).values()]
        raise NoCallKey


def has_attributes(value: Object) -> bool:
    """Whether a virtual object has any entry in its `__dict__`."""
    return value.namespace is not None and bool(value.namespace.entries)


def _short(items: Any) -> Any:
    if len(items) > _LONGEST:
        raise NoCallKey
    return items


def _of_constant(real: Any) -> Hashable:
    cls: Any = type(real)
    if cls in _BY_VALUE:
        return cls, real
    return (cls, id(real), real) if cls in _BY_IDENTITY else (cls, repr(real))


def _is_replaceable(value: Value) -> bool:
    """Whether an external value may take a slot, as readers expose all its state."""
    if isinstance(value, Constant | Tensor) or id(value.cls) in _READ_WHOLE:
        return value.cls is not types.MethodType or not markers.reason_to_skip(value.real)
    if type.__getattribute__(value.cls, "__flags__") & IMMUTABLE_TYPE:
        return False
    return not (issubclass(value.cls, _WITH_HIDDEN_STATE) or markers.reason_to_skip(value.real))
