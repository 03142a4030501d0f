"""Builds the programs of a segment's computation, and joins them into one function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from sotjit.backends.native import attribution, build_program
from sotjit.backends.native.autograd import hook_order, rematerialize
from sotjit.backends.native.autograd.backward import GradientBoundary, Residuals, SegmentContext
from sotjit.backends.native.autograd.eager_tape import EagerTapes
from sotjit.backends.native.autograd.rematerialize import ForwardStorage, ResidualPlan
from sotjit.backends.native.executable.data import Executable
from sotjit.backends.native.frozen_segment import compile_frozen
from sotjit.backends.native.runtime.loader import load
from sotjit.backends.native.schedule.layout import Access
from sotjit.backends.native.target import Target
from sotjit.graph.ir import Graph, Var
from sotjit.paddle_compat.autograd import bridge
from sotjit.paddle_compat.autograd.bridge import Bridge
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.traversal import reachable

SavedBlocks: TypeAlias = Mapping[int, Mapping[Expr, Access]]  # By place.


class Programs(NamedTuple):
    """`load` gives the segment's function. All of it is plain data, which `store` can keep."""

    load: Callable[[], Callable[..., Any]]
    groups: list[list[int]]  # For each kernel, the positions of its nodes.
    updates: bool  # It writes inputs.


class Segment:
    """A graph whose nodes are all native, and its computation after the passes."""

    def __init__(self, graph: Graph, computation: Computation, target: Target) -> None:
        self.graph, self.computation, self.target = graph, computation, target
        self.makers = {var: node for node in graph.nodes for var in node.outputs if var}
        self.inputs = list(computation.inputs.values())
        # Where the tensors are in the list that the bridges get.
        self.positions = {var: k for k, var in enumerate([*graph.inputs, *computation.outputs])}

    def compile(self) -> Programs:
        """Its function gives None, and has done nothing, if it cannot safely update its inputs."""
        computation = self.computation
        if computation.frozen:
            frozen, kernels = compile_frozen(self.graph, computation, self.target, self._numbers())
            return Programs(frozen, self._groups(kernels), bool(computation.updated))
        stored = rematerialize.stored_by(computation) if computation.gradients else None
        starts = stored.starts if stored else {}
        blocks = _blocks(starts)
        built = build_program.build(
            self.inputs,
            computation.output_values,
            self.graph.symbols,
            self.target,
            computation.checks,
            computation.updates,
            list(blocks.values()),
            numbers=self._numbers(),
        )
        saved: dict[Var, dict[int, Mapping[Expr, Access]]] = {var: {} for var in starts}
        for place, (readers, block) in enumerate(zip(blocks, built.blocks), len(self.positions)):
            for var in readers:
                saved[var][place] = block
        passes = list(self._boundaries(stored, saved)) if stored else []
        counts = len(self.graph.inputs), len(self.graph.outputs)
        loader = functools.partial(_load, built.executable, counts, passes)
        return Programs(loader, self._groups(built.kernels), bool(computation.updated))

    def _numbers(self) -> list[int]:
        """Which outputs need no tensor. A backward pass may read any of them."""
        outputs = () if self.computation.gradients else self.computation.outputs
        return [k for k, var in enumerate(outputs) if var in self.graph.numbers]

    def _groups(self, roots: list[list[Expr]]) -> list[list[int]]:
        return attribution.by_kernel(self.graph.nodes, self.computation.values, roots)

    def _boundaries(
        self, stored: ForwardStorage, blocks: Mapping[Var, SavedBlocks]
    ) -> Iterator[GradientBoundary]:
        computation, places = self.computation, self.positions
        context = SegmentContext(
            self.graph.symbols, self.target, computation.lineage, computation.coupled
        )
        ends = {value: places[var] for value, var in computation.names.items()}
        values = {var: value for value, var in computation.names.items()}
        computed, tapes = set(reachable(computation.forward)), EagerTapes(self.graph, places)
        free_place = len(places) + len(set[int]().union(*blocks.values()))
        for result, (seed, final, marked) in computation.gradients.items():
            upstream = hook_order.upstream_of(result, self.makers, final)
            tensors = {x: places[var] for x, var in stored.starts[result].tensors.items()}
            yield GradientBoundary(
                context,
                places[result],
                marked.result,
                seed,
                ends,
                {places[var]: values[var] for var in upstream},
                Residuals(tensors, blocks[result], computed, stored.named),
                free_place,
                tape=tapes.of(result, upstream, computation.saved_tensors[result]),
                gradients={places[var]: value for var, value in marked.values.items()},
                final_gradients={places[var]: value for var, value in final.items()},
            )


def _blocks(starts: Mapping[Var, ResidualPlan]) -> dict[tuple[Var, ...], list[Expr]]:
    """The saved values by the backward passes that read them, so that each holds only its own."""
    readers: dict[Expr, tuple[Var, ...]] = {}
    for var, start in starts.items():
        readers.update((value, (*readers.get(value, ()), var)) for value in start.saved)
    blocks: dict[tuple[Var, ...], list[Expr]] = {}
    for value in sorted(readers, key=lambda value: value.serial):
        blocks.setdefault(readers[value], []).append(value)
    return blocks


def _load(forward: Executable, counts: tuple[int, int], passes: Sequence[GradientBoundary]) -> Any:
    bridges = [each.bridge() for each in passes]
    return functools.partial(_run, load(forward), *counts, bridges) if bridges else load(forward)


def _run(
    forward: Callable[..., Any], inputs: int, outputs: int, bridges: Sequence[Bridge], *args: Any
) -> Any:
    if (results := forward(*args)) is None:
        return None
    bridge.attach(bridges, tensors := [*args[:inputs], *results], args[inputs:])
    return tensors[inputs : inputs + outputs]
