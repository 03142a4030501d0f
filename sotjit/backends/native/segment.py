"""Builds the programs of a segment's computation, and joins them into one function."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sotjit.backends import autograd, stalls
from sotjit.backends.autograd import Backward, Bridge
from sotjit.backends.native import attribution, boundary, hook_order, saving, store
from sotjit.backends.native.executable.data import Executable
from sotjit.backends.native.frozen_segment import compile_frozen
from sotjit.backends.native.higher_order import HigherOrders
from sotjit.backends.native.runtime.loader import load
from sotjit.backends.native.saving import BackwardStart
from sotjit.backends.native.schedule.layout import Access
from sotjit.backends.native.target import Target
from sotjit.graph.ir import Graph, Var
from sotjit.prims import build as p
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation


class Programs(NamedTuple):
    """`load` gives the segment's function. All of it is plain data, which `store` can keep."""

    load: Callable[[], Callable[..., Any]]
    groups: list[list[int]]  # For each kernel, the positions of its nodes.
    updates: bool  # It writes inputs.


@dataclass(frozen=True)
class _Backward:
    """The backward pass of one gradient boundary. Each form is compiled when it first runs."""

    result: int
    upstream: list[int]
    watched: list[int]
    held: set[int]
    orders: HigherOrders
    seed: Expr
    tensors: list[Expr]
    saved: list[Mapping[Expr, Access]]
    reads: list[int]
    gradients: list[Expr]
    with_markers: list[Expr]
    places: Mapping[Expr, int]
    # Another compile of the segment may lay out what it saves in another way.
    key: str = field(default_factory=lambda: store.key_of(uuid.uuid4()))

    def bridge(self) -> Bridge:
        forms = map(functools.cache, (self._plain, self._differentiable))
        return Bridge(self.result, self.upstream, self.watched, self.held, *forms)

    @stalls.timed()
    def _plain(self) -> Backward:
        if not (executable := store.load(self.key)):
            inputs, symbols, target = (
                [self.seed, *self.tensors],
                self.orders.symbols,
                self.orders.target,
            )
            built = boundary.build(inputs, self.gradients, symbols, target, saved=self.saved)
            store.save(self.key, executable := built.executable)
        return Backward(load(executable), self.reads)

    @stalls.timed()
    def _differentiable(self) -> Backward:
        return self.orders.differentiable(self.seed, self.with_markers, self.places)


class Segment:
    """A graph whose nodes are all native, and its computation after the passes."""

    def __init__(self, graph: Graph, computation: Computation, target: Target) -> None:
        self.graph, self.computation, self.target = graph, computation, target
        self.makers = {var: node for node in graph.nodes for var in node.outputs if var}
        self.inputs = list(computation.inputs.values())
        # Where the tensors are in the list that the bridges get.
        self.positions = {var: k for k, var in enumerate([*graph.inputs, *computation.outputs])}
        self.places = {value: self.positions[var] for value, var in computation.names.items()}

    def compile(self) -> Programs:
        """Its function gives None, and has done nothing, if it cannot safely update its inputs."""
        computation = self.computation
        if computation.frozen:
            frozen, kernels = compile_frozen(self.graph, computation, self.target, self._numbers())
            return Programs(frozen, self._groups(kernels), bool(computation.updated))
        starts = saving.stored_by(computation).starts if computation.gradients else {}
        blocks = _blocks(starts)
        built = boundary.build(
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
        passes = [self._backward(var, start, saved[var]) for var, start in starts.items()]
        counts = len(self.graph.inputs), len(self.graph.outputs)
        loader = functools.partial(_load, built.executable, counts, passes)
        return Programs(loader, self._groups(built.kernels), bool(computation.updated))

    def _numbers(self) -> list[int]:
        """Which outputs need no tensor. A backward pass may read any of them."""
        outputs = () if self.computation.gradients else self.computation.outputs
        return [k for k, var in enumerate(outputs) if var in self.graph.numbers]

    def _groups(self, roots: list[list[Expr]]) -> list[list[int]]:
        return attribution.by_kernel(self.graph.nodes, self.computation.values, roots)

    def _backward(
        self, result: Var, start: BackwardStart, blocks: Mapping[int, Mapping[Expr, Access]]
    ) -> _Backward:
        gradients, positions = self.computation.gradients[result], self.positions
        reads = [*(positions[var] for var in start.tensors.values()), *blocks]
        found = dict(zip(gradients.values, gradients.differentiable))
        upstream = hook_order.upstream_of(result, self.makers, found)
        watched = [positions[var] for var in self.computation.kept[result] if var in positions]
        again = (self.places.get(x) for x in p.reachable(found.values(), self.places))
        held = {*reads, *watched, *(place for place in again if place is not None)}
        return _Backward(
            positions[result],
            [positions[var] for var in upstream],
            watched,
            held,
            HigherOrders(self.graph.symbols, self.target),
            gradients.seed,
            [*start.tensors],
            [*blocks.values()],
            reads,
            [gradients.values[var] for var in upstream],
            [found[var] for var in upstream],
            self.places,
        )


def _blocks(starts: Mapping[Var, BackwardStart]) -> dict[tuple[Var, ...], list[Expr]]:
    """The saved values by the backward passes that read them, so that each holds only its own."""
    readers: dict[Expr, tuple[Var, ...]] = {}
    for var, start in starts.items():
        readers.update((value, (*readers.get(value, ()), var)) for value in start.saved)
    blocks: dict[tuple[Var, ...], list[Expr]] = {}
    for value in sorted(readers, key=lambda value: value.serial):
        blocks.setdefault(readers[value], []).append(value)
    return blocks


def _load(forward: Executable, counts: tuple[int, int], passes: Sequence[_Backward]) -> Any:
    bridges = [each.bridge() for each in passes]
    return functools.partial(_run, load(forward), *counts, bridges) if bridges else load(forward)


def _run(
    forward: Callable[..., Any], inputs: int, outputs: int, bridges: Sequence[Bridge], *args: Any
) -> Any:
    if (results := forward(*args)) is None:
        return None
    tensors = autograd.attach(bridges, [*args[:inputs], *results], args[inputs:])
    return tensors[inputs : inputs + outputs]
