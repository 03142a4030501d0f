"""Builds the gradient boundaries of a compiled segment, and attaches them after each call.

The tensors of a call are known by their *index* in one list: the segment's inputs, its outputs, and
then its residual blocks. A residual block is one buffer with several values for a backward pass.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from sotjit.backends.native.autograd import hook_order
from sotjit.backends.native.autograd.backward import GradientBoundary, Residuals, SegmentContext
from sotjit.backends.native.autograd.eager_tape import EagerTapes
from sotjit.backends.native.autograd.rematerialize import ForwardStorage
from sotjit.backends.native.schedule.layout import Access
from sotjit.backends.native.target import Target
from sotjit.graph.ir import Graph, Var
from sotjit.paddle_compat.autograd import bridge
from sotjit.paddle_compat.autograd.bridge import Bridge
from sotjit.prims import build as p
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation

Readers: TypeAlias = tuple[Var, ...]  # The boundaries whose backward passes read a residual block.


def residual_blocks(storage: ForwardStorage) -> dict[Readers, list[Expr]]:
    """Group the residuals by the boundaries that read them, so that none holds on to another's."""
    readers: dict[Expr, Readers] = {}
    for var, plan in storage.plans.items():
        readers.update((value, (*readers.get(value, ()), var)) for value in plan.saved)
    blocks: dict[Readers, list[Expr]] = {}
    for value in sorted(readers, key=lambda value: value.serial):
        blocks.setdefault(readers[value], []).append(value)
    return blocks


def build(
    graph: Graph,
    computation: Computation,
    target: Target,
    storage: ForwardStorage,
    layouts: Mapping[Readers, Mapping[Expr, Access]],
) -> list[GradientBoundary]:
    """Return a segment's boundaries. `layouts` says where the values are in each residual block."""
    indices = {var: k for k, var in enumerate([*graph.inputs, *computation.outputs])}
    blocks: dict[Var, dict[int, Mapping[Expr, Access]]] = {var: {} for var in storage.plans}
    for index, (readers, layout) in enumerate(layouts.items(), len(indices)):
        for var in readers:
            blocks[var][index] = layout
    context = SegmentContext(graph.symbols, target, computation.lineage, computation.coupled)
    producers = {var: node for node in graph.nodes for var in node.outputs if var}
    stops = {value: indices[var] for value, var in computation.names.items()}
    values = {var: value for value, var in computation.names.items()}
    computed, tapes = set(p.reachable(computation.forward)), EagerTapes(graph, indices)
    found = []
    for result, (seed, final, marked) in computation.gradients.items():
        upstream = hook_order.upstream_of(result, producers, final)
        tensors = {x: indices[var] for x, var in storage.plans[result].tensors.items()}
        boundary = GradientBoundary(
            context,
            indices[result],
            marked.result,
            seed,
            stops,
            {indices[var]: values[var] for var in upstream},
            Residuals(tensors, blocks[result], computed, storage.op_results),
            free_index=len(indices) + len(layouts),
            tape=tapes.of(result, upstream, computation.saved_tensors[result]),
            gradients={indices[var]: value for var, value in marked.values.items()},
            final_gradients={indices[var]: value for var, value in final.items()},
        )
        found.append(boundary)
    return found


def with_bridges(
    forward: Callable[..., Any], inputs: int, outputs: int, boundaries: Sequence[GradientBoundary]
) -> Callable[..., Any]:
    """Wrap a segment's function so that its differentiable results join Paddle's autograd."""
    bridges = [each.bridge() for each in boundaries]
    return functools.partial(_run, forward, inputs, outputs, bridges) if bridges else forward


def _run(
    forward: Callable[..., Any], inputs: int, outputs: int, bridges: Sequence[Bridge], *args: Any
) -> Any:
    if (results := forward(*args)) is None:
        return None
    bridge.attach(bridges, tensors := [*args[:inputs], *results], args[inputs:])
    return tensors[inputs : inputs + outputs]
