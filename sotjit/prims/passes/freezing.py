"""Freezing: hoists what depends only on the parameters out of the computation, to compute it once.

With `freeze=True` and the parameter `variance`,

    y = x * (1 / sqrt(variance + 1e-5))

becomes

    once:       derived0 = 1 / sqrt(variance + 1e-5)
    each call:  y = x * derived0
"""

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
from sotjit.prims.traversal import reachable


def constants_of(computation: Computation) -> dict[Expr, bool]:
    """Map each value that is the same in every call to whether it depends on a parameter."""
    constants = dict.fromkeys(computation.weights, True)
    for value in reachable(computation.results):
        if value.prim is not prims.INPUT and all(arg in constants for arg in value.args):
            if not any(isinstance(leaf, Sym) for leaf in leaves((value.shape, value.attrs))):
                constants[value] = any(constants[arg] for arg in value.args)
    return constants


def hoist_constants(computation: Computation) -> Computation:
    """Replace each value that is computed from frozen parameters alone by a `derived` input."""
    if not computation.frozen:
        return computation
    constants = constants_of(computation)
    derived: dict[Expr, Expr] = {}

    def rule(value: Expr, args: Sequence[Expr]) -> Expr | None:
        if not constants.get(value) or value.kind in (Kind.VIEW, Kind.CHECK):
            return None
        stand_in = p.parameter(value.shape, value.dtype)
        derived[stand_in] = value
        return stand_in

    hoisted = computation.rewritten(rule)
    read = reachable(hoisted.results)
    return replace(hoisted, derived={value: derived[value] for value in read if value in derived})
