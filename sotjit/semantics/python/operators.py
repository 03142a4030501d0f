"""Traces operators, comparisons, truth tests and subscripts, through their special methods."""

from __future__ import annotations

import operator
from typing import Any

from sotjit.cpython._objects import MISSING
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.graph import sizes
from sotjit.guards.checks import Is
from sotjit.semantics.python import iteration
from sotjit.semantics.python.attributes import call_special, find_attribute
from sotjit.semantics.python.constant_folding import fold
from sotjit.semantics.tracer import Tracer, rule
from sotjit.values.arrays import ExternalArray, ResultArray
from sotjit.values.base import FALSE, NONE, TRUE, Constant, Object, Opaque, Value, boolean
from sotjit.values.containers import Container, Slice
from sotjit.values.deferred import Deferred
from sotjit.values.tensors import ConstantArray, Tensor

BINARY = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod"},
    **{"**": "pow", "@": "matmul", "<<": "lshift", ">>": "rshift"},
    **{"&": "and", "|": "or", "^": "xor"},
}
COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_NEVER_COPIED = (bool, type(None), type(...), type(NotImplemented))
NOT_IMPLEMENTED = Constant(NotImplemented)


def _foldable(left: Value, right: Value) -> bool:
    """Whether an operator on these operands can be constant-folded, as it runs no user code."""
    if isinstance(left, Constant | Deferred) and isinstance(right, Constant | Deferred):
        return True
    if isinstance(left, ConstantArray) or isinstance(right, ConstantArray):
        return all(isinstance(side, Constant | ConstantArray | Container) for side in (left, right))
    return False


def _attempt(t: Tracer, owner: Value, name: str, other: Value) -> Value | None:
    if isinstance(owner, Opaque):
        raise owner.needed
    if isinstance(owner, Constant) and not isinstance(other, Constant):
        # A built-in number or string knows its own kind only, but NumPy's scalars take anything.
        known = issubclass(other.cls, int | float | complex | str | bytes | set | frozenset)
        if not known and (owner.cls.__module__ != "numpy" or isinstance(other, Tensor)):
            return None
    result = call_special(t, owner, name, other)
    return None if result is None or result.real is NotImplemented else result


def _dispatch(t: Tracer, left: Value, right: Value, name: str, mirrored: str) -> Value | None:
    attempts = [(left, name, right), (right, mirrored, left)]
    comparing = name[2:4] in _MIRRORED and len(name) == 6
    if left.cls is right.cls:
        attempts = attempts if comparing else attempts[:1]
    elif type.__subclasscheck__(left.cls, right.cls):
        lookup = t.heap.class_attribute
        if comparing or lookup(right.cls, mirrored) is not lookup(left.cls, mirrored):
            attempts.reverse()
    for owner, method, other in attempts:
        if result := _attempt(t, owner, method, other):
            return result
    return None


def binary(t: Tracer, name: str, left: Value, right: Value, in_place: bool = False) -> Value:
    function = getattr(operator, f"__{name}__")
    if in_place and not isinstance(left, Constant | Deferred):
        if result := _attempt(t, left, f"__i{name}__", right):
            return result
    formats = name == "mod" and left.cls in (str, bytes)
    unites = name == "or" and issubclass(left.cls, type) and left.cls.__or__ is type.__or__
    if formats or unites or _foldable(left, right):
        return fold(t, function, left, right)
    if left.cls in (list, tuple) and not isinstance(right, Constant | Container):
        # Concatenation and repetition come after the other operand's arithmetic.
        if result := _attempt(t, right, f"__r{name}__", left):
            return result
    if result := _dispatch(t, left, right, f"__{name}__", f"__r{name}__"):
        return result
    raise t.error(TypeError)


def compare(t: Tracer, name: str, left: Value, right: Value) -> Value:
    if _foldable(left, right):
        if (
            left.cls is not right.cls
            and type(None) in (left.cls, right.cls)
            and name in ("eq", "ne")
        ):
            if isinstance(left, Constant) and isinstance(right, Constant):
                return boolean(name == "ne")
        return fold(t, getattr(operator, name), left, right)
    if result := _dispatch(t, left, right, f"__{name}__", f"__{_MIRRORED[name]}__"):
        return result
    if name not in ("eq", "ne"):
        raise t.error(TypeError)
    return boolean(identical(t, left, right) == (name == "eq"))


@rule(object.__eq__)
def object_equal(t: Tracer, left: Value, right: Value) -> Value:
    return TRUE if identical(t, left, right) else NOT_IMPLEMENTED


@rule(object.__ne__)
def object_not_equal(t: Tracer, left: Value, right: Value) -> Value:
    result = _attempt(t, left, "__eq__", right)
    return boolean(not truth(t, result)) if result else NOT_IMPLEMENTED


@rule(*(vars(object)[f"__{name}__"] for name in ("lt", "le", "gt", "ge")))
def object_order(t: Tracer, left: Value, right: Value) -> Value:
    return NOT_IMPLEMENTED


def unary(t: Tracer, name: str, value: Value) -> Value:
    if isinstance(value, Constant | ConstantArray | Deferred):
        return fold(t, getattr(operator, name), value)
    return required(t, call_special(t, value, f"__{name}__"))


def required(t: Tracer, result: Value | None) -> Value:
    """Return a special method's result, or raise the program's TypeError if there was no method."""
    if result is None:
        raise t.error(TypeError)
    return result


