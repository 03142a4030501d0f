"""Rules for creating instances, and for `type`, `super`, `isinstance` and `issubclass`."""

from __future__ import annotations

import abc
import collections
import functools
import types
import typing
from typing import Any

import numpy as np

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.guards.checks import Claim, Equals
from sotjit.guards.sources import Call, Indirect
from sotjit.semantics.python import attributes
from sotjit.semantics.tracer import Tracer, rule
from sotjit.values.base import NONE, Constant, Object, Value, boolean, is_none
from sotjit.values.containers import Sequence

_CONTAINERS = (list, dict, set, collections.deque, types.SimpleNamespace)


@rule(type.__call__)
def construct(t: Tracer, cls: Object, /, *args: Value, **kwargs: Value) -> Value:
    new = attributes.class_get(t, cls, Constant("__new__"))
    try:
        instance = t.call(new, cls, *args, **kwargs)
    except Break as error:
        if new.cls is types.BuiltinFunctionType and error.reason is graph_breaks.CALL:
            raise Break(graph_breaks.CALL, f"creating a {cls.real.__name__}") from None
        raise
    if type.__subclasscheck__(cls.real, instance.cls):
        init = t.heap.classes.lookup(instance.cls, "__init__")
        assert init
        if init.real is object.__init__:
            if (args or kwargs) and new.real is object.__new__:
                raise t.error(TypeError)
        elif not is_none(t.call(attributes.bind(t, init, instance), *args, **kwargs)):
            raise t.error(TypeError)
    return instance


def allocate(t: Tracer, base: Any, cls: Value) -> Object:
    """A new, uninitialised virtual instance, as `base.__new__(cls)` makes it."""
    if not isinstance(cls.real, type):
        raise t.error(TypeError)
    if t.heap.classes.lookup(cls.real, "__del__"):
        raise Break(graph_breaks.UNSUPPORTED, "creating an object that has __del__")
    try:
        base.__new__(cls.real)
    except TypeError:
        raise t.error(TypeError) from None
    instance = t.heap.blank(cls.real)
    if type(instance) is Object:
        instance.constructor = ("{}.__new__({})", base, cls.real)
    return instance


@rule(object.__new__)
def new_object(t: Tracer, cls: Value, /, *args: Value, **kwargs: Value) -> Value:
    if (args or kwargs) and t.heap.class_attribute(cls.real, "__new__") is not object.__new__:
        raise t.error(TypeError)
    return allocate(t, object, cls)


def _new_container(base: Any, t: Tracer, cls: Value, /, *args: Value, **kwargs: Value) -> Value:
    instance = allocate(t, base, cls)
    if isinstance(instance, Sequence) and instance.base is collections.deque:
        instance.known = collections.deque()
    return instance


for _container in _CONTAINERS:
    rule(_container.__new__)(functools.partial(_new_container, _container))


def _new_scalar(base: Any, t: Tracer, cls: Value, value: Value, /) -> Value | None:
    if value.cls is not base:
        return None
    instance = allocate(t, base, cls)
    instance.fields["scalar value"] = value
    instance.constructor = ("{}.__new__({}, {})", base, cls.real, "scalar value")
    return instance


_SCALARS = {str: str.__str__, int: int.__int__, float: float.__float__}
for _base in _SCALARS:
    rule(_base.__new__)(functools.partial(_new_scalar, _base))


def plain_scalar(t: Tracer, value: Value, base: type) -> Value:
    """The plain str, int or float inside an instance of a subclass. Other values pass through."""
    if base not in _SCALARS or not isinstance(value, Object) or value.pinned:
        return value
    if value.source and "scalar value" not in value.fields:
        source = Indirect(value.source, _SCALARS[base], (value.source,))
        value.fields["scalar value"] = t.heap.wrap(source, _SCALARS[base](value.real))
    return value.field("scalar value")


@rule(object.__init__)
def init_object(t: Tracer, instance: Value) -> Value:
    return NONE


@rule(types.SimpleNamespace.__init__)
def init_namespace(t: Tracer, instance: Object, /, **kwargs: Value) -> Value:
    namespace = t.heap.namespace(instance)
    assert namespace
    for name, value in kwargs.items():
        namespace.store(Constant(name), value)
    return NONE


@rule(type)
def type_of(t: Tracer, value: Value) -> Value:
    return t.heap.known(value.cls)


@rule(super)
def make_super(t: Tracer, *args: Value) -> Value | None:
    if len(args) not in (0, 2):
        return None
    cls, owner = args or t.super_arguments()
    for start in (owner.real, owner.cls):
        if issubclass(type(start), type) and issubclass(cls.cls, type):
            if type.__subclasscheck__(cls.real, start):
                proxy = Object(t.heap, super, __thisclass__=cls, __self__=owner)
                proxy.fields["__self_class__"] = t.heap.known(start)
                names = "__thisclass__", "__self__", "__self_class__"
                proxy.constructor = ("super({}, {})", *names)
                return proxy
    return None


