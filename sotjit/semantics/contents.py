"""What is known of a tensor's data: it may be a constant, or a formula over symbolic sizes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from sotjit.graph import sizes
from sotjit.graph.ir import Var, leaves, map_leaves
from sotjit.values.tensors import Tensor

MAX_FORMULA = 64  # Elements; formulas are for shapes.
_OF_SHAPE_ONLY = ("shape64", "numel", "full_like", "zeros_like", "ones_like")
_UNINITIALISED = ("empty", "empty_like")


def _array(data: Any) -> Any:
    return np.array(data, dtype=object)


def _elementwise(op: str, x: Any, y: Any) -> Any:
    return np.frompyfunc(functools.partial(sizes.apply, op), 2, 1)(_array(x), _array(y))


_OPERATIONS = {"add": "add", "subtract": "sub", "multiply": "mul", "equal": "eq", "not_equal": "ne"}
_OPERATIONS |= {"less_than": "lt", "less_equal": "le", "greater_than": "gt", "greater_equal": "ge"}
_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_elementwise, op) for name, op in _OPERATIONS.items()},
    "floor_divide": lambda x, y: (
        _elementwise("floordiv", x, y) if type(y) is int and y > 0 else None
    ),
    "getitem": lambda x, index: operator.getitem(x, index),
    "concat": lambda xs, axis: np.concatenate(xs, axis),
    "stack": lambda xs, axis: np.stack(xs, axis),
    "reshape": lambda x, shape: x.reshape(shape),
    "full": lambda shape, value, **rest: np.full(shape, _array(value), object),
    "to_tensor": lambda data, **rest: data,
    **dict.fromkeys(("assign", "cast", "clone", "detach"), lambda x, **rest: x),
}


def contents(tensor: Tensor, may_specialise: bool = True) -> Any:
    """The tensor's data as an array of Python numbers and `Sym`s, or None if that is unknown."""
    if tensor.given is None or tensor.storage.written:
        return None
    if tensor.formula is not None:
        return tensor.formula
    if (tensor.given and not may_specialise) or tensor.var.meta.dtype == "bfloat16":
        return None
    for symbol in sorted(tensor.given, key=repr):
        tensor.heap.shapes.specialise(symbol)
    return tensor.example.numpy().astype(object)


def symbols_given(name: str, arguments: Any, tensors: dict[Var, Tensor]) -> frozenset[Any] | None:
    """The symbols that alone decide an op's result, or None if some data does."""
    given = set().union(*map(sizes.symbols_in, leaves(arguments)))
    for tensor in tensors.values():
        if name in _OF_SHAPE_ONLY and None not in tensor.shape:
            given.update(*map(sizes.symbols_in, tensor.shape))
        elif tensor.given is None or tensor.storage.written:
            return None
        else:
            given |= tensor.given
    return None if name in _UNINITIALISED else frozenset(given)


def formula(name: str, params: Any, tensors: dict[Var, Tensor], result: Tensor) -> Any:
    """The data of an op's only result in terms of symbols, if it is that simple."""
    example = result.example
    if name == "shape64":
        return _array(list(tensors[params["x"]].shape))
    if name == "numel":
        return _array(sizes.product(tensors[params["x"]].shape))
    small = all(type(size) is int for size in result.shape) and np.prod(result.shape) <= MAX_FORMULA
    exact = result.var.meta.dtype in ("int32", "int64", "bool") or name == "full"
    if params is None or name not in _FORMULAS or not small or not exact:
        return None
    known = {var: contents(tensor, may_specialise=False) for var, tensor in tensors.items()}
    if any(data is None for data in known.values()):
        return None
    try:
        operands = map_leaves(lambda leaf: known[leaf] if isinstance(leaf, Var) else leaf, params)
        data = _array(_FORMULAS[name](**operands))
    except (TypeError, ValueError, IndexError):  # NumPy reads these arguments differently.
        return None
    hints = [sizes.hint(item) for item in data.flat]
    kind = bool if result.var.meta.dtype == "bool" else int
    agrees = list(data.shape) == example.shape and hints == example.numpy().ravel().tolist()
    return data if agrees and all(type(hint) is kind for hint in hints) else None
