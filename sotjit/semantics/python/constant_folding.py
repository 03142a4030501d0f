"""Constant folding: runs pure functions while tracing, or at each call if an argument varies."""

from __future__ import annotations

import builtins
import cmath
import functools
import math
import operator
import os
import re
import types
from collections.abc import Callable
from typing import Any, TypeGuard

import numpy as np
import paddle

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.graph import sizes
from sotjit.graph.ir import leaves
from sotjit.guards.source_names import describe
from sotjit.guards.sources import Call, Collection, Name
from sotjit.paddle_compat import versions
from sotjit.paddle_compat.framework import is_grad_enabled
from sotjit.semantics.python import symbolic_arrays
from sotjit.semantics.python.deferred_calls import defer
from sotjit.semantics.tracer import Tracer
from sotjit.values.base import Constant, Value
from sotjit.values.containers import Sequence, Slice
from sotjit.values.deferred import DeferredSize, deferred_in
from sotjit.values.immutables import is_constant
from sotjit.values.tensors import ConstantArray

_BUILTINS = "bin bytes chr complex divmod frozenset hex oct ord pow range ascii"
_NUMPY = """all allclose any append arange argmax argmin argsort around array array_equal asarray
    bool_ clip concatenate cumprod cumsum diff dot dtype expand_dims eye finfo flip float16 float32
    float64 full hstack iinfo int8 int16 int32 int64 iscomplexobj isclose isscalar issubdtype
    linspace logspace max mean meshgrid min ndim ones ones_like outer prod repeat reshape round
    shape size sort squeeze stack std sum tile transpose tril triu uint8 unique vstack where zeros
    zeros_like"""
_ARRAY_METHODS = """all any astype clip copy cumsum flatten item max mean min prod ravel repeat
    reshape round squeeze sum tolist transpose __getitem__ __len__ __bool__ __int__ __float__
    __index__ __neg__ __abs__ __invert__"""
_PURE = [
    *(getattr(builtins, name) for name in _BUILTINS.split()),
    *(getattr(np, name) for name in _NUMPY.split()),
    *(vars(np.ndarray)[name] for name in _ARRAY_METHODS.split()),
    *(f for module in (math, cmath) for f in vars(module).values() if type(f) is type(len)),
    *(re.compile, re.escape, re.findall, re.split, re.sub, paddle.finfo, paddle.iinfo),
    *(str.maketrans, float.fromhex),
]
_ERRORS = (ArithmeticError, LookupError, TypeError, ValueError, AttributeError, re.error, Warning)
_PURE_IDS = set(map(id, _PURE))
_SETTINGS = {  # The readings of state that the user chooses, by their public names.
    id(is_grad_enabled): "paddle.is_grad_enabled",
    id(paddle.get_default_dtype): "paddle.get_default_dtype",
    id(paddle.get_device): "paddle.get_device",
    id(os.getenv): "os.getenv",
}
_EXACT_ON_INTS = {
    sizes.OPERATIONS[name][0]: name
    for name in ("add", "sub", "mul", "neg", "floordiv", "mod", "min", "max", *sizes.COMPARISONS)
}
_SAME_FOR_ALL_INTS = (
    *(getattr(module, name) for module in (math, np) for name in ("isfinite", "isinf", "isnan")),
    np.isscalar,
)


def is_pure(function: Any, args: list[Value]) -> bool:
    """Whether calling the real `function` on `args` has no side effects, so it can be folded."""
    if id(function) in _PURE_IDS:
        return True
    if type(function) is np.ufunc:
        return len(args) == function.nin
    if not args or not (isinstance(args[0], Constant) or args[0].pinned):
        return False
    # A method of an immutable type, perhaps inherited by an enumeration.
    bases = args[0].cls.__mro__ if isinstance(args[0], Constant) else (int, str, float)
    name = getattr(function, "__name__", "")
    return any(vars(base).get(name) is function for base in bases) and "set" not in name


