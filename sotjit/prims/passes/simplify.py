"""Simplification: folds constants, merges common subexpressions, and drops markers and dead code.

One walk over the values does all of it, by hash-consing each value after its arguments:

    before                  after
    a = exp(detach(x))      a = exp(x)
    b = exp(x) * (3 - 2)
    y = a + b               y = a + a

Markers guide autodiff, so gradients must be added first. Higher-order gradients are derived later
from the values that still have their markers, and `Simplifier` then brings them to the same form.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from sotjit.graph.dtypes import FLOATS
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims import slicing, traversal
from sotjit.prims.attributes import Box
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation, Lineage
from sotjit.prims.primitives import Kind
from sotjit.prims.rewriting import RewriteRule
from sotjit.prims.traversal import Edges, data_arguments, reachable


def _cheaper(value: Expr) -> Expr:
    """Fold a pointwise value's constants or drop a factor of 1. Otherwise return it unchanged."""
    prim, args = value.prim, value.args
    if prim.fold and all(arg.prim is prims.CONST for arg in args):
        with np.errstate(all="ignore"):
            number = prim.fold(*(np.dtype(arg.dtype).type(arg.number) for arg in args))
        return p.const(number, value.dtype, value.shape)
    if prim is prims.CAST and args[0].prim is prims.CONST and value.dtype in FLOATS:
        return p.const(args[0].number, value.dtype, value.shape)
    if prim is prims.WHERE and args[0].prim is prims.CONST:
        return args[1] if args[0].number else args[2]
    if prim in (prims.MUL, prims.DIV) and args[1].number == 1:
        return args[0]
    if prim is prims.MUL and args[0].number == 1:
        return args[1]
    return value


def _part_of_pair(value: Expr) -> Expr | None:
    """If `value` slices the real or imaginary part from pairs that were just joined, that part."""
    pairs = value.args[0]
    if pairs.prim is not prims.ASSEMBLE or (pairs.shape[-1], value.shape[-1]) != (2, 1):
        return None
    spans = slicing.spans_of(value.attrs_as(Box), value.shape)
    return slicing.forwarded(pairs, spans) if spans else None


def simplify(computation: Computation) -> Computation:
    rule, simplified = _rule(()), dict[Expr, Expr]()
    if not computation.gradients:
        return computation.rewritten(rule, edges=data_arguments)
    noting = lambda value, args: simplified.setdefault(value, rule(value, args) or value)
    result = computation.rewritten(noting, edges=data_arguments)
    final = {value: value for value in reachable(result.results)}
    return replace(result, lineage=Lineage(simplified, final))


class Simplifier:
    """Simplifies values that are derived from a finished computation, such as second gradients.

    A subexpression that the computation also has is mapped to the value that the passes made of it.
    So a program for the new values can read the computation's residuals.
    """

    def __init__(self, lineage: Lineage) -> None:
        self._simple, self._final = dict(lineage.simplified), dict(lineage.final)
        self._rule = _rule(lineage.simplified.values())

    def __call__(self, values: Sequence[Expr]) -> list[Expr]:
        simple = _rewrite_cached(values, self._rule, self._simple, data_arguments)
        return _rewrite_cached(simple, Expr.with_args, self._final, traversal.arguments)


def _rewrite_cached(
    values: Sequence[Expr], rule: RewriteRule, known: dict[Expr, Expr], edges: Edges[Expr]
) -> list[Expr]:
    """Rewrite values by a rule, with `known` as a cache of the results that lasts across calls."""
    for value in reachable(values, known, edges):
        if value not in known:
            new = value.prim is not prims.INPUT and rule(value, [known[x] for x in edges(value)])
            known[value] = new or value
    return [known[value] for value in values]


def _key(value: Expr) -> Hashable:
    attrs = repr(value.attrs) if value.prim is prims.CONST else value.attrs  # 0.0 is not -0.0.
    return value.prim, value.args, attrs, value.shape, value.dtype, value.half, value.recomputed


def _rule(earlier: Iterable[Expr]) -> RewriteRule:
    distinct = {_key(value): value for value in earlier}

    def rule(value: Expr, args: Sequence[Expr]) -> Expr:
        if value.kind is Kind.MARKER:
            return args[0]
        new = p.rebuilt(value, args)
        new = _cheaper(new) if value.kind is Kind.POINTWISE else new
        new = (new.prim is prims.SLICE and _part_of_pair(new)) or new
        return new if new.prim is prims.INPUT else distinct.setdefault(_key(new), new)

    return rule
