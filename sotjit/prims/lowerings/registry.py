"""The table of lowering rules, and the lowering of one node by its rule."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from sotjit.graph.dtypes import COMPLEX, DTYPES, HALVES, STORED
from sotjit.graph.ir import Node, Var, leaves, map_leaves
from sotjit.prims import build as p
from sotjit.prims import rewriting
from sotjit.prims.attributes import Lambda
from sotjit.prims.build import Expr
from sotjit.prims.complex_parts import Complex
from sotjit.prims.primitives import CHECK
from sotjit.prims.traversal import reachable

Callee = TypeVar("Callee", bound=Callable[..., Any])
Arguments: TypeAlias = dict[str, Any]
# Lowers a complex op, given its real rule, the arguments for that, and its result's dtype.
Lift: TypeAlias = Callable[[Callable[..., Any], Arguments, str], Any]


class LoweringRule(NamedTuple):
    """The function that lowers an op, and the dtypes that it supports."""

    function: Callable[..., Any]
    dtypes: tuple[str, ...]  # The dtypes that the op's first result may have.
    lift: Lift | None = None


class WithUpdates(NamedTuple):
    """What a lowering rule returns if its op also writes operands in place."""

    results: list[Expr | None]
    updates: list[Expr]  # The new contents of the node's `writes`.


class Lowering(NamedTuple):
    """A lowered node, as a function from its operands to the values of `made` and its checks."""

    operands: list[Var]
    made: dict[Var, Expr]  # The results that its rule gives, and the tensors that it updates.
    function: Lambda[Expr]

    def inline(self, values: Mapping[Var, Expr]) -> tuple[dict[Var, Expr], list[Expr]]:
        """Inline the lowering on `values`. Returns each tensor's value, and the checks."""
        results = rewriting.apply(self.function, [values[var] for var in self.operands])
        return dict(zip(self.made, results)), results[len(self.made) :]


RULES: dict[str, LoweringRule] = {}
COMPLEX_RULES: dict[str, LoweringRule] = {}
HALF_RULES: dict[str, LoweringRule] = {}
LIFTS: dict[str, Lift] = {}
_WITH_COMPLEX = (*DTYPES, *COMPLEX)


def lowers(names: str, dtypes: tuple[str, ...] = DTYPES) -> Callable[[Callee], Callee]:
    """Decorator that registers a lowering rule for each space-separated op name.

    The rule declares those parameters of the op's schema that it needs. It may also ask for `name`,
    `out` (the first result's `Meta`) or `outs`. Only a parameter whose annotation mentions `Expr`
    or `Operand` takes tensors. The rule returns the op's first results, in any shape with the right
    elements, or raises `NotLowerable`.
    """

    def register(function: Callee) -> Callee:
        RULES.update(dict.fromkeys(names.split(), LoweringRule(function, dtypes)))
        return function

    return register


def lowers_complex(names: str) -> Callable[[Callee], Callee]:
    """Like `lowers`, for the calls that have a complex operand or result.

    The rule gets a `Complex` for each complex tensor, and may return one.
    """

    def register(function: Callee) -> Callee:
        COMPLEX_RULES.update(dict.fromkeys(names.split(), LoweringRule(function, _WITH_COMPLEX)))
        return function

    return register


def lowers_half(names: str) -> Callable[[Callee], Callee]:
    """Like `lowers`, for the calls that have a half operand that needs no gradient."""

    def register(function: Callee) -> Callee:
        HALF_RULES.update(dict.fromkeys(names.split(), LoweringRule(function, STORED)))
        return function

    return register


def lifts(names: str, lift: Lift) -> None:
    """Register that the complex calls of these ops are lowered by way of their real rules."""
    LIFTS.update(dict.fromkeys(names.split(), lift))


def rule_of(node: Node) -> LoweringRule | None:
    name = node.name.removesuffix("_")
    if node.name in HALF_RULES and _reads_constant_halves(node):
        return HALF_RULES[node.name]  # Not in place, where a promotion changes a dtype.
    if not any(var and var.meta.dtype in COMPLEX for var in (*node.inputs, *node.outputs)):
        return RULES.get(name)
    if name in LIFTS:
        return LoweringRule(RULES[name].function, _WITH_COMPLEX, LIFTS[name])
    return COMPLEX_RULES.get(name)


def _reads_constant_halves(node: Node) -> bool:
    """Whether a node has half operands, and none needs a gradient, which primitives cannot give."""
    halves = [var.meta for var in node.inputs if var.meta.dtype in HALVES]
    return bool(halves) and (not node.grad_enabled or all(x.stop_gradient for x in halves))


