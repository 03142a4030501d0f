"""Traces attribute lookup and assignment, including the descriptor protocol."""

from __future__ import annotations

import collections
import threading
import types
from typing import Any

import numpy as np

from sotjit.cpython._objects import is_generic, lookup
from sotjit.cpython.flags import IMMUTABLE_TYPE
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.guards.sources import Indirect, Namespace
from sotjit.semantics.python.constant_folding import fold
from sotjit.semantics.tracer import RULES, Tracer, rule
from sotjit.values.base import (
    MUTATION,
    NONE,
    Constant,
    Location,
    Object,
    Opaque,
    Raised,
    Value,
    is_none,
)
from sotjit.values.containers import Mapping, Sequence
from sotjit.values.tensors import ConstantArray

_BUILTIN_METHODS = {
    types.MethodDescriptorType: types.BuiltinMethodType,
    types.WrapperDescriptorType: types.MethodWrapperType,
}
# Types whose attributes written in C are plain reads.
_READABLE = (
    type,
    BaseException,
    collections.deque,
    types.BuiltinFunctionType,
    types.CellType,
    types.FunctionType,
    types.MethodType,
    types.MethodWrapperType,
)
_ARRAY_ATTRIBUTES = ("shape", "ndim", "size", "dtype")
_FUNCTION_METADATA = "__name__ __qualname__ __doc__ __module__ __annotations__ __type_params__"
_TupleGetter: Any = vars(collections)["_tuplegetter"]


def get_attribute(t: Tracer, owner: Value, name: str) -> Value:
    if isinstance(owner, Constant | ConstantArray):
        return _constant_attribute(t, owner, name)
    if isinstance(owner, Opaque):
        return owner.attribute(name)
    getter = t.heap.classes.lookup(owner.cls, "__getattribute__")
    assert getter
    try:
        if is_generic(getter.real):
            found = _find(t, owner, name, t.heap.namespace(_object(owner)))
        else:
            found = t.call(bind(t, getter, owner), Constant(name))
        if found:
            return found
        missing = None
    except Raised as raised:
        if not issubclass(raised.exception.cls, AttributeError):
            raise
        missing = raised
    if found := call_special(t, owner, "__getattr__", Constant(name)):
        return found
    raise missing or t.error(AttributeError)


def find_attribute(t: Tracer, owner: Value, name: str) -> Value | None:
    try:
        return get_attribute(t, owner, name)
    except Raised as raised:
        if not issubclass(raised.exception.cls, AttributeError):
            raise
        return None


def set_attribute(t: Tracer, owner: Value, name: str, value: Value | None) -> None:
    """Trace `owner.name = value`, or `del owner.name` if `value` is None."""
    if value is None:
        call_special(t, owner, "__delattr__", Constant(name))
    else:
        call_special(t, owner, "__setattr__", Constant(name), value)


def call_special(t: Tracer, owner: Value, name: str, *args: Value) -> Value | None:
    """Trace a call of a special method of `owner`'s type. The result is None if it has none."""
    method = t.heap.classes.lookup(owner.cls, name)
    if method is None:
        return None
    if method.cls is types.FunctionType or method.cls in _BUILTIN_METHODS:
        return t.call(method, owner, *args)
    return t.call(bind(t, method, owner), *args)


def bound(t: Tracer, function: Value, owner: Value) -> Object:
    cls = _BUILTIN_METHODS.get(function.cls) or (
        types.BuiltinMethodType if function.cls is types.ClassMethodDescriptorType else None
    )
    method = Object(t.heap, cls or types.MethodType, __func__=function, __self__=owner)
    if cls is None:
        method.constructor = ("{}({}, {})", types.MethodType, "__func__", "__self__")
    elif function.cls is types.ClassMethodDescriptorType:
        method.constructor = ("{}.__get__(None, {})", "__func__", "__self__")
    else:
        method.constructor = ("{0}.__get__({1}, type({1}))", "__func__", "__self__")
    return method


def bind(t: Tracer, attribute: Value, owner: Value | None, cls: Any = None) -> Value:
    """Apply the descriptor protocol to a class attribute that is read through the instance `owner`.

    If `owner` is None, the attribute is read through the class `cls`.
    """
    kind = attribute.cls
    if kind is types.FunctionType or kind in _BUILTIN_METHODS or kind.__name__ == "instancemethod":
        return attribute if owner is None else bound(t, attribute, owner)
    getter = None if isinstance(attribute, Constant) else t.heap.classes.lookup(kind, "__get__")
    if getter is None or kind is types.MethodType:
        return attribute
    return t.call(getter, attribute, owner or NONE, t.heap.known(cls or (owner and owner.cls)))


def _object(value: Value) -> Any:
    if not isinstance(value, Object):
        raise Break(graph_breaks.UNSUPPORTED, f"this attribute of a {value.cls.__name__}")
    return value


def _is_data_descriptor(t: Tracer, attribute: Value | None) -> bool:
    if attribute is None or attribute.cls is types.FunctionType or isinstance(attribute, Constant):
        return False
    return any(t.heap.classes.lookup(attribute.cls, name) for name in ("__set__", "__delete__"))


