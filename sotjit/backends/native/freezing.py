"""`freeze=True`: computes what depends only on parameters once, and lets weights be packed."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from sotjit.graph.ir import leaves
from sotjit.graph.sizes import Sym
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr
from sotjit.prims.primitives import Kind


def _fold_scale(value: Expr, constant: Collection[Expr]) -> Expr:
    """A convolution times a factor for each channel, as in batch norm, scales the weight."""
    if (
        value.prim is not prims.MUL
        or value.args[0].prim is not prims.CONV
        or value.args[1].prim is not prims.EXPAND
    ):
        return value
    conv, factor = value.args[0], value.args[1].args[0]
    x, weight = conv.args
    if not (weight in constant and factor in constant and factor.count == factor.shape[1] > 1):
        return value
    return conv.with_args(
        (x, weight * p.reshape(factor, (factor.count,) + (1,) * (weight.rank - 1)))
    )


def _constants(values: Iterable[Expr], constant: set[Expr]) -> set[Expr]:
    for value in values:
        varies = any(isinstance(leaf, Sym) for leaf in leaves((value.shape, value.attrs)))
        if value.prim is not prims.INPUT and not varies and constant.issuperset(value.args):
            constant.add(value)
    return constant


def split(
    results: Sequence[Expr], parameters: Iterable[Expr]
) -> tuple[list[Expr], dict[Expr, Expr]]:
    """The results in terms of new inputs, and for each of those, its value from the parameters."""
    parameters = set(parameters)
    values = p.reachable(results)
    constant = _constants(values, set(parameters))
    folded: dict[Expr, Expr] = {}
    for value in values:
        same = value in constant or not value.args
        folded[value] = (
            value if same else _fold_scale(value.with_args(folded[x] for x in value.args), constant)
        )
    results = [folded[value] for value in results]

    values = p.reachable(results)
    constant, derived = _constants(values, set(parameters)), set(parameters)
    new: dict[Expr, Expr] = {}
    made: dict[Expr, Expr] = {}
    for value in values:
        if value in constant and not derived.isdisjoint(value.args):
            derived.add(value)
        if (
            value.args
            and value in derived
            and value.kind is not Kind.VIEW
            and value.prim is not prims.CHECK
        ):
            new[value] = p.parameter(value.shape, value.dtype)
            made[new[value]] = value
        else:
            new[value] = value.with_args(new[x] for x in value.args) if value.args else value
    results = [new[value] for value in results]
    return results, {value: made[value] for value in p.reachable(results) if value in made}