@rule(types.MethodType)
def make_method(t: Tracer, function: Value, owner: Value) -> Value | None:
    if is_none(owner) or not t.heap.classes.lookup(function.cls, "__call__") or function.pinned:
        return None
    return attributes.bound(t, function, owner)


@rule(functools.partial)
def make_partial(t: Tracer, function: Value, /, *args: Value, **kwargs: Value) -> Value | None:
    if not t.heap.classes.lookup(function.cls, "__call__") or function.cls is functools.partial:
        return None
    stored = {"args": Sequence(t.heap, tuple, args), "keywords": t.heap.mapping(kwargs)}
    partial = Object(t.heap, functools.partial, func=function, **stored)
    partial.constructor = ("{}({}, *{}, **{})", functools.partial, "func", "args", "keywords")
    return partial


def _alternatives(t: Tracer, classes: Value) -> list[Value] | None:
    """The members of a tuple or union of classes, or None if `classes` is neither."""
    if isinstance(classes, Sequence) and classes.base is tuple:
        return classes.forced()
    if classes.cls is types.UnionType or classes.cls is type(typing.Optional[int]):  # noqa: UP045
        if classes.source:
            t.heap.guards.require(Equals(classes.source, classes.real))
        return [t.heap.known(member) for member in classes.real.__args__]
    return None


def _check(t: Tracer, method: str, value: Value, classes: Value) -> bool:
    if (members := _alternatives(t, classes)) is not None:
        return any(_check(t, method, value, member) for member in members)
    if method == "__instancecheck__" and classes.real is value.cls:
        return True
    answer = attributes.call_special(t, classes, method, value)
    if answer is None or not isinstance(answer, Constant):
        raise Break(graph_breaks.UNSUPPORTED, f"this {method}")
    return bool(answer.python())


@rule(isinstance)
def is_instance(t: Tracer, value: Value, classes: Value) -> Value:
    return boolean(_check(t, "__instancecheck__", value, classes))


@rule(issubclass)
def is_subclass(t: Tracer, cls: Value, classes: Value) -> Value:
    return boolean(_check(t, "__subclasscheck__", cls, classes))


def _claimed_class(t: Tracer, value: Value) -> Any:
    """The class that an object's `__class__` reports, which for a proxy is not its type."""
    if not isinstance(value, Object):
        return value.cls
    if t.heap.class_attribute(value.cls, "__class__") is vars(object)["__class__"]:
        return value.cls
    claimed = attributes.find_attribute(t, value, "__class__")
    return claimed.real if claimed and issubclass(claimed.cls, type) else value.cls


@rule(vars(type)["__instancecheck__"])
def instance_check(t: Tracer, cls: Value, value: Value) -> Value:
    return boolean(_derives(t, value.cls, cls) or _derives(t, _claimed_class(t, value), cls))


def _derives(t: Tracer, derived: type, cls: Value) -> bool:
    return any(base is cls.real for base in t.heap.classes.mro(derived))


@rule(vars(type)["__subclasscheck__"])
def subclass_check(t: Tracer, cls: Value, other: Value) -> Value | None:
    if not issubclass(other.cls, type):
        return None
    return boolean(_derives(t, other.real, cls))


def _of_dtype_classes(method: str) -> list[Any]:
    """The `method` of NumPy's dtype metaclass in a list, which is empty before NumPy 2.6."""
    return [member for name, member in vars(type(np.dtype)).items() if name == method]


@rule(*_of_dtype_classes("__instancecheck__"))
def dtype_instance_check(t: Tracer, cls: Value, value: Value) -> Value:
    return boolean(issubclass(value.cls, cls.real))


@rule(*_of_dtype_classes("__subclasscheck__"))
def dtype_subclass_check(t: Tracer, cls: Value, other: Value) -> Value | None:
    return boolean(issubclass(other.real, cls.real)) if issubclass(other.cls, type) else None


@rule(abc.ABCMeta.__instancecheck__)
def abstract_instance_check(t: Tracer, cls: Value, value: Value) -> Value:
    candidates = {id(c): c for c in (value.cls, _claimed_class(t, value))}.values()
    return boolean(any(is_subclass(t, t.heap.known(c), cls).python() for c in candidates))


@rule(abc.ABCMeta.__subclasscheck__)
def abstract_subclass_check(t: Tracer, cls: Value, other: Value) -> Value | None:
    if not issubclass(other.cls, type):
        return None
    key = id(cls.real), id(other.real)
    if key not in t.heap.state_reads:
        answer = abc.ABCMeta.__subclasscheck__(cls.real, other.real)
        # A class may be registered later, but never unregistered.
        if not answer and id(other.real) not in t.heap.guards.trace_local:
            test = Call(issubclass, (other.real, cls.real))
            t.heap.guards.require(Claim(other.real, "is no subclass of", test, False, (cls.real,)))
        t.heap.state_reads[key] = boolean(answer)
    return t.heap.state_reads[key]
