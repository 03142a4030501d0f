"""Small NumPy arrays of numbers that vary between calls, such as `np.array(x.shape) // 2`.

The fragment repeats the NumPy call before its graph. A guard fixes the result's shape and dtype,
and each element is a symbol.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from sotjit.graph.constant_propagation import MAX_FORMULA
from sotjit.guards.checks import Equals, HasType
from sotjit.guards.sources import Attribute, Call, Source
from sotjit.semantics.tracer import Tracer
from sotjit.values.base import Constant, Value
from sotjit.values.containers import Sequence
from sotjit.values.tensors import ConstantArray

_DTYPES = [np.dtype(name) for name in ("int32", "int64", "float64", "bool")]
_LAYOUT = "shape", "ndim", "size", "dtype"
_INDEXING = operator.getitem, np.ndarray.__getitem__


def is_supported(array: np.ndarray) -> bool:
    return array.ndim <= 1 and 0 < array.size <= MAX_FORMULA and array.dtype in _DTYPES


def gives_array(function: Any, args: tuple[Value, ...], result: object) -> bool:
    """Whether a call's result can be such an array. That of `np.zeros(n)` has no fixed shape."""
    function = function.func if isinstance(function, functools.partial) else function
    is_derived = _converts(function) or any(isinstance(arg, ConstantArray) for arg in args)
    return type(result) is np.ndarray and is_derived and is_supported(result)


def _converts(function: Any) -> bool:
    return function is np.array or function is np.asarray


def read(t: Tracer, function: Any, args: tuple[Value, ...]) -> Value | None:
    """The result of a call that only reads an array's layout or its elements, or else None."""
    array = args[0]
    if not (isinstance(array, ConstantArray) and array.formula is not None):
        return None
    if function is np.ndarray.__len__ and array.contents.ndim:
        return Constant(len(array.contents))
    if function is getattr and (name := args[1].python()) in _LAYOUT:
        return t.heap.made(getattr(array.contents, name))
    if array.contents.dtype.kind != "i" or array.contents.ndim != 1:
        return None
    if function is np.ndarray.tolist and len(args) == 1:
        return Sequence(t.heap, list, map(t.heap.number, array.formula))
    if any(function is each for each in _INDEXING) and len(args) == 2 and args[1].cls is int:
        count = len(array.contents)
        return array.rows()[at] if -count <= (at := args[1].python()) < count else None
    return None


def array_from(
    t: Tracer, source: Source, real: np.ndarray, function: Any, args: tuple[Value, ...]
) -> Value:
    """The symbolic value of the array `real`, which `source` computes as `function(*args)`."""
    heap = t.heap
    heap.forbid_summaries()
    heap.guards.require(HasType(source, np.ndarray))
    heap.guards.require(Equals(Attribute(source, "dtype"), real.dtype))
    heap.guards.require(Equals(Attribute(source, "shape"), real.shape))
    array = heap.made(real)
    assert isinstance(array, ConstantArray)
    if real.dtype == bool:  # These mostly go to a branch.
        heap.guards.require(Equals(Call(np.ndarray.tobytes, (source,)), real.tobytes()))
        return array
    numbers = _given_ints(function, args) if real.dtype == np.int64 else None
    if numbers is None:
        items = [Call(np.ndarray.item, (source, at)) for at in range(real.size)]
        numbers = [heap.shapes.new_symbol(item, real.item(at)) for at, item in enumerate(items)]
    array.formula = np.array(numbers, object).reshape(real.shape)
    return array


def _given_ints(function: Any, args: tuple[Value, ...]) -> list[Any] | None:
    """The elements, if the call only converts a sequence of ints to an array."""
    if _converts(function) and isinstance(args[0], Sequence):
        items = args[0].forced()
        ints = [item for item in items if isinstance(item, Constant) and item.cls is int]
        return [item.number() for item in ints] if len(ints) == len(items) else None
    return None
