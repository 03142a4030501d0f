"""Rules that convert between tensors and other data: `paddle.to_tensor` and `Tensor.numpy`."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.graph.dtypes import STORED
from sotjit.graph.ops.shape_env import MAX_RANK
from sotjit.graph.sizes import Sym, hint, product
from sotjit.guards.sources import Collection, Indirect, Item, Name
from sotjit.paddle_compat import framework, traced
from sotjit.paddle_compat.ops import c_ops
from sotjit.semantics.paddle.item_rules import deferred_item
from sotjit.semantics.paddle.tensor_members import MEMBERS, set_stop_gradient
from sotjit.semantics.paddle.tensor_rules import known_data
from sotjit.semantics.python import operators, symbolic_arrays
from sotjit.semantics.python.constant_folding import fold, read_now
from sotjit.semantics.tracer import Tracer, rule
from sotjit.values.arrays import ExternalArray, ResultArray
from sotjit.values.base import FALSE, NONE, TRUE, Constant, Value, boolean, is_none
from sotjit.values.containers import Sequence, Slice
from sotjit.values.tensors import ConstantArray, Tensor

_TO_TENSOR = paddle.to_tensor
_BASIC_INDICES = int, type(None), type(...)
_NUMPY_DTYPES = [np.dtype(name) for name in STORED if name != "bfloat16"]


def to_tensor(
    data: Any, dtype: Any = None, place: Any = None, stop_gradient: bool = True
) -> paddle.Tensor:
    return _TO_TENSOR(data, dtype, place, stop_gradient)


def _is_literal(value: Value) -> bool:
    if isinstance(value, Sequence):
        return all(map(_is_literal, value.forced()))
    return isinstance(value, Constant | ConstantArray)


@rule(paddle.to_tensor)
def new_tensor(
    t: Tracer, data: Value, dtype: Value = NONE, place: Value = NONE, stop_gradient: Value = TRUE
) -> Value | None:
    if isinstance(data, Tensor):
        return None
    if isinstance(data, ExternalArray):
        return _from_array(t, data, dtype, place, stop_gradient)
    if isinstance(data, ConstantArray) and data.varies() and is_none(dtype):
        if listed := symbolic_arrays.read(t, np.ndarray.tolist, (data,)):
            dtype, data = Constant(data.contents.dtype.name), listed
    if not _is_literal(data):
        raise Break(graph_breaks.TO_TENSOR)
    for function in (paddle.get_default_dtype, framework.current_place):
        read_now(t, function).python()
    return t.recorder.record(to_tensor, (data, dtype, place, stop_gradient), {})


@rule(traced.new_tensor)
def new_tensor_by_another_name(
    t: Tracer,
    data: Value,
    dtype: Value = NONE,
    device: Value = NONE,
    requires_grad: Value = FALSE,
    pin_memory: Value = FALSE,
) -> Value | None:
    if operators.truth(t, pin_memory):
        return None
    place = t.call(t.heap.known(framework.parse_place), device)
    return new_tensor(t, data, dtype, place, boolean(not operators.truth(t, requires_grad)))


def _from_array(
    t: Tracer, array: ExternalArray, dtype: Value, place: Value, stop_gradient: Value
) -> Value:
    heap, own = t.heap, array.dtype()
    where = read_now(t, framework.current_place) if is_none(place) else place
    try:
        wanted = framework.numpy_name(dtype.python()) if dtype.python() else own
    except (TypeError, ValueError):
        raise Break(graph_breaks.RAISES, "to_tensor's error") from None
    is_bfloat16 = wanted == "uint16"  # Paddle casts to it, and NumPy to the others.
    given = own if is_bfloat16 else wanted
    is_usual = own in _NUMPY_DTYPES and given in _NUMPY_DTYPES and len(array.sizes) <= MAX_RANK
    if not is_usual or str(where.python()) not in ("cpu", "Place(cpu)") or heap.shape_of:
        raise Break(graph_breaks.UNSUPPORTED, "to_tensor with this dtype, rank or place")
    if any(heap.builder.alias_sets[var].is_written for var in heap.inputs):
        raise Break(graph_breaks.UNSUPPORTED, "to_tensor after a write that the array might share")
    _count(t, array)
    tensor = t.recorder.record(c_ops.assign, (array.as_input(np.dtype(given)),), {})
    if is_bfloat16:
        tensor = t.recorder.record(c_ops.cast, (tensor, Constant(paddle.bfloat16)), {})
    if not operators.truth(t, stop_gradient):
        t.recorder.record(set_stop_gradient, (tensor, FALSE), {})
    return tensor


def _count(t: Tracer, array: Value) -> None:
    """Count an array that enters or leaves the graph, and break the graph if there are too many.

    A graph holds the tensors for all its arrays at once, where eager may hold one at a time.
    """
    t.heap.forbid_summaries()
    t.heap.arrays.add(array)
    if len(t.heap.arrays) > graph_breaks.MAX_ARRAYS:
        raise Break(graph_breaks.MANY_ARRAYS)


@rule(MEMBERS["numpy"])
def to_numpy(t: Tracer, tensor: Tensor, *copy: Value) -> Value:
    if tensor.constant or copy:
        data = known_data(t, tensor, graph_breaks.TENSOR_VALUE, "numpy()")
        real = np.array(np.frompyfunc(hint, 1, 1)(data), tensor.var.meta.dtype)
        return ConstantArray(
            t.heap, real, data if any(isinstance(n, Sym) for n in data.flat) else None
        )
    _count(t, array := ResultArray(tensor))
    if array.read.is_of_input:
        t.heap.journal.append(("{}", (array,)))
    return array


def _element(t: Tracer, array: ResultArray) -> Value:
    """The one element of a `numpy()` result, as a deferred value."""
    if array.read.may_be_overwritten() or (array.read.is_of_input and _has_later_effects(t, array)):
        raise array.needed
    try:
        item = deferred_item(t, array.read.tensor, "numpy()")
    except Break as error:
        raise (error if error.origin else array.needed) from None
    item.needed = array.needed
    return item


def _has_later_effects(t: Tracer, array: ResultArray) -> bool:
    return not any(part is array for part in t.heap.journal[-1][1])


@rule(np.ndarray.item)
def array_item(t: Tracer, array: Value) -> Value | None:
    return _element(t, array) if isinstance(array, ResultArray) else None


@rule(np.ndarray.__float__)
def array_float(t: Tracer, array: Value) -> Value | None:
    if not isinstance(array, ResultArray) or array.sizes:
        return None
    return fold(t, float, _element(t, array))


@rule(np.ndarray.__getitem__)
def array_view(t: Tracer, array: Value, index: Value) -> Value | None:
    """Trace basic indexing of an array from outside. The fragment takes the view before its graph.

    That is as good as later, since any write to an array breaks the graph.
    """
    if not isinstance(array, ExternalArray):
        return None
    is_tuple = isinstance(index, Sequence) and index.cls is tuple
    parts = index.forced() if isinstance(index, Sequence) and is_tuple else [index]
    bounds: list[list[Any]] = [
        [part.field(name) for name in ("start", "stop", "step")]
        if isinstance(part, Slice)
        else [part]
        for part in parts
    ]
    if not all(
        isinstance(x, Constant) and x.cls in _BASIC_INDICES for each in bounds for x in each
    ):
        return None
    real = _view(array.real, *(tuple(x.real for x in each) for each in bounds))
    if real is None:
        return None
    t.heap.forbid_summaries()
    operands = [Collection(tuple, tuple(x.part() for x in each)) for each in bounds]
    meaning = Item(array.source, ...)
    meaning.label = Name(
        f"{t.heap.guards.name(array.source).text}[...] at line {t.origin().lineno}"
    )
    view = t.heap.wrap(Indirect(meaning, _view, (array.source, *operands)), real)
    assert isinstance(view, ExternalArray)
    view.is_made_by_source = True
    return view


def _view(array: np.ndarray, *bounds: tuple[Any, ...]) -> np.ndarray | None:
    """The array indexed by a slice for each triple, or None if that gives no array."""
    try:
        found = array[tuple(slice(*x) if len(x) == 3 else x[0] for x in bounds)]
    except (IndexError, ValueError, TypeError):
        return None
    return found if type(found) is np.ndarray else None


@rule(vars(np.ndarray)["shape"])
def array_shape(t: Tracer, array: Value, *new: Value) -> Value | None:
    if new or not isinstance(array, ExternalArray):
        return None
    return Sequence(t.heap, tuple, map(t.heap.number, array.sizes))


@rule(vars(np.ndarray)["size"])
def array_size(t: Tracer, array: Value, *new: Value) -> Value | None:
    if new or not isinstance(array, ExternalArray):
        return None
    return t.heap.number(product(array.sizes))
