"""Handlers for the instructions that call and define functions."""

from __future__ import annotations

import types
from typing import Any

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.interpreter.eval_loop import Interpreter
from sotjit.interpreter.frame import Frame
from sotjit.opcodes.registry import handles
from sotjit.semantics import calls
from sotjit.semantics.python.iteration import unpack
from sotjit.semantics.python.mappings import pairs
from sotjit.values.base import NONE, Constant, Object, Value
from sotjit.values.invocations import Invocation

_ATTRIBUTES = {1: "__defaults__", 2: "__kwdefaults__", 4: "__annotations__", 8: "__closure__"}


def _call(t: Interpreter, frame: Frame, args: list[Value], kwargs: dict[str, Value]) -> Any:
    # Below the arguments lie the callable and either a NULL or a first argument.
    function, *first = (value for value in frame.pop_many(2) if value is not None)
    result = calls.resolve(t, function, first + args, kwargs)
    if type(result) is Invocation:
        return result
    frame.push(result)
    return None


@handles("CALL")
def call(t: Interpreter, frame: Frame, shape: tuple[int, tuple[str, ...]]) -> Invocation | None:
    count, names = shape
    kwargs = dict(zip(names, frame.pop_many(len(names))))
    return _call(t, frame, frame.pop_many(count - len(names)), kwargs)


@handles("CALL_KW")
def call_with_keywords(t: Interpreter, frame: Frame, count: int) -> Invocation | None:
    return call(t, frame, (count, frame.pop().python()))


@handles("CALL_FUNCTION_EX")
def call_unpacked(t: Interpreter, frame: Frame, has_keywords: int) -> Invocation | None:
    entries = list(pairs(t, frame.pop(), only_mappings=True)) if has_keywords & 1 else []
    if any(key.cls is not str for key, _ in entries):
        raise Break(graph_breaks.RAISES, "TypeError")
    kwargs = {key.python(): value for key, value in entries}
    return _call(t, frame, unpack(t, frame.pop()), kwargs)


class DefinedFunction(Object):
    """A virtual function, made by a `def` or `lambda` in the traced code."""

    constructor = (
        "{}({}, {}, None, None, {})",
        types.FunctionType,
        "__code__",
        "__globals__",
        "__closure__",
    )

    def __init__(self, t: Interpreter, frame: Frame, code: Constant) -> None:
        super().__init__(t.heap, types.FunctionType, __code__=code, __globals__=frame.globals)
        self.builtins, constants = frame.builtins, code.real.co_consts
        self.fields |= dict.fromkeys(("__closure__", "__defaults__", "__kwdefaults__"), NONE)
        self.fields["__name__"] = Constant(code.real.co_name)
        self.fields["__qualname__"] = Constant(code.real.co_qualname)
        self.fields["__doc__"] = Constant(
            constants[0] if constants and type(constants[0]) is str else None
        )


@handles("MAKE_FUNCTION")
def make_function(t: Interpreter, frame: Frame, _: None) -> None:
    frame.push(DefinedFunction(t, frame, frame.pop()))


@handles("SET_FUNCTION_ATTRIBUTE")
def set_function_attribute(t: Interpreter, frame: Frame, which: int) -> None:
    value, function = frame.pop_many(2)
    if _ATTRIBUTES[which] == "__annotations__":  # They come as a tuple of names and values.
        names = (name.python() for name in value.items[::2])
        value = t.heap.mapping(dict(zip(names, value.items[1::2])))
    function.fields[_ATTRIBUTES[which]] = value
    frame.push(function)