def fold(t: Tracer, function: Callable[..., Any], /, *args: Value, **kwargs: Value) -> Value:
    """Trace a pure function by calling it on constants. Any other argument breaks the graph."""
    if "out" in kwargs:
        raise Break(graph_breaks.NUMPY, "out=")
    if t.heap.shapes.data_sizes and any(map(_depends_on_data, args)):
        if not kwargs and (number := _of_data_sizes(t, function, args)):
            return number
        args = tuple(DeferredSize(x) if _is_data_size(x) else x for x in args)
    if any(deferred_in([*args, *kwargs.values()])):
        return defer(t, function, args, kwargs)
    if any(map(_varies, args)) and (whole := _with_keywords(function, kwargs)):
        if symbolic := _fold_symbolically(t, whole, args):
            return symbolic
    reals = [_real(arg) for arg in args]
    keywords = {name: _real(arg) for name, arg in kwargs.items()}
    try:
        with np.errstate(all="raise", under="ignore"):
            result = function(*reals, **keywords)
    except FloatingPointError:
        raise Break(graph_breaks.UNSUPPORTED, "arithmetic that NumPy warns about") from None
    except _ERRORS as error:
        if any(type(real) is np.ndarray for real in reals):  # It may have wanted to write.
            raise Break(graph_breaks.NUMPY, "call") from None
        raise t.error(type(error)) from None
    if type(result) is str and any(
        isinstance(x, np.ndarray | np.generic) for x in leaves((reals, keywords))
    ):
        read_now(t, _print_options).python()
    for arg, real in zip(args, reals):
        if result is real and isinstance(arg, ConstantArray):
            return arg
    return t.heap.made(result)


def _with_keywords(function: Any, kwargs: dict[str, Value]) -> Any:
    """The function with these keywords bound, or None if that would not keep a call symbolic."""
    if not kwargs:
        return function
    if kwargs.keys() != {"dtype"} or type(function) is types.FunctionType:
        return None
    return functools.partial(function, dtype=kwargs["dtype"].python())


def _is_data_size(value: Value) -> TypeGuard[Constant]:
    return isinstance(value, Constant) and value.depends_on_data


def _depends_on_data(value: Any) -> bool:
    return any(map(_is_data_size, value.forced() if _is_plain_sequence(value) else [value]))


def _of_data_sizes(t: Tracer, function: Any, args: Any) -> Value | None:
    """Arithmetic on numbers that depend on data sizes, as an expression that ops can take."""
    if function is math.prod and len(args) == 1 and _is_plain_sequence(args[0]):
        return functools.reduce(functools.partial(fold, t, operator.mul), args[0].forced())
    if not all(isinstance(x, Constant) and x.cls in (int, float) for x in args):
        return None
    if len(args) == 1 and function is not operator.neg:
        return _of_one_data_size(t, function, args[0])
    if function is operator.pow and args[0].cls is int and args[1].cls is float:
        base, exponent = args[0].number(), args[1].python()
        is_real = abs(exponent) <= 4 and t.heap.shapes.holds("gt", base, 0)
        return t.heap.number(sizes.apply("pow", base, exponent)) if is_real else None
    name = "truediv" if function is operator.truediv else _EXACT_ON_INTS.get(function)
    is_mixed = name in ("min", "max") and args[0].cls is not args[-1].cls
    if not name or is_mixed or len(args) != (1 if name == "neg" else 2):
        return None
    numbers = [arg.number() for arg in args]
    if name in ("truediv", "floordiv", "mod") and not t.heap.shapes.holds("ne", numbers[1], 0):
        raise t.error(ZeroDivisionError)
    return t.heap.number(sizes.apply(name, *numbers))


