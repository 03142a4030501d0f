"""Compiles a segment: lowers its nodes, differentiates them, and builds the programs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sotjit import config
from sotjit.backends import eager
from sotjit.backends.native import freezing, fusion, gradients, layout, precision, rules
from sotjit.backends.native import prims as p
from sotjit.backends.native.autograd import Bridge
from sotjit.backends.native.layout import Access, Buffer
from sotjit.backends.native.prims import Value
from sotjit.backends.native.program import Program
from sotjit.backends.native.schedule import Schedule, allocate
from sotjit.backends.native.simplify import simplify
from sotjit.graph.ir import Compiled, Graph, Node, Var
from sotjit.graph.sizes import Sym


class _Backward(NamedTuple):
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
            for var in node.inputs:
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
        self.backwards: dict[Var, _Backward] = {}
        names = {value: var for var, value in self.inputs.items()}
        for node in graph.nodes:
            before = {self.values[var] for var in node.inputs}
            lowered = rules.lower(node, self.values)
            for value in p.reachable(lowered.values(), before):
                if value.op == "check":
                    self.checks.append(value)
                if value not in before:
                    value.half = precision.is_half(node, mode)
            for var, value in lowered.items():
                if owners.get(var) is var:
                    seed = p.parameter(value.shape, value.dtype)
                    found = gradients.differentiate(value, seed)
                    self.backwards[var] = _Backward(seed, {names[x]: g for x, g in found.items()})
                    value = Value("cut", (value,), value.shape, value.dtype)
                    names[value] = var
                self.values[var] = value


def _under_reshapes(value: Value) -> Value:
    return value.args[0] if value.op in ("split", "merge") else value


def _claim(values: Sequence[Value], taken: Collection[Value]) -> dict[Value, Buffer]:
    """A fresh output for each value. It is computed right there if it can be, or else copied."""
    targets: dict[Value, Buffer] = {}
    for value in map(_under_reshapes, values):
        fixed = not value.args or value.op in p.VIEWS or value.op in layout.CHANNELS_LAST
        if fixed or value in taken or value in targets:
            value = Value("copy", (value,), value.shape, value.dtype)
        targets[value] = allocate("output", value)
    return targets


def _as_inputs(values: Sequence[Value]) -> dict[Value, Access]:
    return {value: layout.dense(allocate("input", value), value.shape) for value in values}


def _buffers(places: Mapping[Value, Access]) -> list[Buffer]:
    return [place.buffer for place in places.values() if place.buffer]


def _pure_program(
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    checks: Sequence[Value],
    symbols: Sequence[Sym],
) -> Program:
    given, targets = _as_inputs(inputs), _claim(outputs, ())
    steps = Schedule(targets, checks, given, given).steps
    return Program(
        steps, _buffers(given), list(zip(targets.values(), (x.shape for x in outputs))), symbols
    )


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
        self.forward = [
            *(lowering.values[var] for var in self.results + self.updated),
            *lowering.checks,
        ]
        self.backward = [g for each in lowering.backwards.values() for g in each.gradients.values()]
        self.final = simplify(self.forward + self.backward)
        if options.precision != "fp32":
            roots, saved = self._storage()
            lasting = saved | {
                _under_reshapes(self.final[lowering.values[x]]) for x in self.results
            }
            dtype = precision.half_dtype(options.precision)
            rounded = precision.store_in_half(self.final.values(), roots, lasting, dtype)
            self.final = {value: rounded[simple] for value, simple in self.final.items()}

    def _kept(self) -> dict[Var, set[Var]]:
        """For each cut, the tensors whose memory eager's backward pass would read."""
        kept: dict[Var, set[Var]] = {cut: set() for cut in self.lowering.backwards}
        bases: dict[Var | None, Var] = {}
        for node in self.graph.nodes:
            if node.views:
                bases.update(dict.fromkeys(node.outputs, bases.get(node.inputs[0], node.inputs[0])))
            for cut in {self.owners[var] for var in node.outputs if var in self.owners}:
                kept[cut].update(
                    x for var in rules.kept_by(node) for x in (var, bases.get(var, var))
                )
        return {cut: tensors.difference(self.updated) for cut, tensors in kept.items()}

    def _storage(self) -> tuple[set[Value], set[Value]]:
        """The roots of the forward pass, and the values that the backward passes start from."""
        results = [self.final[value] for value in self.forward]
        values = p.reachable([*results, *self.inputs])
        roots = fusion.choose_roots(values, map(p.viewed, map(_under_reshapes, results)), ())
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
        # The caller may overwrite an input that eager does not keep, so save a copy of it.
        holders = {
            x: x if x.args or x.op != "input" else Value("copy", (x,), x.shape, x.dtype)
            for x in saved
        }
        given, targets = _as_inputs(self.inputs), _claim(outputs, holders)
        shapes = list(zip(targets.values(), (var.meta.shape for var in self.results)))
        targets |= {holder: allocate("saved", holder) for holder in holders.values()}
        updates = {
            given[lowering.inputs[var]]: self.final[lowering.values[var]] for var in self.updated
        }
        schedule = Schedule(targets, checks, given, given, updates)
        self.saved = {value: schedule.storage[holder] for value, holder in holders.items()}
        program = Program(
            schedule.steps, _buffers(given), shapes, graph.symbols, _buffers(self.saved), saves=True
        )
        run = program.function()
        if self.backward or self.updated:
            run = functools.partial(_run, run, graph, [*map(self._bridge, lowering.backwards)])
        return Compiled(run, self._groups(schedule))

    def _frozen(self, outputs: list[Value], checks: list[Value]) -> Callable[..., Any]:
        parameters = set(self.graph.parameters)
        places = [k for k, var in enumerate(self.graph.inputs) if var in parameters]
        constant = [self.inputs[k] for k in places]
        results, derived = freezing.split(outputs + checks, constant)
        prologue = _pure_program(constant, list(derived.values()), (), ()).function()
        outputs, checks = results[: len(outputs)], results[len(outputs) :]
        program = _pure_program([*derived, *self.inputs], outputs, checks, self.graph.symbols)
        return freezing.Frozen(prologue, program, places)

    def _groups(self, schedule: Schedule) -> list[list[Node]]:
        """The nodes by the kernel that computes their result. Others go with the node before."""
        kernels: dict[Value, int] = {}
        for number, roots in enumerate(schedule.loops):
            for value in p.reachable(roots, kernels):
                kernels.setdefault(value, number)
        groups: dict[int, list[Node]] = {}
        number = 0
        for node in self.graph.nodes:
            if (var := node.outputs[0]) and (result := self.final.get(self.lowering.values[var])):
                number = kernels.get(result, number)
            groups.setdefault(number, []).append(node)
        return list(groups.values())

    @functools.cached_property
    def _places(self) -> dict[Var, int]:
        return {var: k for k, var in enumerate(self.graph.inputs + self.results)}

    def _bridge(self, cut: Var) -> Bridge:
        places, (seed, found) = self._places, self.lowering.backwards[cut]
        results = [self.final[g] for g in found.values()]
        inputs = {self.lowering.inputs[var]: var for var in self.reread}
        read = [value for value in p.reachable(results, self.saved) if value in inputs]
        return Bridge(
            result=places[cut],
            upstream=[places[var] for var in found],
            watched=[places[var] for var in self.kept[cut] if var in places],
            reads=[*(places[inputs[value]] for value in read), *[len(places)] * bool(self.saved)],
            compile_backward=functools.partial(self._compile_backward, [seed, *read], results),
            recipe=functools.partial(self._recipe, cut),
        )

    def _compile_backward(self, inputs: list[Value], results: list[Value]) -> Callable[..., Any]:
        given, targets = _as_inputs(inputs), _claim(results, self.saved)
        steps = Schedule(targets, (), given | self.saved, inputs[:1]).steps
        shapes = list(zip(targets.values(), (value.shape for value in results)))
        return Program(
            steps, _buffers(given), shapes, self.graph.symbols, _buffers(self.saved)
        ).function()

    def _recipe(self, cut: Var) -> tuple[Graph, list[int]]:
        """The nodes that compute a cut from the inputs and the earlier cuts."""
        known = {*self.graph.inputs, *self.lowering.backwards} - {cut}
        needed, nodes = {cut}, []
        for node in reversed(self.graph.nodes):
            if any(var in needed and var not in known for var in node.outputs):
                needed.update(node.inputs)
                nodes.append(node)
        inputs = [var for var in self._places if var in needed and var in known]
        graph = Graph(inputs, self.graph.symbols, [*map(_without_writes, nodes[::-1])], [cut])
        return graph, [self._places[var] for var in inputs]


def _without_writes(node: Node) -> Node:
    """The node, working on copies of what it writes."""
    if not node.writes:
        return node

    def call(*args: Any, **kwargs: Any) -> Any:
        copies = (
            x.clone() if any(old is var for var in node.writes) else x
            for x, old in zip(args, node.args)
        )
        return node.target(*copies, **kwargs)

    return dataclasses.replace(node, target=call)


def _run(forward: Callable[..., Any], graph: Graph, bridges: Sequence[Bridge], *args: Any) -> Any:
    if (results := forward(*args)) is None:
        return eager.compile_graph(graph).run(*args)
    count = len(graph.inputs)
    tensors, symbols = [*args[:count], *results], args[count:]
    for bridge in bridges:
        tensors[bridge.result] = bridge.attach(tensors, symbols)
    return tensors[count : count + len(graph.outputs)]
