"""Compiles a segment: lowers its nodes, differentiates them, and builds the programs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from sotjit import config
from sotjit.backends import eager
from sotjit.backends.native import (
    autograd,
    batching,
    boundary,
    freezing,
    fusion,
    gradients,
    higher_order,
    precision,
    rules,
)
from sotjit.backends.native import prims as p
from sotjit.backends.native.autograd import Backward, Bridge
from sotjit.backends.native.layout import Access
from sotjit.backends.native.prims import Value
from sotjit.backends.native.simplify import simplify
from sotjit.graph.ir import Compiled, Graph, Node, Var

# The ops whose results surely share memory with their input; for a reshape, if that is contiguous.
_VIEWS = ("transpose", "getitem", "slice", "unbind", "detach")
_RESHAPES = ("reshape", "view_shape", "flatten", "squeeze", "unsqueeze")


class _Gradients(NamedTuple):
    """The gradients for one cut, by the inputs and earlier cuts that they belong to."""

    seed: Value
    gradients: dict[Var, Value]


def _owners(graph: Graph) -> dict[Var, Var]:
    """For each tensor that a gradient passes, the cut whose backward pass handles it.

    A cut becomes one node for autograd. Every differentiable output is one, so that hooks and
    `paddle.grad` see it, and so is every tensor that two cuts share.
    """
    owners = {var: var for var in graph.outputs if not var.meta.stop_gradient}
    for node in reversed(graph.nodes):
        for owner in [owners[var] for var in node.outputs if var in owners]:
            for var in rules.operands(node):
                if not var.meta.stop_gradient and owners.setdefault(var, owner) is not owner:
                    owners[var] = var
    return owners


class _Lowering:
    """A segment's nodes as primitives. `values` and the other fields are before `simplify`."""

    def __init__(self, graph: Graph, owners: Mapping[Var, Var], mode: str) -> None:
        self.inputs = {
            x: p.parameter(x.meta.shape, x.meta.dtype, not x.meta.stop_gradient)
            for x in graph.inputs
        }
        self.values = dict(self.inputs)
        self.checks: list[Value] = []
        self.backwards: dict[Var, _Gradients] = {}
        self.names = names = {value: var for var, value in self.inputs.items()}
        for node in graph.nodes:
            before = {self.values[var] for var in rules.operands(node)}
            lowered = rules.lower(node, self.values)
            for value in p.reachable(lowered.values(), before):
                if value.op == "check":
                    self.checks.append(value)
                if value not in before:
                    value.half = precision.is_half(node, mode)
            for var, value in lowered.items():
                if owners.get(var) is var:
                    seed = p.parameter(value.shape, value.dtype, tracked=True)
                    found = gradients.differentiate(value, seed)
                    self.backwards[var] = _Gradients(seed, {names[x]: g for x, g in found.items()})
                    value = Value("cut", (value,), value.shape, value.dtype)
                    names[value] = var
                self.values[var] = value


