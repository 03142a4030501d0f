"""Names sources, symbolic numbers and constants as the user's code would, for reports."""

from __future__ import annotations

import enum
import operator
import sys
from collections.abc import Iterable, Mapping
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from sotjit.graph import sizes
from sotjit.graph.sizes import Sym
from sotjit.guards.sources import (
    Aspect,
    Attribute,
    Call,
    ClassEntry,
    Collection,
    Fixed,
    Indirect,
    Item,
    Length,
    Method,
    Name,
    Namespace,
    Source,
    SourceOperand,
)
from sotjit.paddle_compat.layers import HOOK_DICTS, MEMBER_DICTS

ARGS, KWARGS = Name("args"), Name("kwargs")
FUNCTION, SELF = Name("the function"), Name("self")  # What is decorated is one of these.

_LONGEST_EXPRESSION = 120  # A value that is used twice would double the text at each level.
_SIGNS = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"},
    **{"pow": "**", "lshift": "<<", "rshift": ">>", "and_": "&", "or_": "|", "xor": "^"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
_INFIX = {id(getattr(operator, name)): sign for name, sign in _SIGNS.items()}
_ASPECTS = {"shape": Aspect.SIZE, "dtype": Aspect.DTYPE}
_LIBRARIES = {"paddle", *sys.stdlib_module_names}
_BOOKKEEPING = {*MEMBER_DICTS, *HOOK_DICTS}


class Names:
    """Gives sources and symbols their readable names.

    It caches them, so it does not see a label that a source gets later.
    """

    def __init__(self, symbols: Mapping[Sym, Source]) -> None:
        self.symbols = symbols
        self.known: dict[Source, Name] = {}

    def of(self, operand: Any) -> Name:
        if not issubclass(type(operand), Source):
            return self._number(operand) if type(operand) is Sym else Name(describe(operand))
        name = operand.label or self.known.get(operand)
        if name is None:
            name = self.known[operand] = self._source(operand)
        return name

    def _source(self, source: Source) -> Name:
        match source:
            case Item():
                if type(source.key) is str and (owner := _owner_of_members(source.base)):
                    if source.key.isidentifier() or source.key.isdigit():
                        return attribute(self.of(owner), source.key)
                base = self.of(source.base)
                text = f"{bracketed(base)}[{self.of(source.key).text}]"
                return Name(text, base.internal, _aspect_of([base]), base.depth)
            case Attribute():
                return attribute(self.of(source.base), source.name)
            case ClassEntry():  # `Tensor.shape` is a descriptor, and no size.
                return attribute(_fixed(source.cls), source.name)._replace(aspect=Aspect.VALUE)
            case Namespace():
                return attribute(self.of(source.base), "__dict__")
            case Method():
                method = attribute(self.of(source.base), source.name)
                return method._replace(text=f"{method.text}()")
            case Length():
                return length(self.of(source.base))
            case Fixed():
                return _fixed(source.value)
            case Indirect():
                return self.of(source.meaning)
            case Call():
                return self._call(source.function, source.args)
            case Collection():
                items = [self.of(item) for item in source.items]
                text = ", ".join(item.text for item in items)
                return _expression(f"({text})" if source.cls is tuple else f"[{text}]", items)
        return Name("state", internal=True)

    def _call(self, function: SourceOperand, args: Iterable[SourceOperand]) -> Name:
        names = [self.of(arg) for arg in args]
        if sign := _INFIX.get(id(function)):
            return _expression(f" {sign} ".join(map(bracketed, names)), names, compound=True)
        if function is operator.neg:
            return _expression(f"-{bracketed(names[0])}", names, compound=True)
        listed = ", ".join(name.text for name in names)
        if issubclass(type(function), Source):
            callee = self.of(function)
            return _expression(f"{callee.text}({listed})", [callee, *names])
        return _expression(f"{getattr(function, '__name__', 'call')}({listed})", names)

    def _number(self, number: Sym) -> Name:
        if number.op == "symbol":
            return self.of(self.symbols[number])
        if number.op != "poly":
            return self._call(sizes.OPERATIONS[number.op][0], number.args)
        text, used = "", []
        for atoms, coefficient in number.args:
            names = [self.of(atom) for atom in atoms]
            scale = [] if abs(coefficient) == 1 and atoms else [describe(abs(coefficient))]
            signs = (" + ", " - ") if text else ("", "-")
            text += signs[coefficient < 0] + " * ".join([*scale, *map(bracketed, names)])
            used += names
        return _expression(text, used, compound=True)

    def comparison(self, number: Sym) -> tuple[Name, str, Name]:
        """The names of a symbolic comparison's two sides, with its operator between them."""
        return self.of(number.args[0]), _SIGNS[number.op], self.of(number.args[1])


def attribute(owner: Name, name: str) -> Name:
    if owner is FUNCTION and name == "__self__":
        return SELF
    internal = owner.internal or name[:2] == "__" or name in _BOOKKEEPING
    aspect = _ASPECTS.get(name, Aspect.VALUE)
    return Name(f"{bracketed(owner)}.{name}", internal, aspect, owner.depth + 1)


def length(of: Name) -> Name:
    aspect = Aspect.RANK if of.aspect is Aspect.SIZE else Aspect.LENGTH
    return Name(f"len({of.text})", is_machinery(of), aspect, of.depth)


def is_machinery(name: Name) -> bool:
    """Whether a name is internal to Python or a library, or is a call's `args` or `kwargs`."""
    return name.internal or name == ARGS or name == KWARGS


def bracketed(name: Name) -> str:
    return f"({name.text})" if name.compound or name.text[:1] == "-" else name.text


def _owner_of_members(source: Source) -> Source | None:
    """The source of the object whose attributes the dict at `source` holds, or None."""
    if source.label:
        return None
    if isinstance(source, Indirect):
        return _owner_of_members(source.meaning)
    if isinstance(source, Item) and type(source.key) is str and source.key in MEMBER_DICTS:
        source = source.base
    return source.base if isinstance(source, Namespace) else None


def _fixed(value: object) -> Name:
    text = describe(value)
    of_library = issubclass(type(value), ModuleType) and text.partition(".")[0] in _LIBRARIES
    return Name(text, of_library or text[:1] == "_")


def _aspect_of(names: list[Name]) -> Aspect:
    return Aspect.SIZE if Aspect.SIZE in [name.aspect for name in names] else Aspect.VALUE


def _expression(text: str, names: list[Name], compound: bool = False) -> Name:
    internal = any(map(is_machinery, names))
    depth = max((name.depth for name in names), default=0)
    return Name(_clipped(text, _LONGEST_EXPRESSION), internal, _aspect_of(names), depth, compound)


def _clipped(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def describe(value: Any) -> str:
    """A short text for a value in a report. It never runs a user's `__repr__`."""
    cls = type(value)
    if cls is str or cls is bool or value is None:
        return _clipped(repr(value), 60)
    if issubclass(cls, type | ModuleType) or cls.__module__ == "builtins":
        if isinstance(name := getattr(value, "__name__", None), str):
            return name
    if cls in (int, float, bytes, range, complex):
        too_long = cls is int and value.bit_length() >= 999
        return "<a large int>" if too_long else _clipped(repr(value), 60)
    if issubclass(cls, enum.Enum):
        return f"{cls.__name__}.{value._name_}"
    if cls is CodeType:
        return f"<code of {value.co_qualname} at line {value.co_firstlineno}>"
    if cls in (list, tuple):
        return ("[{}]" if cls is list else "({})").format(", ".join(map(describe, value)))
    if issubclass(cls, np.number | np.bool_ | np.dtype):
        return repr(value)
    return str(value) if hasattr(cls, "__entries") else f"<{cls.__name__} object>"
