"""Compiles those methods of a decorated Layer that compute, as told by their bytecode.

A *driver*, such as `generate`, calls the Layer itself, or hands it to code that may. It gains from
the compiled `forward` as it is, and translating it or its helpers would only add a stall.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Iterator
from dataclasses import replace
from types import CodeType, FunctionType, MethodType
from typing import Any

import paddle

from sotjit.config import Options
from sotjit.cpython.decode import Listing, decode
from sotjit.paddle_compat.layers import MEMBER_DICTS
from sotjit.runtime.entries import Translated
from sotjit.runtime.frame_filter import has_tensor
from sotjit.runtime.policy import DECORATED, Policy, State
from sotjit.semantics import wrapper_rules
from sotjit.semantics.tracer import rule

_CALLS_OF_THE_LAYER = ("forward", "__call__")

_NOT_PLAIN = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ON_ATTRIBUTES = ("LOAD_ATTR", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR")


_Definitions = tuple[tuple[str, CodeType], ...]


def own_methods(cls: type) -> set[str]:
    """The names of a Layer class's methods that its twin's class overrides with an `OwnMethod`."""
    names = {name for name, _ in _definitions(cls)}
    for name, value in _members(cls):
        if name[:2] != "__" and (type(value) is classmethod or _needs_real_class(value)):
            names.add(name)
    return names


def runs_on_original(cls: type, name: str) -> bool:
    """Whether a twin's method is bound to the original Layer. Most are bound to the twin itself."""
    definitions = (vars(base).get(name) for base in cls.__mro__)
    return name == "forward" or any(map(_needs_real_class, definitions))


def _members(cls: type) -> Iterator[tuple[str, Any]]:
    return (item for base in cls.__mro__ for item in vars(base).items())


def _definitions(cls: type) -> _Definitions:
    """The name and code of `forward`, and of each method that a class adds to `paddle.nn.Layer`."""
    found = []
    for name, value in _members(cls):
        is_new = name[:2] != "__" and (name == "forward" or not hasattr(paddle.nn.Layer, name))
        if is_new and type(inspect.getattr_static(cls, name)) is FunctionType:
            if code := getattr(inspect.unwrap(value), "__code__", None):
                found.append((name, code))
    return tuple(found)


@functools.lru_cache(maxsize=16)
def _methods(definitions: _Definitions) -> Methods:
    return Methods(definitions)


class Methods:
    """The call graph of a Layer class's methods, which tells drivers from those that compute."""

    def __init__(self, definitions: _Definitions) -> None:
        self.codes: dict[str, list[CodeType]] = {}  # Of every class that defines the name.
        for name, code in definitions:
            self.codes.setdefault(name, []).append(code)
        self.drives = functools.cache(self._drives)
        self.reach = functools.cache(self._reach)

    def uses_members(self, name: str, layer: Any) -> bool:
        """Whether the method's own code names a sublayer, parameter or buffer of the Layer."""
        names = {each for code in self.codes[name] for each in _names(code)}
        return any(not names.isdisjoint(vars(layer).get(kind, ())) for kind in MEMBER_DICTS)

    def may_compute(self, name: str, layer: Any) -> bool:
        if self.drives(name):
            return False
        callers = (each for each in self.codes if name in self.reach(each))
        return self.uses_members(name, layer) or not any(map(self.drives, callers))

    def _reach(self, name: str) -> list[str]:
        """The method and all that it may call on `self`, directly or not, apart from `forward`."""
        found = [name] if name != "forward" else []
        for each in found:
            named = (x for code in self.codes[each] for x in _names(code) if x in self.codes)
            found += [x for x in dict.fromkeys(named) if x not in (*found, "forward")]
        return found

    def _drives(self, name: str) -> bool:
        codes = (code for each in self.reach(name) for code in self.codes[each])
        return any(not x.co_argcount or _escapes(x, x.co_varnames[0]) for x in codes)


