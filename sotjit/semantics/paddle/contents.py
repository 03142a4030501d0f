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
_EXACT_BELOW = {"bool": 2, "int32": 2**31, "int64": 2**53, "float32": 2**24, "float64": 2**53}
_OF_SHAPE_ONLY = ("shape64", "numel", "full_like", "zeros_like", "ones_like")
_UNINITIALISED = ("empty", "empty_like")


def _array(data: Any) -> Any:
    return np.array(data, dtype=object)


def _elementwise(op: str, x: Any, y: Any) -> Any:
    def apply(*operands: Any) -> Any:
        """Whole numbers behave alike in every dtype, within its exact range."""
        a, b = (int(n) if type(n) is float and n.is_integer() else n for n in operands)
        if any(type(sizes.hint(n)) is not int for n in (a, b)):
            raise TypeError
        if op in ("floordiv", "mod", "truediv") and not (type(b) is int and b > 0):
            raise ValueError
        if op == "truediv" and a % b != 0:
            raise ValueError
        return sizes.apply("floordiv" if op == "truediv" else op, a, b)

    return np.frompyfunc(apply, 2, 1)(_array(x), _array(y))


_OPERATIONS = {"add": "add", "subtract": "sub", "multiply": "mul", "equal": "eq", "not_equal": "ne"}
_OPERATIONS |= {"less_than": "lt", "less_equal": "le", "greater_than": "gt", "greater_equal": "ge"}
_OPERATIONS |= {"floor_divide": "floordiv", "remainder": "mod", "divide": "truediv"}
_OPERATIONS |= {"maximum": "max", "minimum": "min"}
_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_elementwise, op) for name, op in _OPERATIONS.items()},
    "getitem": lambda x, index: operator.getitem(x, index),
    "concat": lambda xs, axis: np.concatenate(xs, axis),
    "stack": lambda xs, axis: np.stack(xs, axis),
    "reshape": lambda x, shape: x.reshape(shape),
    "full": lambda shape, value, **rest: np.full(shape, _array(value), object),
    "to_tensor": lambda data, **rest: data,
    **dict.fromkeys(("all", "any", "assign", "cast", "clone", "detach"), lambda x, **rest: x),
}


def contents(tensor: Tensor, may_specialise: bool = True) -> Any:
    """The tensor's data as an array of Python numbers and `Sym`s, or None if that is unknown."""
    if not tensor.is_known:
        return None
    if tensor.formula is not None:
        return tensor.formula
    if (tensor.given and not may_specialise) or tensor.var.meta.dtype == "bfloat16":
        return None
    for symbol in sorted(tensor.given or (), key=repr):
        tensor.heap.shapes.specialise(symbol)
    return tensor.example.numpy().astype(object)


def symbols_given(name: str, arguments: Any, tensors: dict[Var, Tensor]) -> frozenset[Any] | None:
    """The symbols that alone decide an op's result, or None if some data does."""
    given = set().union(*map(sizes.symbols_in, leaves(arguments)))
    for at, var in enumerate(leaf for leaf in leaves(arguments) if isinstance(leaf, Var)):
        tensor = tensors[var]
        if at == 0 and name in _OF_SHAPE_ONLY and None not in tensor.shape:
            given.update(*map(sizes.symbols_in, tensor.shape))
        elif not tensor.is_known:
            return None
        else:
            given.update(tensor.given or ())
    return None if name in _UNINITIALISED else frozenset(given)


def formula(name: str, params: Any, tensors: dict[Var, Tensor], result: Tensor) -> Any:
    """The data of an op's only result in terms of symbols, if it is that simple."""
    example = result.example
    if name == "shape64":
        return _array(list(tensors[params["x"]].shape))
    if name == "numel":
        return _array(sizes.product(tensors[params["x"]].shape))
    small = all(type(size) is int for size in result.shape) and np.prod(result.shape) <= MAX_FORMULA
    dtype = result.var.meta.dtype
    if params is None or name not in _FORMULAS or not small or dtype not in _EXACT_BELOW:
        return None
    known = {var: contents(tensor, may_specialise=False) for var, tensor in tensors.items()}
    if any(data is None for data in known.values()):
        return None
    try:
        operands = map_leaves(lambda leaf: known[leaf] if isinstance(leaf, Var) else leaf, params)
        data = _array(_FORMULAS[name](**operands)).reshape(example.shape)
    except (TypeError, ValueError, IndexError):  # It is not that simple after all.
        return None
    hints = [sizes.hint(item) for item in data.flat]
    agrees = hints == example.numpy().ravel().tolist()
    if not agrees or any(type(hint) is not (bool if dtype == "bool" else int) for hint in hints):
        return None
    holds, limit = result.heap.shapes.holds, _EXACT_BELOW[dtype]
    numbers = () if dtype == "bool" else data.flat
    return data if all(holds("lt", n, limit) and holds("gt", n, -limit) for n in numbers) else None
