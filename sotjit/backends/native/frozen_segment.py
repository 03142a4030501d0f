"""Compiles a segment with frozen weights, and the prologue that folds and packs them once."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterable, Sequence

from sotjit.backends import lazy_compiles
from sotjit.backends.native import build_program, cache
from sotjit.backends.native.executable.data import Executable
from sotjit.backends.native.runtime.frozen import Folds, Frozen
from sotjit.backends.native.runtime.packed_weights import PackedWeight, Recipe
from sotjit.backends.native.target import Target
from sotjit.graph.ir import Graph
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.primitives import INPUT, PACK
from sotjit.prims.traversal import reachable


def compile_frozen(
    graph: Graph, computation: Computation, target: Target, numbers: Sequence[int]
) -> tuple[Callable[[], Frozen], list[list[Expr]]]:
    """Return a loader for the segment's function, and the roots that each launch computes."""
    weights = computation.weights
    packs = {x: made for x, made in computation.derived.items() if made.prim is PACK}
    others = {x: made for x, made in computation.derived.items() if x not in packs}
    outputs = list(others.values())
    folded = _equals_among([x for x in computation.fold_guards if x.prim is not INPUT], outputs)
    outputs += [x for x in dict.fromkeys(folded) if x not in outputs]
    prologue = build_program.build(weights, outputs, (), target.for_packing)
    built = build_program.build(
        [*others, *packs, *computation.inputs.values()],
        computation.output_values,
        graph.symbols,
        target,
        computation.checks,
        computation.updates,
        frozen=[*computation.derived, *weights],
        numbers=numbers,
    )
    indices = [k for k, var in enumerate(graph.inputs) if var in computation.parameters]
    matrices = _matrices(packs.values(), weights, target.for_packing)
    folds = None
    if computation.unfolded:
        inputs = enumerate(computation.inputs.values())
        finite = [k for k, x in inputs if x in computation.fold_guards]
        build_unfolded = _deferred(computation.unfolded, graph, target, numbers)
        folds = Folds([outputs.index(x) for x in folded], len(others), finite, build_unfolded)
    loader = functools.partial(
        Frozen, prologue.executable, matrices, built.executable, indices, folds
    )
    return loader, built.kernels


def _equals_among(values: Sequence[Expr], candidates: Sequence[Expr]) -> list[Expr]:
    """Replace each value by the candidate with the same structure, if there is one."""
    numbers: dict[Expr, int] = {}
    distinct: dict[Hashable, int] = {}
    for x in reachable([*values, *candidates]) if values else ():
        structure = x.prim, tuple(numbers[arg] for arg in x.args), x.shape, x.dtype, repr(x.attrs)
        numbers[x] = distinct.setdefault(x if x.prim is INPUT else structure, len(distinct))
    by_number = {numbers.get(x): x for x in candidates}
    return [by_number.get(numbers[x], x) for x in values]


def _deferred(
    computation: Computation, graph: Graph, target: Target, numbers: Sequence[int]
) -> Callable[[], Executable]:
    """Return a function that compiles the computation when it is called.

    This is for the unfolded variant, which is seldom needed. It waits as a pickle, which loads
    quickly.
    """
    values = list(computation.inputs.values()), computation.output_values
    effects = computation.checks, computation.updates
    build = functools.partial(
        build_program.build, *values, graph.symbols, target, *effects, numbers=numbers
    )
    return functools.partial(_build, cache.dumps(build))


@lazy_compiles.timed()
def _build(pickled: bytes) -> Executable:
    return cache.loads(pickled)().executable


def _matrices(packs: Iterable[Expr], weights: Sequence[Expr], target: Target) -> list[PackedWeight]:
    """For each `pack` primitive, the compiled code that computes it and the weights it reads.

    Primitives that differ only in which weights they read share that code.
    """
    indices, recipes, matrices = {x: k for k, x in enumerate(weights)}, dict[str, Recipe](), []
    for pack in packs:
        numbers = {x: k for k, x in enumerate(reachable([pack]))}
        rows = [(x.prim, [numbers[a] for a in x.args], x.shape, x.dtype, x.attrs) for x in numbers]
        name = hashlib.sha256(repr((rows, target.features)).encode()).hexdigest()
        sources = [x for x in numbers if x in indices]
        if name not in recipes:
            executable = build_program.build(sources, [pack], (), target).executable
            recipes[name] = Recipe(name, executable, pack.nbytes)
        matrices.append(PackedWeight(recipes[name], tuple(indices[x] for x in sources)))
    return matrices