def identical(t: Tracer, left: Value, right: Value) -> bool:
    if left is right:
        return True
    if left.cls is not right.cls:
        return False
    if isinstance(left, Object) and isinstance(right, Object):
        left.require_identity()
        right.require_identity()
    if left.source and right.source and not (left.pinned and right.pinned):
        same = left.real is right.real
        first, second = sorted((left.source, right.source), key=lambda source: source.trusted)
        t.heap.guards.require(Is(first, second, same))
        return same
    if isinstance(left, Constant) and isinstance(right, Constant):
        first, second = left.python(), right.python()
        if left.cls not in _NEVER_COPIED and not hasattr(left.cls, "__members__"):
            t.heap.forbid_summaries()
            if first is not second and first == second:
                name = left.cls.__name__
                raise Break(graph_breaks.UNSUPPORTED, f"`is` between two equal {name} values")
        if first is second and left.source and left.cls is not bool:
            t.heap.guards.require(Is(left.source, first))
        return first is second
    if isinstance(left, Opaque) or isinstance(right, Opaque):
        raise Break(graph_breaks.UNSUPPORTED, f"`is` on this {left.cls.__name__}")
    if left.cls is tuple and not (left.items or right.items):  # type: ignore[attr-defined]
        return True
    return left.real is right.real is not MISSING


def equal(t: Tracer, left: Value, right: Value) -> bool:
    """Trace `left is right or left == right`, which is how containers compare their items."""
    if isinstance(left, Constant) and isinstance(right, Constant) and left.cls is not float:
        return left is right or truth(t, compare(t, "eq", left, right))
    if left.cls is right.cls is float:
        return truth(t, compare(t, "eq", left, right)) or identical(t, left, right)
    return identical(t, left, right) or truth(t, compare(t, "eq", left, right))


def truth(t: Tracer, value: Value) -> bool:
    if value is TRUE or value is FALSE or value is NONE:
        return value is TRUE
    if isinstance(value, Constant):
        if value.pending and value.sym is not None:
            number = value.sym if value.cls is bool else sizes.apply("ne", value.sym, 0)
            return t.heap.shapes.decide(number)
        if value.pending and value.cls is not bool:
            return value.guarded_truth()
        return bool(value.python())
    if isinstance(value, Opaque):
        return bool(value.truth or value.python())
    if result := call_special(t, value, "__bool__"):
        if result.cls is not bool:
            raise t.error(TypeError)
        return truth(t, result)
    return not t.heap.classes.lookup(value.cls, "__len__") or truth(t, length(t, value))


@rule(len)
def length(t: Tracer, value: Value) -> Value:
    if isinstance(value, Constant):
        return fold(t, len, value)
    if isinstance(value, ExternalArray | ResultArray) and value.sizes and None not in value.sizes:
        return t.heap.number(value.sizes[0])
    result = required(t, call_special(t, value, "__len__"))
    built_in = t.heap.classes.lookup(value.cls, "__len__").cls is not type(length)  # type: ignore[union-attr]
    if not built_in and (result.cls is not int or truth(t, compare(t, "lt", result, Constant(0)))):
        raise Break(graph_breaks.UNSUPPORTED, "a length that is no natural number")
    return result


@rule(operator.index)
def index(t: Tracer, value: Value) -> Value:
    if value.cls is int:
        return value
    if isinstance(value, Constant):
        return fold(t, operator.index, value)
    result = required(t, call_special(t, value, "__index__"))
    if result.cls is not int:
        raise Break(graph_breaks.UNSUPPORTED, "an index that is no int")
    return result


@rule(operator.getitem)
def get_item(t: Tracer, container: Value, key: Value) -> Value:
    if isinstance(container, Constant):
        return fold(t, operator.getitem, container, key)
    if result := call_special(t, container, "__getitem__", key):
        return result
    generic = issubclass(container.cls, type) and find_attribute(t, container, "__class_getitem__")
    if not generic:
        raise Break(graph_breaks.RAISES, "TypeError")
    return t.call(generic, key)


@rule(operator.setitem)
def set_item(t: Tracer, container: Value, key: Value, value: Value) -> Value:
    required(t, call_special(t, container, "__setitem__", key, value))
    return NONE


@rule(operator.delitem)
def delete_item(t: Tracer, container: Value, key: Value) -> Value:
    required(t, call_special(t, container, "__delitem__", key))
    return NONE


def contains(t: Tracer, container: Value, item: Value) -> bool:
    if isinstance(container, Constant):
        if container.cls is frozenset and not isinstance(item, Constant):
            return item.key() in container.python()
        return truth(t, fold(t, operator.contains, container, item))
    if result := call_special(t, container, "__contains__", item):
        return truth(t, result)
    return any(equal(t, member, item) for member in iteration.iterate(t, container))


def make_slice(t: Tracer, start: Value, stop: Value, step: Value = NONE) -> Object:
    return Slice(t.heap, slice, start=start, stop=stop, step=step)


def _register_operator_module() -> None:
    def by_name(function: Any, name: str, **options: bool) -> Any:
        return lambda t, /, *operands: function(t, name, *operands, **options)

    for name in BINARY.values():
        rule(getattr(operator, f"__{name}__"))(by_name(binary, name))
        rule(getattr(operator, f"__i{name}__"))(by_name(binary, name, in_place=True))
    for name in COMPARISONS.values():
        rule(getattr(operator, name))(by_name(compare, name))
    for name in ("neg", "pos", "invert", "abs"):
        rule(getattr(operator, name))(by_name(unary, name))
    rule(pow)(lambda t, base, exp: binary(t, "pow", base, exp))
    rule(abs)(by_name(unary, "abs"))
    rule(operator.truth, bool)(lambda t, value=FALSE: boolean(truth(t, value)))
    rule(operator.not_)(lambda t, value: boolean(not truth(t, value)))
    rule(operator.is_)(lambda t, left, right: boolean(identical(t, left, right)))
    rule(operator.is_not)(lambda t, left, right: boolean(not identical(t, left, right)))
    rule(operator.contains)(lambda t, container, item: boolean(contains(t, container, item)))


_register_operator_module()
