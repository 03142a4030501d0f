"""Rules for the `class` statement, and for `property`, `staticmethod` and `classmethod`.

A class that the traced code defines is mirrored by a real one with the same bases and names, so
that CPython works out its MRO and layout. The mirror must not outlive the trace: if the class or
one of its instances would, the graph breaks at the statement.
"""

from __future__ import annotations

import builtins
import functools
import types
from typing import Any

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.semantics.tracer import Tracer, rule
from sotjit.values.base import NONE, Object, Value
from sotjit.values.containers import Mapping
from sotjit.values.invocations import Invocation

_READ_BY_TYPE = ("__slots__", "__qualname__", "__module__", "__doc__")
_PLAIN_INIT_SUBCLASS = vars(object)["__init_subclass__"]
_DESCRIPTORS = (types.FunctionType, property, staticmethod, classmethod)


@rule(builtins.__build_class__)
def build_class(t: Tracer, body: Object, name: Value, /, *bases: Value, **keywords: Value) -> Value:
    real_class = Break(graph_breaks.UNSUPPORTED, "defining this class", t.origin())
    if keywords or not all(
        base.cls is type
        and t.heap.class_attribute(base.real, "__init_subclass__") is _PLAIN_INIT_SUBCLASS
        for base in bases
    ):
        raise real_class
    namespace = Mapping(t.heap)
    t.complete(Invocation(body, body.field("__code__").python(), [], namespace))
    members = {key: value.force() for key, (_, value) in namespace.entries.items()}
    cell: Any = members.pop("__classcell__", None)
    if members.keys() & {"__init_subclass__", "__class_getitem__", "__classdictcell__"} or any(
        member.cls not in _DESCRIPTORS and t.heap.classes.lookup(member.cls, "__set_name__")
        for member in members.values()
    ):
        raise real_class
    names = {key: members.pop(key).python() for key in _READ_BY_TYPE if key in members}
    try:
        mirror = type(name.python(), tuple(base.real for base in bases), members | names)
    except (TypeError, ValueError):
        raise real_class from None
    cls = t.heap.classes.adopt(mirror, members, real_class)
    if cell:
        cell.fields["cell_contents"] = cls
    return cls


def _wrap_function(kind: type, t: Tracer, function: Value, /) -> Value:
    wrapper = Object(t.heap, kind, __func__=function)
    wrapper.constructor = ("{}({})", kind, "__func__")
    return wrapper


for _kind in (staticmethod, classmethod):
    rule(_kind)(functools.partial(_wrap_function, _kind))


@rule(property)
def make_property(t: Tracer, fget: Value = NONE, fset: Value = NONE, fdel: Value = NONE) -> Value:
    result = Object(t.heap, property, fget=fget, fset=fset, fdel=fdel)
    result.constructor = ("property({}, {}, {})", "fget", "fset", "fdel")
    return result


def _with_accessor(name: str, t: Tracer, old: Object, accessor: Value, /) -> Value | None:
    return None if old.source else make_property(t, **(old.fields | {name: accessor}))  # type: ignore[arg-type]


for _method, _name in {"getter": "fget", "setter": "fset", "deleter": "fdel"}.items():
    rule(getattr(property, _method))(functools.partial(_with_accessor, _name))
