"""Rules for `MappingProxyType`: a class's `__dict__`, and proxies that the traced code makes."""

from __future__ import annotations

import functools
from types import MappingProxyType

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.guards.sources import Call
from sotjit.semantics.python.attributes import get_attribute
from sotjit.semantics.tracer import Tracer, rule
from sotjit.values.base import NONE, Object, Value, boolean
from sotjit.values.containers import Mapping


@rule(vars(type)["__dict__"])
def class_namespace(t: Tracer, cls: Object) -> Value:
    source = Call(type.__getattribute__, (cls.real, "__dict__"))
    proxy = Object(t.heap, MappingProxyType)
    proxy.constructor, proxy.fields["class"] = ("{}", source, "class"), cls
    return proxy


@rule(MappingProxyType)
def new_proxy(t: Tracer, mapping: Value, /) -> Value | None:
    if not isinstance(mapping, Mapping):
        return None
    proxy = Object(t.heap, MappingProxyType, mapping=mapping)
    proxy.constructor = "{}({})", MappingProxyType, "mapping"
    return proxy


def _method(name: str, t: Tracer, proxy: Object, /, *args: Value) -> Value | None:
    if not proxy.source and (mapping := proxy.field("mapping")):
        return t.call(get_attribute(t, mapping, name), *args)
    if proxy.source or not args or args[0].cls is not str:
        raise Break(graph_breaks.UNSUPPORTED, "this mappingproxy")
    found = t.heap.classes.lookup_own(proxy.field("class").real, args[0].python())
    if name == "get":
        return found or (*args, NONE)[1]
    return boolean(found) if name == "__contains__" else found


for _name in "__contains__ __getitem__ __iter__ __len__ get items keys values".split():
    rule(vars(MappingProxyType)[_name])(functools.partial(_method, _name))
