"""Applies an op's shape rule to a node, and reconciles its answer with that of an eager run."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sotjit.graph import sizes
from sotjit.graph.assumptions import Assumptions, SizedByData
from sotjit.graph.dtypes import FLOATS, HALVES, STORED, UNDEFINED
from sotjit.graph.eager_probe import Result
from sotjit.graph.ir import Meta, Node, Var, leaves, map_leaves
from sotjit.graph.ops.parameters import KnownTensor, Parameter, parameters_of
from sotjit.graph.ops.shape_env import MAX_RANK, Declined, ShapeEnv, require
from sotjit.graph.sizes import Size


class Inferred(NamedTuple):
    """What a shape rule says of a node's results."""

    results: Any  # A `Result` for each tensor, nested as the op returns them.
    certain: bool  # If False, only the sizes count, and only if an eager run confirms them.


# Gives a constant tensor's elements or None. Its flag says that the shape rule can do without them.
Contents: TypeAlias = Callable[[Var, bool], np.ndarray | None]


def infer(node: Node, assumptions: Assumptions, contents: Contents) -> Inferred | None:
    """Apply a node's shape rule. Returns None if there is no rule or it declines the call."""
    env, inputs = ShapeEnv(assumptions, node), node.inputs
    if node.op.rule is None or node.params is None:
        return None
    if any(None in var.meta.shape for var in inputs) and not (node.random and len(inputs) == 1):
        return None
    try:
        tree = node.op.rule(env, **_arguments(node, env, contents))
        tree = map_leaves(lambda meta: _with_checked_sizes(meta, assumptions), tree)
    except (Declined, SizedByData):
        return None
    operands, results = [var.meta for var in inputs], list(leaves(tree))
    env.expect(
        (results or not node.op.has_results) and (operands or results)[0].dtype in node.op.dtypes
    )
    env.expect(len({meta.device for meta in operands}) <= 1)
    filled = [meta for meta in operands if 0 not in meta.shape or not node.op.takes_empty]
    for meta in filled + [meta for meta in results if meta.dtype != UNDEFINED]:
        env.expect(meta.dtype in STORED and 0 not in meta.shape and len(meta.shape) <= MAX_RANK)
    with_gradients = FLOATS if node.grad_enabled else (*FLOATS, *HALVES)
    env.expect(all(meta.stop_gradient or meta.dtype in with_gradients for meta in operands))
    if node.op.writes:
        env.expect(results and results[0][:2] == operands[0][:2])
    stop_gradient = not _requires_grad(node, env)
    same_as = 0 if node.op.writes or node.op.returns_argument else None
    described = lambda meta: Result(meta._replace(stop_gradient=stop_gradient), same_as)
    return Inferred(map_leaves(described, tree), env.certain)


def _arguments(node: Node, env: ShapeEnv, contents: Contents) -> dict[str, Any]:
    """Convert a node's parameters to its shape rule's arguments, with a `Meta` for each tensor."""
    assert node.op.rule and node.params is not None

    def plain(leaf: Any) -> Any:
        unusual = isinstance(leaf, np.generic)
        number = sizes.hint(leaf.item() if unusual else leaf)
        env.expect(not unusual and (type(number) is not int or abs(number) < 2**31))
        return leaf.item() if unusual else leaf

    def operand(parameter: Parameter, var: Var) -> KnownTensor | Meta:
        if not parameter.takes_known_tensor:
            return var.meta
        if (data := contents(var, parameter.does_without_formula)) is not None:
            return KnownTensor(var.meta, data.ravel().tolist())
        require(parameter.does_without_formula)
        return var.meta

    def convert(value: Any, tensor: Callable[[Var], Any]) -> Any:
        if isinstance(value, list | tuple):
            return [convert(item, tensor) for item in value]
        if isinstance(value, slice):
            return map_leaves(lambda end: end.item() if isinstance(end, np.generic) else end, value)
        return tensor(value) if isinstance(value, Var) else plain(value)

    arguments = {}
    for name, parameter in parameters_of(node.op.rule).items():
        arguments[name] = convert(node.params[name], functools.partial(operand, parameter))
        require(parameter.fits(arguments[name]))
    return arguments


def _with_checked_sizes(meta: Meta, assumptions: Assumptions) -> Meta:
    """Simplify a result's sizes, and specialise those that are too small to stay symbolic."""

    def settle(size: Size | None) -> Size | None:
        if size is None or assumptions.holds("ge", size, assumptions.least_size):
            return assumptions.simplify(size)
        require(sizes.hint(size) >= 0)
        assumptions.holds("eq", size, sizes.hint(size))
        return sizes.hint(size)

    return meta._replace(shape=tuple(map(settle, meta.shape)))


def _requires_grad(node: Node, env: ShapeEnv) -> bool:
    op, inputs = node.op, node.inputs
    if env.requires_grad is not None:
        return env.requires_grad
    assert node.params is not None
    named = inputs if op.gradient is None else [node.params[name] for name in op.gradient.split()]
    flows = any(isinstance(x, Var) and not x.meta.stop_gradient for x in leaves(named))
    if op.writes or op.returns_argument:
        own = not inputs[0].meta.stop_gradient
        env.expect(own or node.grad_enabled or not flows)  # Some then ask for one all the same.
        return own or (flows and node.grad_enabled)
    return flows and node.grad_enabled


def with_symbolic_sizes(observed: Any, inferred: Inferred) -> Any:
    """Give the results of an eager run the shape rule's symbolic sizes. None if they disagree."""
    found, expected = (list(leaves(tree)) for tree in (observed, inferred.results))
    if len(found) != len(expected) or not all(map(_has_sizes_of, found, expected)):
        return None
    metas = (each.meta for each in expected)

    def merge(result: Result) -> Result:
        meta = next(metas)
        if meta.dtype == UNDEFINED:
            return Result(meta)
        return result.with_shape(meta.shape)

    return map_leaves(merge, observed)


def specialise_single_elements(node: Node, assumptions: Assumptions) -> None:
    """Specialise the sizes of each operand that has one element in the traced call.

    Eager may treat such a tensor as a number, so what it did says nothing of larger ones.
    """
    for var in () if node.op.binary else node.inputs:
        if all(sizes.hint(size) == 1 for size in var.meta.shape):
            for size in var.meta.shape:
                assumptions.holds("eq", size, 1)


def _has_sizes_of(observed: object, inferred: Result) -> bool:
    if not isinstance(observed, Result):
        return False
    real, shape = observed.meta.shape, inferred.meta.shape
    return inferred.meta.dtype == UNDEFINED or (
        len(real) == len(shape)
        and all(n in (None, m) for n, m in zip(map(sizes.hint, shape), real))
    )


class WrongSchema(AssertionError):
    """An op's shape rule was certain of a result that differs from eager's."""


def check(node: Node, observed: Any, inferred: Inferred) -> None:
    if with_symbolic_sizes(observed, inferred) != inferred.results:
        operands = [var.meta for var in node.inputs]
        raise WrongSchema(f"{node} of {operands} gives {observed}, and not {inferred.results}")