def _find(t: Tracer, owner: Value, name: str, namespace: Mapping | None) -> Value | None:
    inherited = t.heap.classes.lookup(owner.cls, name)
    overrides = _is_data_descriptor(t, inherited)
    if inherited and overrides and t.heap.classes.lookup(inherited.cls, "__get__"):
        return bind(t, inherited, owner)
    if namespace:
        t.heap.journal.note_read(namespace, name)
    if namespace and (own := namespace.get(name)):
        return own.force()
    return inherited and bind(t, inherited, owner)


def _constant_attribute(t: Tracer, owner: Value, name: str) -> Value:
    inherited = lookup(owner.cls, name)
    if callable(inherited) and hasattr(type(inherited), "__get__"):
        return bind(t, t.heap.known(inherited), owner)
    return fold(t, getattr, owner, Constant(name))


def _found(t: Tracer, value: Value | None) -> Value:
    if value is None:
        raise t.error(AttributeError)
    return value


def generic_get(t: Tracer, owner: Value, name: Value) -> Value:
    return _found(t, _find(t, owner, name_in(name), t.heap.namespace(_object(owner))))


def generic_set(
    t: Tracer, owner: Value, name: Value, value: Value | None = None, namespace: Any = None
) -> Value:
    inherited = t.heap.classes.lookup(owner.cls, name_in(name))
    if inherited and _is_data_descriptor(t, inherited):
        method, args = ("__set__", [value]) if value else ("__delete__", [])
        _found(t, call_special(t, inherited, method, owner, *args))
        return NONE
    namespace = namespace or _found(t, t.heap.namespace(_object(owner)))
    if value is not None:
        namespace.store(name, value)
    elif not namespace.remove(name):
        raise t.error(AttributeError)
    return NONE


def name_in(name: Value) -> str:
    if name.cls is not str:
        raise Break(graph_breaks.UNSUPPORTED, "an attribute name that is no str")
    return name.python()


@rule(type.__getattribute__)
def class_get(t: Tracer, cls: Object, name: Value) -> Value:
    meta = t.heap.classes.lookup(cls.cls, name_in(name))
    if meta and _is_data_descriptor(t, meta):
        return bind(t, meta, cls)
    t.heap.journal.note_read(cls, name.python())
    if own := t.heap.classes.lookup(cls.python(), name.python()):
        return bind(t, own, None, cls.real)
    return bind(t, _found(t, meta), cls)


@rule(type.__setattr__)
def class_set(t: Tracer, cls: Object, name: Value, value: Value) -> Value:
    text = name_in(name)
    special = text.startswith("__") or _is_data_descriptor(t, t.heap.classes.lookup(cls.cls, text))
    if special or type.__getattribute__(cls.python(), "__flags__") & IMMUTABLE_TYPE:
        raise Break(graph_breaks.UNSUPPORTED, f"setting {text} on a class")
    if id(cls.real) not in t.heap.guards.trace_local:
        old = t.heap.classes.replaced_entry(cls, text)
        place = Location(text, lookup, type.__setattr__, (cls, name))
        t.heap.journal.append((MUTATION, t.heap.journal.assignment(cls, place, old, value)))
    t.heap.classes.writes.setdefault(text, {})[id(cls.real)] = value
    return NONE


@rule(types.ModuleType.__getattribute__)
def module_get(t: Tracer, module: Object, name: Value) -> Value:
    namespace = t.heap.namespace(module)
    assert namespace
    if found := _find(t, module, name_in(name), namespace):
        return found
    return t.call(_found(t, namespace.get("__getattr__")).force(), name)


@rule(types.MethodType.__getattribute__)
def method_get(t: Tracer, method: Object, name: Value) -> Value:
    found = name.python() != "__doc__" and _find(t, method, name.python(), None)
    return found or get_attribute(t, method.field("__func__"), name.python())


@rule(super.__getattribute__)
def super_get(t: Tracer, proxy: Object, name: Value) -> Value:
    owner, start = proxy.field("__self__"), proxy.field("__self_class__").python()
    if start is not None and name.python() != "__class__":
        order = t.heap.classes.mro(start)
        this = [*map(id, order)].index(id(proxy.field("__thisclass__").python()))
        for base in order[this + 1 :]:
            if found := t.heap.classes.lookup_own(base, name.python()):
                return bind(t, found, None if owner.real is start else owner, start)
    return _found(t, _find(t, proxy, name.python(), None))


def thread_namespace(t: Tracer, local: Object) -> Mapping:
    """The symbolic dict of a `threading.local`'s attributes on the calling thread."""
    if local.namespace is None:
        read = threading.local.__getattribute__
        assert local.source
        source = Indirect(Namespace(local.source), read, (local.source, "__dict__"))
        local.namespace = t.heap.wrap(source, read(local.real, "__dict__"))
        local.namespace.is_thread_local = True
    return local.namespace