class OwnMethod:
    """The descriptor for a method in a twin's class.

    It gives a compiled method if that computes.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, twin: Any, owner: type | None = None) -> Any:
        if twin is None:
            return getattr(owner, self.name)
        layer, call = twin.original_layer, twin.__call__
        plain = getattr(layer, self.name)
        if type(plain) is not MethodType or plain.__self__ is not layer:
            return plain
        if not paddle.in_dynamic_mode():  # Paddle is exporting it, and needs its source.
            return plain
        function, known = plain.__func__, vars(call).setdefault("_methods", {})
        if function not in known:
            on_original = runs_on_original(type(layer), self.name)
            entry = self._translated(function, layer, call._site.options, on_original)
            known[function] = entry, on_original
        entry, on_original = known[function]
        return MethodType(entry, layer if on_original else twin)

    def _translated(self, function: Any, layer: Any, options: Options, on_original: bool) -> Any:
        if type(function) is not FunctionType:
            return function
        if self.name == "forward":
            return Translated(function, options, owners=[layer])
        methods = _methods(_definitions(type(layer)))
        if self.name not in methods.codes or methods.codes[self.name][0].co_flags & _NOT_PLAIN:
            return function
        # On the original, not even a driver would come to the compiled `forward`.
        if not (on_original or methods.may_compute(self.name, layer)):
            return function
        # `full_graph` is a claim about `forward`. Other methods save, print and convert to NumPy.
        options = replace(options, full_graph=False)
        policy = DECORATED if methods.uses_members(self.name, layer) else _OnlyWithTensors()
        return Translated(function, options, owners=[layer, self], policy=policy)


class _OnlyWithTensors(Policy):
    """Translates a method only for calls that pass it a tensor, other than `self`."""

    def should_translate(self, state: State) -> bool:
        return has_tensor((state[1][1:], state[2]), 3)


rule(OwnMethod.__get__)(functools.partial(wrapper_rules.get_own_method, runs_on_original))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        yield from _nested(inner) if type(inner) is CodeType else ()


def _names(code: CodeType) -> Iterator[str]:
    return itertools.chain.from_iterable(each.co_names for each in _nested(code))


def _needs_real_class(function: Any) -> bool:
    """Whether a method depends on `type(self)` being the user's class, as in `type(self) is A`."""
    if type(function) is not FunctionType:
        return False
    code = getattr(inspect.unwrap(function), "__code__", None)
    if not (code and code.co_argcount and "type" in _names(code)):
        return False
    for listing, at in _loads(code, code.co_varnames[0]):
        row = listing.instructions
        before = [x.arg for x in row[max(at - 3, 0) : at] if x.op == "LOAD_GLOBAL"]
        if before[-1:] == ["type"] and row[at + 1].op == "CALL":
            if row[at + 2].op not in _ON_ATTRIBUTES:
                return True
    return False


def _escapes(code: CodeType, this: str) -> bool:
    """Whether the code calls the object in the variable `this`, or passes it to other code."""
    for listing, at in _loads(code, this):
        before, after = listing.instructions[max(at - 3, 0) : at], listing.instructions[at + 1]
        asks = after.op == "LOAD_CONST" and any(x.arg in ("getattr", "hasattr") for x in before)
        if not (asks or after.op in _ON_ATTRIBUTES) or after.arg in _CALLS_OF_THE_LAYER:
            return True
    return False


def _loads(code: CodeType, variable: str) -> Iterator[tuple[Listing, int]]:
    """The listing and index of each instruction that reads a variable, in nested functions too."""
    for listing in map(decode, _nested(code)):
        is_cell = variable in (*listing.code.co_cellvars, *listing.code.co_freevars)
        load = "LOAD_DEREF" if is_cell else "LOAD_FAST"
        for at, each in enumerate(listing.instructions):
            if each.op == load and listing.slot_names[each.arg] == variable:
                yield listing, at
