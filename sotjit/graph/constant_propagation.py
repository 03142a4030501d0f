"""Constant propagation: finds the tensors that are computed from constants and sizes alone.

Such a tensor can serve as a shape or an axis at trace time, as in `x.reshape(paddle.shape(y))`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from sotjit.graph import sizes
from sotjit.graph.assumptions import Assumptions
from sotjit.graph.ir import Meta, Node, Var, leaves, map_leaves
from sotjit.graph.ops.shape_env import Declined
from sotjit.graph.sizes import Sym

MAX_FORMULA = 64  # The most elements that a formula may have. Formulas are meant for shapes.
_EXACT_BELOW = {"bool": 2, "int32": 2**31, "int64": 2**53, "float32": 2**24, "float64": 2**53}


class ConstantTensor(NamedTuple):
    """A tensor whose elements depend on nothing but the values of `symbols`.

    `formula`, if known, is an array with each element as an expression of those symbols.
    """

    symbols: frozenset[Sym]
    formula: np.ndarray | None = None


def constant_of(
    node: Node,
    operands: Mapping[Var, ConstantTensor | None],
    assumptions: Assumptions,
    contents: Callable[[Var], np.ndarray | None],
) -> ConstantTensor | None:
    """Describe a node's results as a `ConstantTensor`, or return None if they depend on data."""
    op = node.op
    if node.random or node.writes or op.uninitialised:
        return None
    if not (op.reads_shape_only or all(operands.values())):
        return None
    arguments = list(leaves((node.args, node.kwargs)))
    symbols = set().union(*map(sizes.symbols_in, arguments))
    formulas: dict[Var, Any] = {}
    plain = []  # Small constants with no symbols, whose data can serve as a formula.
    for at, var in enumerate(node.inputs):
        if at == 0 and op.reads_shape_only and None not in var.meta.shape:
            symbols.update(*map(sizes.symbols_in, var.meta.shape))
            formulas[var] = var.meta
        elif constant := operands[var]:
            symbols.update(constant.symbols)
            formulas[var] = constant.formula
            if constant.formula is None and not constant.symbols and _is_small(var):
                plain.append(var)
        else:
            return None
    if symbols and op.formula:
        formulas.update((var, contents(var)) for var in plain)
    has_formulas = all(each is not None for each in formulas.values())
    formula = _formula(node, formulas, assumptions) if has_formulas else None
    return ConstantTensor(frozenset(symbols), formula)


def _is_small(var: Var) -> bool:
    shape = var.meta.shape
    return all(type(size) is int for size in shape) and math.prod(shape) <= MAX_FORMULA


def _formula(
    node: Node, formulas: Mapping[Var, Any], assumptions: Assumptions
) -> np.ndarray | None:
    """Evaluate a node symbolically, if its result is a small tensor of exact integers or bools."""
    if node.op.formula is None or node.params is None or not (result := node.outputs[0]):
        return None
    shape, dtype = result.meta.shape, result.meta.dtype
    if not _is_small(result) or dtype not in _EXACT_BELOW:
        return None
    operands = map_leaves(lambda x: formulas[x] if isinstance(x, Var) else x, node.params)
    try:
        data = np.array(node.op.formula(**operands), object).reshape(shape)
    except (Declined, TypeError, ValueError, IndexError):  # The formula does not cover this call.
        return None
    if any(type(sizes.hint(n)) is not (bool if dtype == "bool" else int) for n in data.flat):
        return None
    numbers = [
        n
        for x in leaves(operands)
        if not isinstance(x, Meta)
        for n in np.ravel(np.array(x, object))
    ]
    numbers = [n for n in (*numbers, *data.flat) if type(sizes.hint(n)) in (int, float)]
    # Eager first converts all operands to one dtype, which is float32 if a number is a float.
    dtypes = {dtype, *(var.meta.dtype for var in node.inputs if not node.op.reads_shape_only)}
    dtypes |= {"float32" for n in numbers if type(sizes.hint(n)) is float}
    limit = min((_EXACT_BELOW.get(each, 0) for each in dtypes - {"bool"}), default=2**24)
    holds = assumptions.holds
    return data if all(holds("lt", n, limit) and holds("gt", n, -limit) for n in numbers) else None
