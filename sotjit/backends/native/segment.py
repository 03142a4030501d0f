"""Compiles a segment: decides what its forward pass saves, and builds its programs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sotjit import config
from sotjit.backends import autograd, eager
from sotjit.backends.autograd import Backward, Bridge
from sotjit.backends.native import boundary, freezing, higher_order, precision
from sotjit.backends.native.lowering import Lowering
from sotjit.backends.native.runtime.frozen import Frozen
from sotjit.backends.native.runtime.loader import load
from sotjit.backends.native.schedule import fusion
from sotjit.backends.native.schedule.layout import Access
from sotjit.backends.native.target import Target
from sotjit.graph.ir import Compiled, Graph, Node, Var
from sotjit.prims import build as p
from sotjit.prims.build import Expr
from sotjit.prims.passes import batching
from sotjit.prims.passes.simplify import simplify


class Segment:
    """The compiler of a graph whose nodes are all native. `final` maps values as they were lowered
    to their forms after all rewrites."""

    def __init__(self, graph: Graph, options: config.Options, target: Target) -> None:
        self.graph, self.options, self.target = graph, options, target
        self.lowering = lowering = Lowering(graph, options.precision)
        self.inputs = list(lowering.inputs.values())
        self.results = list(dict.fromkeys([*graph.outputs, *lowering.backwards]))
        # Where the tensors are in the list that the bridges get.
        self.numbers = {var: k for k, var in enumerate(graph.inputs + self.results)}
        self.places = {value: self.numbers[var] for value, var in lowering.names.items()}
        self.forward = [lowering.values[var] for var in self.results + lowering.updated]
        self.forward += lowering.checks
        self.backward = [g for each in lowering.backwards.values() for g in each.gradients.values()]
        self.final = simplify(self.forward + self.backward)
        self._rewrite(batching.batch_steps(self.final.values()))
        if options.precision != "fp32":
            roots, lasting = self._storage()
            lasting.update(map(boundary.under_reshapes, self._outputs()))
            dtype = precision.half_dtype(options.precision)
            self._rewrite(precision.store_in_half(self.final.values(), roots, lasting, dtype))

    def _outputs(self) -> list[Expr]:
        return [self.final[self.lowering.values[var]] for var in self.results]

    def _rewrite(self, new: Mapping[Expr, Expr]) -> None:
        self.final = {value: new[old] for value, old in self.final.items()}

    def _storage(self) -> tuple[set[Expr], set[Expr]]:
        """The roots of the forward pass, and the values that the backward passes start from."""
        results = [self.final[value] for value in self.forward]
        values = p.reachable([*results, *self.inputs])
        roots = fusion.choose_roots(
            values, map(p.viewed, map(boundary.under_reshapes, results)), ()
        )
        known = set(values)
        wanted = p.reachable((self.final[value] for value in self.backward), known)
        kept = set().union(*self.lowering.kept.values())
        free = {value for var, value in self.lowering.inputs.items() if var in kept}
        weights = free.intersection(map(self.lowering.inputs.get, self.graph.parameters))
        return roots, fusion.choose_saved(known.intersection(wanted), roots, free, weights) - free

    def compile(self) -> Compiled:
        graph, lowering, outputs = self.graph, self.lowering, self._outputs()
        checks = list(dict.fromkeys(self.final[check] for check in lowering.checks))
        if self.options.freeze and graph.parameters and not (self.backward or lowering.updated):
            return Compiled(self._frozen(outputs, checks), [graph.nodes])

        saved = sorted(self._storage()[1], key=lambda x: x.serial) if self.backward else []
        changes = [(lowering.inputs[x], self.final[lowering.values[x]]) for x in lowering.updated]
        built = boundary.build(
            self.inputs, outputs, graph.symbols, self.target, checks, changes, saved
        )
        run = load(built.executable)
        if self.backward or lowering.updated:
            bridges = [self._bridge(cut, built.saved) for cut in lowering.backwards]
            run = functools.partial(_run, run, graph, bridges)
        return Compiled(run, self._groups(built.kernels))

    def _frozen(self, outputs: list[Expr], checks: list[Expr]) -> Callable[..., Any]:
        parameters = set(self.graph.parameters)
        places = [k for k, var in enumerate(self.graph.inputs) if var in parameters]
        constant = [self.inputs[k] for k in places]
        results, derived = freezing.split(outputs + checks, constant)
        prologue = boundary.build(constant, list(derived.values()), (), self.target).executable
        outputs, checks = results[: len(outputs)], results[len(outputs) :]
        built = boundary.build(
            [*derived, *self.inputs],
            outputs,
            self.graph.symbols,
            self.target,
            checks,
            frozen=[*derived, *constant],
        )
        return Frozen(prologue, built.executable, places)

    def _groups(self, loops: list[list[Expr]]) -> list[list[Node]]:
        """The nodes by the kernel that computes their result. Others go with the node before."""
        kernels: dict[Expr, int] = {}
        for number, roots in enumerate(loops):
            for value in p.reachable(roots, kernels):
                kernels.setdefault(value, number)
        groups: dict[int, list[Node]] = {}
        number = 0
        for node in self.graph.nodes:
            if (var := node.outputs[0]) and (result := self.final.get(self.lowering.values[var])):
                number = kernels.get(result, number)
            groups.setdefault(number, []).append(node)
        return list(groups.values())

    def _bridge(self, cut: Var, saved: Mapping[Expr, Access]) -> Bridge:
        (seed, found), symbols = self.lowering.backwards[cut], self.graph.symbols

        def plain() -> Backward:
            results = [self.final[g] for g in found.values()]
            read = [value for value in p.reachable(results, saved) if value in self.places]
            read = [value for value in read if value not in saved]
            built = boundary.build([seed, *read], results, symbols, self.target, saved=saved)
            return Backward(
                load(built.executable), [self.places[x] for x in read] + [-1] * bool(saved)
            )

        def differentiable() -> Backward:
            orders = higher_order.Gradients(symbols, self.target)
            return orders.differentiable(seed, [*found.values()], self.places)

        watched = [self.numbers[var] for var in self.lowering.kept[cut] if var in self.numbers]
        upstream = [self.numbers[var] for var in found]
        orders = map(functools.cache, (plain, differentiable))
        return Bridge(self.numbers[cut], upstream, watched, *orders)


def _run(forward: Callable[..., Any], graph: Graph, bridges: Sequence[Bridge], *args: Any) -> Any:
    if (results := forward(*args)) is None:
        return eager.compile_graph(graph).run(*args)
    count = len(graph.inputs)
    tensors = autograd.attach(bridges, [*args[:count], *results], args[count:])
    return tensors[count : count + len(graph.outputs)]