@rule(threading.local.__getattribute__)
def thread_local_get(t: Tracer, local: Object, name: Value) -> Value:
    namespace = thread_namespace(t, local)
    if name_in(name) == "__dict__":
        return namespace
    return _found(t, _find(t, local, name.python(), namespace))


@rule(threading.local.__setattr__, threading.local.__delattr__)
def thread_local_set(t: Tracer, local: Object, name: Value, value: Value | None = None) -> Value:
    return generic_set(t, local, name, value, thread_namespace(t, local))


@rule(property.__get__)
def property_get(t: Tracer, descriptor: Object, owner: Value, cls: Value = NONE) -> Value:
    return descriptor if is_none(owner) else _call_accessor(t, descriptor, "fget", owner)


@rule(property.__set__)
def property_set(t: Tracer, descriptor: Object, owner: Value, value: Value) -> Value:
    _call_accessor(t, descriptor, "fset", owner, value)
    return NONE


@rule(property.__delete__)
def property_delete(t: Tracer, descriptor: Object, owner: Value) -> Value:
    _call_accessor(t, descriptor, "fdel", owner)
    return NONE


def _call_accessor(t: Tracer, descriptor: Object, name: str, *args: Value) -> Value:
    accessor = descriptor.field(
        name, vars(property)[name] if descriptor.cls is not property else None
    )
    return t.call(_found(t, None if is_none(accessor) else accessor), *args)


@rule(staticmethod.__get__)
def static_get(t: Tracer, descriptor: Object, owner: Value, cls: Value = NONE) -> Value:
    return descriptor.field("__func__")


@rule(classmethod.__get__, types.ClassMethodDescriptorType.__get__)
def class_method_get(t: Tracer, descriptor: Object, owner: Value, cls: Value = NONE) -> Any:
    function = descriptor if descriptor.pinned else descriptor.field("__func__")
    if not descriptor.pinned and function.cls is not types.FunctionType:
        return None
    return bound(t, function, t.heap.known(owner.cls) if is_none(cls) else cls)


@rule(types.FunctionType.__get__)
def function_get(t: Tracer, function: Object, owner: Value, cls: Value = NONE) -> Value:
    return function if is_none(owner) else bound(t, function, owner)


@rule(_TupleGetter.__get__)
def named_item_get(t: Tracer, descriptor: Object, owner: Value, cls: Value = NONE) -> Any:
    if not isinstance(owner, Sequence):
        return descriptor if is_none(owner) else None
    index = descriptor.real.__reduce__()[1][0]
    t.heap.require_same(descriptor)
    return owner.item(index)


def _is_slot(descriptor: Any) -> bool:
    return type(descriptor) is types.MemberDescriptorType and "__slots__" in vars(
        descriptor.__objclass__
    )


@rule(types.MemberDescriptorType.__get__, types.GetSetDescriptorType.__get__)
def field_get(t: Tracer, descriptor: Object, owner: Any, cls: Value = NONE) -> Value:
    real = descriptor.real
    name, declarer = real.__name__, real.__objclass__
    if is_none(owner):
        return descriptor
    if not issubclass(owner.cls, declarer):
        raise t.error(TypeError)
    if (getter := RULES.get(id(real))) and (found := getter(t, owner)):
        return found
    if name == "__class__":
        return t.heap.known(owner.cls)
    if name == "__dict__" and declarer is not type:
        return _found(t, t.heap.namespace(_object(owner)))
    readable = type(real) is types.MemberDescriptorType or declarer in _READABLE
    readable |= declarer is np.ndarray and name in _ARRAY_ATTRIBUTES
    if _is_slot(real) or name in _object(owner).fields or (owner.source and readable):
        t.heap.journal.note_read(owner, name)
        if not (name == "cell_contents" and owner.field(name) is None):
            return _found(t, owner.field(name, real))
    raise Break(graph_breaks.UNSUPPORTED, f"the attribute {declarer.__name__}.{name}")


@rule(types.MemberDescriptorType.__set__, types.GetSetDescriptorType.__set__)
def field_set(t: Tracer, descriptor: Object, owner: Any, value: Value) -> Value:
    real = descriptor.real
    name, declarer = real.__name__, real.__objclass__
    if (setter := RULES.get(id(real))) and (done := setter(t, owner, value)):
        return done
    copied = owner.cls is types.FunctionType and name in _FUNCTION_METADATA.split()
    unchecked = _is_slot(real) or declarer in (types.CellType, collections.defaultdict)
    if not issubclass(owner.cls, declarer) or not (unchecked or (copied and not owner.source)):
        raise Break(graph_breaks.UNSUPPORTED, f"setting {declarer.__name__}.{name}")
    owner.set_field(name, real, value)
    return NONE


@rule(types.MemberDescriptorType.__delete__)
def field_delete(t: Tracer, descriptor: Object, owner: Object) -> Value | None:
    if not _is_slot(descriptor.real):
        return None
    _found(t, owner.field(descriptor.real.__name__, descriptor.real))
    owner.set_field(descriptor.real.__name__, descriptor.real, None)
    return NONE
