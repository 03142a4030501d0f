"""Builds the programs of a segment's computation, and joins them into one function."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sotjit.backends import autograd
from sotjit.backends.autograd import Backward, Bridge
from sotjit.backends.native import boundary, hook_order, saving
from sotjit.backends.native.executable.data import Executable
from sotjit.backends.native.higher_order import HigherOrders
from sotjit.backends.native.runtime.frozen import Frozen
from sotjit.backends.native.runtime.loader import load
from sotjit.backends.native.runtime.matrices import Matrix, Recipe
from sotjit.backends.native.saving import Start
from sotjit.backends.native.schedule.layout import Access
from sotjit.backends.native.target import Target
from sotjit.graph.ir import Graph, Node, Var
from sotjit.prims import build as p
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.primitives import PACK


class Programs(NamedTuple):
    """`load` gives the segment's function. Without gradients, it can be pickled."""

    load: Callable[[], Callable[..., Any]]
    groups: list[list[Node]]  # The nodes by kernel.


class Segment:
    """A graph whose nodes are all native, and its computation after the passes."""

    def __init__(self, graph: Graph, computation: Computation, target: Target) -> None:
        self.graph, self.computation, self.target = graph, computation, target
        self.makers = {var: node for node in graph.nodes for var in node.outputs if var}
        self.inputs = list(computation.inputs.values())
        # Where the tensors are in the list that the bridges get.
        self.numbers = {var: k for k, var in enumerate([*graph.inputs, *computation.outputs])}
        self.places = {value: self.numbers[var] for value, var in computation.names.items()}

    def compile(self) -> Programs:
        """Its function gives None, and has done nothing, if it cannot safely update its inputs."""
        computation = self.computation
        if computation.frozen:
            return self._frozen()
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
        for place, (readers, block) in enumerate(zip(blocks, built.blocks), len(self.numbers)):
            for var in readers:
                saved[var][place] = block
        bridges = [self._bridge(var, start, saved[var]) for var, start in starts.items()]
        graph = self.graph if bridges else None
        loader = functools.partial(_load, built.executable, graph, bridges)
        return Programs(loader, self._groups(built.kernels))

    def _frozen(self) -> Programs:
        computation, weights = self.computation, self.computation.weights
        packs = {x: made for x, made in computation.derived.items() if made.prim is PACK}
        others = {x: made for x, made in computation.derived.items() if x not in packs}
        prologue = boundary.build(weights, list(others.values()), (), self.target)
        built = boundary.build(
            [*others, *packs, *self.inputs],
            computation.output_values,
            self.graph.symbols,
            self.target,
            computation.checks,
            computation.updates,
            frozen=[*computation.derived, *weights],
            numbers=self._numbers(),
        )
        places = [k for k, var in enumerate(self.graph.inputs) if var in computation.parameters]
        matrices = _matrices(packs.values(), weights, self.target)
        loader = functools.partial(Frozen, prologue.executable, matrices, built.executable, places)
        return Programs(loader, self._groups(built.kernels))

    def _numbers(self) -> list[int]:
        """Which outputs need no tensor. A backward pass may read any of them."""
        outputs = () if self.computation.gradients else self.computation.outputs
        return [k for k, var in enumerate(outputs) if var in self.graph.numbers]

    def _groups(self, loops: list[list[Expr]]) -> list[list[Node]]:
        """The nodes by the kernel that computes their result. Others go with the node before."""
        kernels: dict[Expr, int] = {}
        for number, roots in enumerate(loops):
            for value in p.reachable(roots, kernels):
                kernels.setdefault(value, number)
        groups: dict[int, list[Node]] = {}
        number = 0
        for node in self.graph.nodes:
            var = next(filter(None, (*node.outputs, *node.writes)), None)
            if var and (result := self.computation.values.get(var)):
                number = kernels.get(result, number)
            groups.setdefault(number, []).append(node)
        return list(groups.values())

    def _bridge(
        self, result: Var, start: Start, blocks: Mapping[int, Mapping[Expr, Access]]
    ) -> Bridge:
        gradients, symbols, numbers = (
            self.computation.gradients[result],
            self.graph.symbols,
            self.numbers,
        )
        reads = [*(numbers[var] for var in start.tensors.values()), *blocks]
        found = dict(zip(gradients.values, gradients.differentiable))
        upstream = hook_order.upstream_of(result, self.makers, found)

        def plain() -> Backward:
            inputs, results = (
                [gradients.seed, *start.tensors],
                [gradients.values[x] for x in upstream],
            )
            built = boundary.build(inputs, results, symbols, self.target, saved=[*blocks.values()])
            return Backward(load(built.executable), reads)

        def differentiable() -> Backward:
            orders = HigherOrders(symbols, self.target)
            return orders.differentiable(gradients.seed, [found[x] for x in upstream], self.places)

        watched = [numbers[var] for var in self.computation.kept[result] if var in numbers]
        again = (self.places.get(x) for x in p.reachable(found.values(), self.places))
        held = {*reads, *watched, *(place for place in again if place is not None)}
        orders = map(functools.cache, (plain, differentiable))
        return Bridge(numbers[result], [numbers[var] for var in upstream], watched, held, *orders)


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


def _blocks(starts: Mapping[Var, Start]) -> dict[tuple[Var, ...], list[Expr]]:
    """The saved values by the backward passes that read them, so that each holds only its own."""
    readers: dict[Expr, tuple[Var, ...]] = {}
    for var, start in starts.items():
        readers.update((value, (*readers.get(value, ()), var)) for value in start.saved)
    blocks: dict[tuple[Var, ...], list[Expr]] = {}
    for value in sorted(readers, key=lambda value: value.serial):
        blocks.setdefault(readers[value], []).append(value)
    return blocks


def _load(forward: Executable, graph: Graph | None, bridges: Sequence[Bridge]) -> Any:
    return functools.partial(_run, load(forward), graph, bridges) if graph else load(forward)


def _run(forward: Callable[..., Any], graph: Graph, bridges: Sequence[Bridge], *args: Any) -> Any:
    if (results := forward(*args)) is None:
        return None
    count = len(graph.inputs)
    tensors = autograd.attach(bridges, [*args[:count], *results], args[count:])
    return tensors[count : count + len(graph.outputs)]
