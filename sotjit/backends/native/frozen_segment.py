"""Builds the programs of a segment whose weights are frozen."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence

from sotjit.backends.native import boundary
from sotjit.backends.native.runtime.frozen import Frozen
from sotjit.backends.native.runtime.matrices import Matrix, Recipe
from sotjit.backends.native.target import Target
from sotjit.graph.ir import Graph
from sotjit.prims import build as p
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.primitives import PACK


def compile_frozen(
    graph: Graph, computation: Computation, target: Target, numbers: Sequence[int]
) -> tuple[Callable[[], Frozen], list[list[Expr]]]:
    """Gives what loads the segment's function, and the roots that each kernel computes."""
    weights = computation.weights
    packs = {x: made for x, made in computation.derived.items() if made.prim is PACK}
    others = {x: made for x, made in computation.derived.items() if x not in packs}
    prologue = boundary.build(weights, list(others.values()), (), target)
    built = boundary.build(
        [*others, *packs, *computation.inputs.values()],
        computation.output_values,
        graph.symbols,
        target,
        computation.checks,
        computation.updates,
        frozen=[*computation.derived, *weights],
        numbers=numbers,
    )
    places = [k for k, var in enumerate(graph.inputs) if var in computation.parameters]
    matrices = _matrices(packs.values(), weights, target)
    load = functools.partial(Frozen, prologue.executable, matrices, built.executable, places)
    return load, built.kernels


def _matrices(packs: Iterable[Expr], weights: Sequence[Expr], target: Target) -> list[Matrix]:
    """Packs that differ only in their parameters have one recipe."""
    places, recipes, matrices = {x: k for k, x in enumerate(weights)}, dict[str, Recipe](), []
    for pack in packs:
        numbers = {x: k for k, x in enumerate(p.reachable([pack]))}
        rows = [(x.prim, [numbers[a] for a in x.args], x.shape, x.dtype, x.attrs) for x in numbers]
        name = hashlib.sha256(repr((rows, target.features)).encode()).hexdigest()
        sources = [x for x in numbers if x in places]
        if name not in recipes:
            executable = boundary.build(sources, [pack], (), target).executable
            recipes[name] = Recipe(name, executable, pack.nbytes)
        matrices.append(Matrix(recipes[name], tuple(places[x] for x in sources)))
    return matrices