class Segment:
    """The compiler of a graph whose nodes are all native."""

    def __init__(self, graph: Graph, options: config.Options) -> None:
        self.graph, self.options, self.owners = graph, options, _owners(graph)
        self.lowering = lowering = _Lowering(graph, self.owners, options.precision)
        self.results = list(dict.fromkeys([*graph.outputs, *lowering.backwards]))
        self.updated = [
            var for var in graph.inputs if lowering.values[var] is not lowering.inputs[var]
        ]
        self.kept = self._kept()
        all_kept = set().union(*self.kept.values())
        self.reread = [var for var in graph.inputs if var in all_kept]
        self.inputs = list(lowering.inputs.values())
        # Where the tensors are in the list that the bridges get.
        self.numbers = {var: k for k, var in enumerate(graph.inputs + self.results)}
        self.places = {value: self.numbers[var] for value, var in lowering.names.items()}
        self.forward = [
            *(lowering.values[var] for var in self.results + self.updated),
            *lowering.checks,
        ]
        self.backward = [g for each in lowering.backwards.values() for g in each.gradients.values()]
        self.final = simplify(self.forward + self.backward)
        self._rewrite(batching.batch_steps(self.final.values()))
        if options.precision != "fp32":
            roots, saved = self._storage()
            lasting = saved | {
                boundary.under_reshapes(self.final[lowering.values[x]]) for x in self.results
            }
            dtype = precision.half_dtype(options.precision)
            self._rewrite(precision.store_in_half(self.final.values(), roots, lasting, dtype))

    def _rewrite(self, new: Mapping[Value, Value]) -> None:
        self.final = {value: new[old] for value, old in self.final.items()}

    def _kept(self) -> dict[Var, set[Var]]:
        """For each cut, the tensors whose memory eager's backward pass would read."""
        kept: dict[Var, set[Var]] = {cut: set() for cut in self.lowering.backwards}
        bases: dict[Var | None, Var] = {}
        strided: set[Var | None] = set()
        for node in self.graph.nodes:
            source = node.inputs[0] if len(node.inputs) == 1 else None
            if source and (
                node.name in _VIEWS or (node.name in _RESHAPES and source not in strided)
            ):
                bases.update(dict.fromkeys(node.outputs, bases.get(source, source)))
                strided.update(node.outputs if node.name in _VIEWS else ())
            for cut in {self.owners[var] for var in node.outputs if var in self.owners}:
                kept[cut].update(
                    x for var in rules.kept_by(node) for x in (var, bases.get(var, var))
                )
        return {cut: tensors.difference(self.updated) for cut, tensors in kept.items()}

    def _storage(self) -> tuple[set[Value], set[Value]]:
        """The roots of the forward pass, and the values that the backward passes start from."""
        results = [self.final[value] for value in self.forward]
        values = p.reachable([*results, *self.inputs])
        roots = fusion.choose_roots(
            values, map(p.viewed, map(boundary.under_reshapes, results)), ()
        )
        known = set(values)
        wanted = p.reachable((self.final[value] for value in self.backward), known)
        free = {self.lowering.inputs[var] for var in self.reread}
        return roots, fusion.choose_saved(known.intersection(wanted), roots, free) - free

    def compile(self) -> Compiled:
        graph, lowering = self.graph, self.lowering
        outputs = [self.final[lowering.values[var]] for var in self.results]
        checks = list(dict.fromkeys(self.final[check] for check in lowering.checks))
        if self.options.freeze and graph.parameters and not (self.backward or self.updated):
            return Compiled(self._frozen(outputs, checks), [graph.nodes])

        saved = sorted(self._storage()[1], key=lambda x: x.serial) if self.backward else []
        changes = [(lowering.inputs[x], self.final[lowering.values[x]]) for x in self.updated]
        built = boundary.build(self.inputs, outputs, graph.symbols, checks, changes, saved)
        run = built.program.function()
        if self.backward or self.updated:
            bridges = [self._bridge(cut, built.saved) for cut in lowering.backwards]
            run = functools.partial(_run, run, graph, bridges)
        return Compiled(run, self._groups(built.kernels))

    def _frozen(self, outputs: list[Value], checks: list[Value]) -> Callable[..., Any]:
        parameters = set(self.graph.parameters)
        places = [k for k, var in enumerate(self.graph.inputs) if var in parameters]
        constant = [self.inputs[k] for k in places]
        results, derived = freezing.split(outputs + checks, constant)
        prologue = boundary.build(constant, list(derived.values()), ()).program.function()
        outputs, checks = results[: len(outputs)], results[len(outputs) :]
        built = boundary.build([*derived, *self.inputs], outputs, self.graph.symbols, checks)
        return freezing.Frozen(prologue, built.program, places)

    def _groups(self, loops: list[list[Value]]) -> list[list[Node]]:
        """The nodes by the kernel that computes their result. Others go with the node before."""
        kernels: dict[Value, int] = {}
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

    def _bridge(self, cut: Var, saved: Mapping[Value, Access]) -> Bridge:
        (seed, found), symbols = self.lowering.backwards[cut], self.graph.symbols

        def plain() -> Backward:
            results = [self.final[g] for g in found.values()]
            read = [value for value in p.reachable(results, saved) if value in self.places]
            read = [value for value in read if value not in saved]
            function = boundary.build(
                [seed, *read], results, symbols, saved=saved
            ).program.function()
            return Backward(function, [self.places[x] for x in read] + [-1] * bool(saved))

        def differentiable() -> Backward:
            return higher_order.differentiable(seed, [*found.values()], self.places, symbols)

        watched = [self.numbers[var] for var in self.kept[cut] if var in self.numbers]
        upstream = [self.numbers[var] for var in found]
        orders = map(functools.cache, (plain, differentiable))
        return Bridge(self.numbers[cut], upstream, watched, *orders)


def _run(forward: Callable[..., Any], graph: Graph, bridges: Sequence[Bridge], *args: Any) -> Any:
    if (results := forward(*args)) is None:
        return eager.compile_graph(graph).run(*args)
    count = len(graph.inputs)
    tensors = autograd.attach(bridges, [*args[:count], *results], args[count:])
    return tensors[count : count + len(graph.outputs)]
