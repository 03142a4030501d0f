"""`freeze=True`: what depends only on parameters is set apart, to be computed once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sotjit.graph.ir import leaves
from sotjit.graph.sizes import Sym
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.primitives import Kind


def _constants(computation: Computation) -> dict[Expr, bool]:
    """The values that are the same in each call, each with whether it depends on a parameter."""
    constants = dict.fromkeys(computation.weights, True)
    for value in p.reachable(computation.results):
        if value.prim is not prims.INPUT and all(arg in constants for arg in value.args):
            if not any(isinstance(leaf, Sym) for leaf in leaves((value.shape, value.attrs))):
                constants[value] = any(constants[arg] for arg in value.args)
    return constants


def fold_scales(computation: Computation) -> Computation:
    """A convolution times a factor for each channel, as in batch norm, scales the weight."""
    if not computation.frozen:
        return computation
    constants = _constants(computation)

    def rule(value: Expr, args: Sequence[Expr]) -> Expr | None:
        if [value.prim, *(arg.prim for arg in args)] != [prims.MUL, prims.CONV, prims.EXPAND]:
            return None
        (x, weight), factor = args[0].args, args[1].args[0]
        if not (
            weight in constants and factor in constants and factor.count == factor.shape[1] > 1
        ):
            return None
        by_channel = p.reshape(factor, (factor.count,) + (1,) * (weight.rank - 1))
        return args[0].with_args((x, weight * by_channel))

    return computation.rewritten(rule, known=constants)


def hoist_constants(computation: Computation) -> Computation:
    """Each value that follows from the parameters alone becomes a `derived` input."""
    if not computation.frozen:
        return computation
    constants = _constants(computation)
    derived: dict[Expr, Expr] = {}

    def rule(value: Expr, args: Sequence[Expr]) -> Expr | None:
        if not constants.get(value) or value.kind in (Kind.VIEW, Kind.CHECK):
            return None
        stand_in = p.parameter(value.shape, value.dtype)
        derived[stand_in] = value
        return stand_in

    hoisted = computation.rewritten(rule)
    read = p.reachable(hoisted.results)
    return replace(hoisted, derived={value: derived[value] for value in read if value in derived})
