"""Handlers for the instructions that access locals, cells, globals and attributes, or import."""

from __future__ import annotations

import importlib.util
import types
from typing import Any

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.guards.source_names import attribute
from sotjit.guards.sources import Name
from sotjit.interpreter.eval_loop import Interpreter
from sotjit.interpreter.frame import Frame
from sotjit.opcodes.registry import handles
from sotjit.semantics.python.attributes import find_attribute, get_attribute, set_attribute
from sotjit.semantics.python.builtin_rules import import_module
from sotjit.values.base import NONE, Constant, Object, Value

_CELL_CONTENTS = vars(types.CellType)["cell_contents"]


def _named(frame: Frame, value: Value, name: str) -> Value:
    """Label a value's source, for reports, with the variable that the user's code calls it."""
    if value.source and not value.source.label and not frame.is_library:
        value.source.label = Name(name)
    return value


@handles("LOAD_FAST")
def load_fast(t: Interpreter, frame: Frame, slot: int) -> None:
    if (value := frame.locals[slot]) is None:
        raise t.error(UnboundLocalError)
    frame.stack.append(value.force())


@handles("LOAD_FAST_AND_CLEAR")
def load_fast_and_clear(t: Interpreter, frame: Frame, slot: int) -> None:
    frame.push(frame.locals[slot])
    frame.locals[slot] = None


@handles("STORE_FAST")
def store_fast(t: Interpreter, frame: Frame, slot: int) -> None:
    frame.locals[slot] = frame.stack.pop()


@handles("DELETE_FAST")
def delete_fast(t: Interpreter, frame: Frame, slot: int) -> None:
    if (value := frame.locals[slot]) is None:
        raise t.error(UnboundLocalError)
    value.force()  # In a region, the guard on its type says that it is bound.
    frame.locals[slot] = None


@handles("MAKE_CELL")
def make_cell(t: Interpreter, frame: Frame, slot: int) -> None:
    cell = Object(t.heap, types.CellType, cell_contents=frame.locals[slot])
    cell.constructor = ("{}()", types.CellType)
    frame.locals[slot] = cell


@handles("COPY_FREE_VARS")
def copy_free_vars(t: Interpreter, frame: Frame, count: int) -> None:
    closure = frame.function.field("__closure__")
    frame.locals[-count:] = closure.items


def _cell_contents(t: Interpreter, frame: Frame, slot: int) -> Value:
    t.heap.journal.note_read(cell := frame.locals[slot].force(), "cell_contents")
    if (value := cell.field("cell_contents")) is None:
        free = frame.listing.slot_names[slot] in frame.listing.code.co_freevars
        raise t.error(NameError if free else UnboundLocalError)
    return value


@handles("LOAD_DEREF")
def load_deref(t: Interpreter, frame: Frame, slot: int) -> None:
    value, cell = _cell_contents(t, frame, slot), frame.locals[slot]
    # A new cell may hold another object in each call, and the shape profile goes by names.
    frame.push(
        _named(frame, value, frame.listing.slot_names[slot]) if cell and cell.source else value
    )


@handles("STORE_DEREF")
def store_deref(t: Interpreter, frame: Frame, slot: int) -> None:
    frame.locals[slot].force().set_field("cell_contents", _CELL_CONTENTS, frame.pop())


@handles("DELETE_DEREF")
def delete_deref(t: Interpreter, frame: Frame, slot: int) -> None:
    _cell_contents(t, frame, slot)
    frame.locals[slot].force().set_field("cell_contents", _CELL_CONTENTS, None)


def _globals(frame: Frame) -> Any:
    if (namespace := frame.globals).cls is not dict:
        raise Break(graph_breaks.UNSUPPORTED, "a function whose globals are a subclass of dict")
    return namespace


@handles("LOAD_GLOBAL")
def load_global(t: Interpreter, frame: Frame, name: str) -> None:
    t.heap.journal.note_read(namespace := _globals(frame), name)
    if (value := namespace.get(name) or frame.builtins.get(name)) is None:
        raise t.error(NameError)
    frame.push(_named(frame, value, name).force())


@handles("LOAD_NAME")
def load_name(t: Interpreter, frame: Frame, name: str) -> None:
    if frame.namespace is not frame.globals and (value := frame.namespace.get(name)):
        frame.push(value.force())
    else:
        load_global(t, frame, name)


@handles("STORE_NAME")
def store_name(t: Interpreter, frame: Frame, name: str) -> None:
    frame.namespace.store(Constant(name), frame.pop())


@handles("DELETE_NAME")
def delete_name(t: Interpreter, frame: Frame, name: str) -> None:
    if not frame.namespace.remove(Constant(name)):
        raise t.error(NameError)


@handles("STORE_GLOBAL")
def store_global(t: Interpreter, frame: Frame, name: str) -> None:
    _globals(frame).store(Constant(name), frame.pop())


@handles("DELETE_GLOBAL")
def delete_global(t: Interpreter, frame: Frame, name: str) -> None:
    if not _globals(frame).remove(Constant(name)):
        raise t.error(NameError)


@handles("LOAD_ATTR")
def load_attr(t: Interpreter, frame: Frame, name: str) -> None:
    owner = frame.pop()
    value = get_attribute(t, owner, name)
    if value.source and not value.source.label and owner.source and name[0] != "_":
        value.source.label = attribute(t.heap.guards.name(owner.source), name)
    frame.push(value)


@handles("LOAD_SUPER_ATTR")
def load_super_attr(t: Interpreter, frame: Frame, name: str) -> None:
    function, cls, owner = frame.pop_many(3)
    if function.real is not super:
        raise Break(graph_breaks.UNSUPPORTED, "a replaced `super`")
    frame.push(get_attribute(t, t.call(function, cls, owner), name))


@handles("STORE_ATTR")
def store_attr(t: Interpreter, frame: Frame, name: str) -> None:
    value, owner = frame.pop_many(2)
    set_attribute(t, owner, name, value)


@handles("DELETE_ATTR")
def delete_attr(t: Interpreter, frame: Frame, name: str) -> None:
    set_attribute(t, frame.pop(), name, None)


@handles("LOAD_BUILD_CLASS")
def load_build_class(t: Interpreter, frame: Frame, _: None) -> None:
    if (value := frame.builtins.get("__build_class__")) is None:
        raise t.error(NameError)
    frame.push(value.force())


@handles("IMPORT_NAME")
def import_name(t: Interpreter, frame: Frame, name: str) -> None:
    level, wanted = (value.python() for value in frame.pop_many(2))
    if (frame.builtins.get("__import__") or NONE).force().cls is not types.BuiltinFunctionType:
        raise Break(graph_breaks.UNSUPPORTED, "an import through a replaced __import__")
    if level:
        package = (frame.globals.get("__package__") or NONE).force().python()
        try:
            name = importlib.util.resolve_name("." * level + name, package)
        except ImportError:
            raise t.error(ImportError) from None
    module = import_module(t, name)
    if not all(find_attribute(t, module, attribute) for attribute in wanted or ()):
        raise Break(graph_breaks.UNSUPPORTED, f"the first import from {name}")
    frame.push(module if wanted else import_module(t, name.partition(".")[0]))


@handles("IMPORT_FROM")
def import_from(t: Interpreter, frame: Frame, name: str) -> None:
    if (value := find_attribute(t, frame.stack[-1], name)) is None:
        raise Break(graph_breaks.UNSUPPORTED, f"the first import of {name}")
    frame.push(value)
