"""Builds the programs of a segment's computation, and joins them into one function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sotjit.backends import autograd
from sotjit.backends.autograd import Backward, Bridge
from sotjit.backends.native import boundary, saving
from sotjit.backends.native.higher_order import HigherOrders
from sotjit.backends.native.runtime.frozen import Frozen
from sotjit.backends.native.runtime.loader import load
from sotjit.backends.native.schedule.layout import Access
from sotjit.backends.native.target import Target
from sotjit.graph.ir import Compiled, Graph, Node, Var
from sotjit.prims import build as p
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation


class Segment:
    """A graph whose nodes are all native, and its computation after the passes."""

    def __init__(self, graph: Graph, computation: Computation, target: Target) -> None:
        self.graph, self.computation, self.target = graph, computation, target
        self.inputs = list(computation.inputs.values())
        # Where the tensors are in the list that the bridges get.
        self.numbers = {var: k for k, var in enumerate([*graph.inputs, *computation.outputs])}
        self.places = {value: self.numbers[var] for value, var in computation.names.items()}

    def compile(self) -> Compiled:
        """Its function gives None, and has done nothing, if it cannot safely update its inputs."""
        computation = self.computation
        if computation.frozen:
            return self._frozen()
        saved = saving.stored_by(computation).saved if computation.gradients else ()
        built = boundary.build(
            self.inputs,
            computation.output_values,
            self.graph.symbols,
            self.target,
            computation.checks,
            [(computation.inputs[var], computation.values[var]) for var in computation.updated],
            sorted(saved, key=lambda value: value.serial),
        )
        run: Callable[..., Any] = load(built.executable)
        if bridges := [self._bridge(var, built.saved) for var in computation.gradients]:
            run = functools.partial(_run, run, self.graph, bridges)
        return Compiled(run, self._groups(built.kernels))

    def _frozen(self) -> Compiled:
        computation, weights = self.computation, self.computation.weights
        prologue = boundary.build(weights, list(computation.derived.values()), (), self.target)
        built = boundary.build(
            [*computation.derived, *self.inputs],
            computation.output_values,
            self.graph.symbols,
            self.target,
            computation.checks,
            frozen=[*computation.derived, *weights],
        )
        places = [k for k, var in enumerate(self.graph.inputs) if var in computation.parameters]
        run = Frozen(prologue.executable, built.executable, places)
        return Compiled(run, self._groups(built.kernels))

    def _groups(self, loops: list[list[Expr]]) -> list[list[Node]]:
        """The nodes by the kernel that computes their result. Others go with the node before."""
        kernels: dict[Expr, int] = {}
        for number, roots in enumerate(loops):
            for value in p.reachable(roots, kernels):
                kernels.setdefault(value, number)
        groups: dict[int, list[Node]] = {}
        number = 0
        for node in self.graph.nodes:
            if (var := node.outputs[0]) and (result := self.computation.values.get(var)):
                number = kernels.get(result, number)
            groups.setdefault(number, []).append(node)
        return list(groups.values())

    def _bridge(self, result: Var, saved: Mapping[Expr, Access]) -> Bridge:
        gradients, symbols = self.computation.gradients[result], self.graph.symbols

        def plain() -> Backward:
            results = list(gradients.values.values())
            read = [x for x in p.reachable(results, saved) if x in self.places and x not in saved]
            built = boundary.build(
                [gradients.seed, *read], results, symbols, self.target, saved=saved
            )
            return Backward(
                load(built.executable), [self.places[x] for x in read] + [-1] * bool(saved)
            )

        def differentiable() -> Backward:
            orders = HigherOrders(symbols, self.target)
            return orders.differentiable(gradients.seed, gradients.differentiable, self.places)

        kept = self.computation.kept[result]
        watched = [self.numbers[var] for var in kept if var in self.numbers]
        upstream = [self.numbers[var] for var in gradients.values]
        orders = map(functools.cache, (plain, differentiable))
        return Bridge(self.numbers[result], upstream, watched, *orders)


def _run(forward: Callable[..., Any], graph: Graph, bridges: Sequence[Bridge], *args: Any) -> Any:
    if (results := forward(*args)) is None:
        return None
    count = len(graph.inputs)
    tensors = autograd.attach(bridges, [*args[:count], *results], args[count:])
    return tensors[count : count + len(graph.outputs)]