def dtypes_of(node: Node) -> tuple[str, ...]:
    """The dtypes that a node's tensors may have if it is to be lowered.

    Narrow and complex dtypes are allowed only if the node's rule can also return them.
    """
    rule = rule_of(node)
    return rule.dtypes if rule and rule.dtypes in (STORED, _WITH_COMPLEX) else DTYPES


@functools.cache
def _takes_tensors(function: Callable[..., Any]) -> dict[str, bool]:
    parameters = inspect.signature(function).parameters
    return {
        name: bool(re.search("Expr|Operand|Complex", str(each)))
        for name, each in parameters.items()
    }


def operands(node: Node) -> list[Var]:
    """The tensors that a node's lowering rule reads."""
    rule, params = rule_of(node), node.params or {}
    taken = [params.get(name) for name in _takes_tensors(rule.function)] if rule else []
    return [
        leaf
        for leaf in leaves(taken)
        if isinstance(leaf, Var) and not _is_ignored_empty(node, leaf)
    ]


def _is_ignored_empty(node: Node, var: Var) -> bool:
    return node.op.takes_empty and 0 in var.meta.shape and var.meta.stop_gradient


def lower(node: Node, half: bool = False) -> Lowering:
    """Lower a node to primitives, or raise `NotLowerable`.

    With `half`, its values may be stored in half precision.
    """
    inputs = {
        x: p.parameter(x.meta.shape, x.meta.dtype, not x.meta.stop_gradient) for x in operands(node)
    }
    made = _run_rule(node, inputs)
    body = reachable(made.values(), edges=p.operands)
    p.require(not any(0 in value.shape for value in body))  # Passes rely on there being elements.
    for value in body:
        value.half = half
    checks = (value for value in body if value.prim is CHECK)
    return Lowering([*inputs], made, Lambda((*inputs.values(),), (*made.values(), *checks)))


def _run_rule(node: Node, values: Mapping[Var, Expr]) -> dict[Var, Expr]:
    rule, results = rule_of(node), node.outputs
    first = next(iter(results or node.writes), None)
    if rule is None or node.params is None or not node.rule_applies or first is None:
        raise p.NotLowerable
    out = first.meta
    p.require(out.dtype in rule.dtypes)

    def resolve(flows: bool, leaf: Any) -> Any:
        if not isinstance(leaf, Var):
            return leaf.item() if isinstance(leaf, np.generic) else leaf
        # A tensor with no value is one that the rule drops.
        value = values.get(leaf) or p.parameter(leaf.meta.shape, leaf.meta.dtype)
        value = value if flows and not leaf.meta.stop_gradient else p.detach(value)
        return Complex.from_pairs(value) if leaf.meta.dtype in COMPLEX else value

    outs, gradient = [var.meta for var in results if var], node.op.gradient
    arguments = {"name": node.name.removesuffix("_"), "out": out, "outs": outs}
    for name, takes_tensors in _takes_tensors(rule.function).items():
        if name not in arguments:
            argument = node.params[name]
            p.require(takes_tensors or not any(isinstance(leaf, Var) for leaf in leaves(argument)))
            flows = node.grad_enabled and (gradient is None or name in gradient.split())
            arguments[name] = map_leaves(functools.partial(resolve, flows), argument)
    arguments = {name: arguments[name] for name in _takes_tensors(rule.function)}
    made = (
        rule.lift(rule.function, arguments, out.dtype) if rule.lift else rule.function(**arguments)
    )
    if not results and isinstance(made, Complex):
        made = _laid_out(made, first)
    if not results and isinstance(made, Expr):
        made = WithUpdates([], [made])
    elif not isinstance(made, WithUpdates):
        made = WithUpdates(made if isinstance(made, list) else [made], [])
    p.require(len(made.updates) <= len(node.writes))
    lowered = {var: p.standing_for(new, values[var]) for var, new in zip(node.writes, made.updates)}
    for var, value in zip(results, made.results):
        if var and value:
            value = _laid_out(value, var)
            lowered[var] = p.detach(value) if var.meta.stop_gradient else value
    return lowered


def _laid_out(value: Expr | Complex, var: Var) -> Expr:
    """A rule's result in the shape that stands for its tensor."""
    like = p.parameter(var.meta.shape, var.meta.dtype)
    if isinstance(value, Complex):
        p.require(2 * value.real.count == like.count)
        value = value.map(lambda part: p.reshape(part, var.meta.shape)).pairs()
    p.require(value.dtype == like.dtype and value.count == like.count)
    return p.reshape(value, like.shape)


def axes_of(axis: int | Iterable[int] | None, rank: int) -> list[int]:
    """Normalise an `axis` argument to non-negative axes. None or [] means all axes."""
    axes = [] if axis is None else list(axis) if isinstance(axis, Iterable) else [axis]
    p.require(all(isinstance(each, int) for each in axes))
    return [each % rank for each in axes] if axes and rank else list(range(rank))
