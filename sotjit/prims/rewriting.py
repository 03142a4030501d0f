"""The one loop that rewrites values. A pass gives it a rule, and a function is applied with it."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import TypeAlias

from sotjit.prims import build as p
from sotjit.prims.attributes import Lambda
from sotjit.prims.build import Edges, Expr
from sotjit.prims.primitives import INPUT

# From a value and the new forms of its arguments to its own new form. None keeps its primitive.
RewriteRule: TypeAlias = Callable[[Expr, Sequence[Expr]], Expr | None]


def rewrite(
    results: Iterable[Expr],
    rule: RewriteRule,
    known: Container[Expr] = (),
    edges: Edges = p.arguments,
) -> dict[Expr, Expr]:
    """The new form of each value that the results need, by following `edges`.

    Inputs and `known` values stay the same objects. The rule sees each other value once, arguments
    first. All of those are made anew, because the schedule follows the order of their making.
    """
    values = p.reachable(results, known, edges)
    fixed = {x: x for x in values if x.prim is INPUT or x in known}
    return _rewrite(values, rule, fixed, edges)


def apply(function: Lambda[Expr], args: Sequence[Expr]) -> list[Expr]:
    """The function's results, as if its body had been built from these arguments."""
    bound = dict(zip(function.parameters, args, strict=True))
    new = _rewrite(p.reachable(function.results, bound), p.rebuilt, bound, p.arguments)
    return [new[result] for result in function.results]


def _rewrite(
    values: Iterable[Expr], rule: RewriteRule, fixed: Mapping[Expr, Expr], edges: Edges
) -> dict[Expr, Expr]:
    new = dict(fixed)
    for value in values:
        if value not in fixed:
            args = [new[arg] for arg in edges(value)]
            new[value] = rule(value, args) or value.with_args(args)
    return new