def _of_one_data_size(t: Tracer, function: Any, value: Constant) -> Value | None:
    number = value.number()
    if function is value.cls:
        return value
    if function is int:
        return t.heap.number(sizes.apply("int", number))
    if value.cls is not int:
        return None
    if function is float:
        return t.heap.number(sizes.apply("mul", number, 1.0))
    if function is math.sqrt and t.heap.shapes.holds("ge", number, 0):
        return t.heap.number(sizes.apply("sqrt", number))
    return t.heap.made(function(value.real)) if function in _SAME_FOR_ALL_INTS else None


def _print_options() -> str:
    return repr(np.get_printoptions())


def _real(value: Value) -> Any:
    if isinstance(value, Slice):
        return value.converted(lambda end: end.python())
    if isinstance(value, Sequence) and value.cls is tuple:
        return tuple(map(_real, value.forced()))
    return value.python()


def _is_plain_sequence(value: Value) -> bool:
    return isinstance(value, Sequence) and value.cls in (tuple, list, versions.Size)


def _varies(value: Any) -> bool:
    if _is_plain_sequence(value):
        return any(isinstance(item, Constant) and item.varies() for item in value.forced())
    if isinstance(value, ConstantArray):
        return symbolic_arrays.is_supported(value.contents) and value.varies()
    return isinstance(value, Constant) and value.varies()


def _part_and_hint(value: Any) -> tuple[Any, Any]:
    if isinstance(value, ConstantArray) and symbolic_arrays.is_supported(value.contents):
        return value.part(), value.contents
    if isinstance(value, Constant):
        return value.part(), value.real
    if _varies(value):
        parts, hints = zip(*map(_part_and_hint, value.forced()))
        return Collection(value.cls, parts), value.cls(hints)
    real = _real(value)
    return real, real


def _fold_symbolically(t: Tracer, function: Any, args: tuple[Any, ...]) -> Value | None:
    """A pure function's result as an expression of arguments that vary between calls.

    The result is None if the arguments have to be specialised instead.
    """
    name = _EXACT_ON_INTS.get(function) if type(function) is types.BuiltinFunctionType else None
    if name and len(args) <= 2 and all(isinstance(a, Constant) and a.cls is int for a in args):
        numbers = [arg.number() for arg in args]
        if function not in (operator.floordiv, operator.mod) or t.heap.shapes.decide(
            sizes.apply("ne", numbers[1], 0)
        ):
            result = sizes.apply(name, *numbers)
            if len(repr(result)) < 200:
                return t.heap.number(result)
    if found := symbolic_arrays.read(t, function, args):
        return found
    parts, hints = zip(*map(_part_and_hint, args))
    try:
        with np.errstate(all="raise", under="ignore"):
            real = function(*hints)
    except _ERRORS:
        return None
    is_array = symbolic_arrays.gives_array(function, args, real)
    if type(function) is types.FunctionType or not (is_array or is_constant(real)):
        return None
    if any(type(part) is np.ndarray for part in leaves(parts)):
        return None
    if is_array and (same := [arg for arg, hint in zip(args, hints) if real is hint]):
        return same[0]
    source = Call(function, parts)
    source.label = t.heap.guards.name(source)  # Naming a later result then walks no long chain.
    if is_array:
        return symbolic_arrays.array_from(t, source, real, function, args)
    value = t.heap.wrap(source, real)
    assert isinstance(value, Constant)
    value.computed = True
    return value


def read_now(t: Tracer, function: Callable[..., Any], *args: Any) -> Value:
    """Call a function that reads process or thread state, and return its result as a value.

    The call is the value's source, so guards repeat it. It is made once in a trace.
    """
    key = id(function), args
    if key not in t.heap.state_reads:
        callee = _SETTINGS.get(id(function)) or getattr(function, "__name__", "state")
        text = f"{callee}({', '.join(map(describe, args))})"
        source = Call(function, args, label=Name(text, internal=id(function) not in _SETTINGS))
        t.heap.state_reads[key] = t.heap.wrap(source, function(*args))
    return t.heap.state_reads[key]
