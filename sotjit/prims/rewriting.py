"""Applies a rewrite rule to a graph of primitives. Both passes and inlining are built on this."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import TypeAlias

from sotjit.prims import build as p
from sotjit.prims import traversal
from sotjit.prims.attributes import Lambda
from sotjit.prims.build import Expr
from sotjit.prims.primitives import INPUT
from sotjit.prims.traversal import Edges, reachable

# Takes a value and its rewritten arguments, and returns its replacement, or None to keep it.
RewriteRule: TypeAlias = Callable[[Expr, Sequence[Expr]], Expr | None]


def rewrite(
    results: Iterable[Expr],
    rule: RewriteRule,
    known: Container[Expr] = (),
    edges: Edges[Expr] = traversal.arguments,
) -> dict[Expr, Expr]:
    """Apply a rule to each value that `results` reach by `edges`, and map old values to new ones.

    Inputs and `known` values stay the same objects. The rule sees each other value once, arguments
    first. All of those are made anew, because the schedule follows the order of creation.
    """
    values = reachable(results, known, edges)
    fixed = {x: x for x in values if x.prim is INPUT or x in known}
    return _rewrite(values, rule, fixed, edges)


def apply(function: Lambda[Expr], args: Sequence[Expr]) -> list[Expr]:
    """Inline a `Lambda`: rebuild its body on `args`, and return its results."""
    bound = dict(zip(function.parameters, args, strict=True))
    new = _rewrite(reachable(function.results, bound), p.rebuilt, bound, traversal.arguments)
    return [new[result] for result in function.results]


def _rewrite(
    values: Iterable[Expr], rule: RewriteRule, fixed: Mapping[Expr, Expr], edges: Edges[Expr]
) -> dict[Expr, Expr]:
    new = dict(fixed)
    for value in values:
        if value not in fixed:
            args = [new[arg] for arg in edges(value)]
            new[value] = rule(value, args) or value.with_args(args)
    return new
