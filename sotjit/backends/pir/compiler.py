"""The backend on Paddle's executor. Runs of pure nodes become programs; the rest stay eager."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from sotjit.backends import eager
from sotjit.backends.joinable import joinable
from sotjit.backends.pir.program import Forward
from sotjit.graph import aliases, data_sizes, subgraphs
from sotjit.graph.dtypes import DTYPES, FLOATS
from sotjit.graph.ir import Compiled, Graph, Node, Var, leaves
from sotjit.graph.sizes import Sym, hint
from sotjit.host import locks
from sotjit.paddle_compat.autograd import bridge
from sotjit.paddle_compat.pir import statically

MAX_SHAPES = 16  # Programs have fixed sizes. A segment keeps those of this many recent shapes.


def compile_graph(graph: Graph) -> Compiled:
    chosen = _chosen(graph)
    runs = itertools.groupby(graph.nodes, lambda node: (node in chosen, node.grad_enabled))
    wanted, groups = set(graph.outputs), []
    calls: list[Node] = []
    for nodes in reversed([list(nodes) for _, nodes in runs]):
        if nodes[0] in chosen:
            groups.append(nodes)
            part = _part(graph, nodes, wanted)
            nodes = [subgraphs.call_of(part, "program", _PirSegment(part))] if part.outputs else []
        calls += reversed(nodes)
        wanted.update(var for node in nodes for var in node.inputs)
    outer = dataclasses.replace(graph, nodes=calls[::-1])
    return Compiled(eager.compile_graph(outer).run, groups[::-1])


def _part(graph: Graph, nodes: list[Node], wanted: set[Var]) -> Graph:
    part = subgraphs.extract(graph, nodes, wanted)
    return dataclasses.replace(part, grad_enabled=nodes[0].grad_enabled)


def _chosen(graph: Graph) -> set[Node]:
    """Return the nodes to run in programs. A view stays eager if its aliasing could be seen."""
    # A program has fixed sizes, and a data size changes with each call.
    varying = data_sizes.defined_by(graph.nodes)
    pure = filter(_is_pure, joinable(graph.nodes))
    candidates = [x for x in pure if varying.isdisjoint(data_sizes.symbols_of(x))]
    chosen = statically(lambda: {node for node in candidates if _builds(graph, node)})
    base, mutable = aliases.bases(graph), aliases.mutable(graph)
    if not mutable.isdisjoint(graph.inputs):  # Any two inputs may share memory.
        mutable.update(graph.inputs)
    views = [node for node in graph.nodes if node.views and node.inputs]
    exposed = {base[var] for var in mutable}
    exposed.update(base[var] for var in graph.outputs if base[var] is not var)
    exposed.update(base[node.inputs[0]] for node in views if node not in chosen)
    return chosen.difference(node for node in views if base[node.inputs[0]] in exposed)


def _is_pure(node: Node) -> bool:
    if not node.rule_applies or node.writes or node.random or node.fallible:
        return False
    results = [var.meta for var in node.outputs if var]
    metas = [var.meta for var in node.inputs] + results
    if any(meta.dtype not in DTYPES or {None, 0} & set(meta.shape) for meta in metas):
        return False
    if any(meta.device != "cpu" for meta in metas):  # A program's results arrive on the CPU.
        return False
    joinable = node.grad_enabled  # A view made without gradients still asks for one.
    joinable &= all(meta.stop_gradient or meta.dtype in FLOATS for meta in metas)
    if not node.op.static or not (joinable or all(meta.stop_gradient for meta in results)):
        return False
    # PIR passes many numbers as float32, whatever the tensors are.
    single = all(meta.dtype == "float32" for meta in metas)
    return single or all(map(_fits_float32, leaves(node.params)))


def _fits_float32(leaf: Any) -> bool:
    if isinstance(leaf, int | float | np.number):
        return bool(np.abs(leaf) <= 2**24 and float(np.float32(leaf)) == leaf)
    return not isinstance(leaf, Sym)


def _builds(graph: Graph, node: Node) -> bool:
    part = _part(graph, [node], set(filter(None, node.outputs)))
    try:
        _specialise(part, tuple(map(hint, graph.symbols)))
    except Exception:  # Paddle's static ops refuse an argument with errors of any class.
        return False
    return True


class _PirSegment:
    """Runs consecutive pure nodes as one PIR program, which is built for each set of sizes."""

    def __init__(self, graph: Graph) -> None:
        self.count, self.results = len(graph.inputs), len(graph.outputs)
        self.specialised = functools.lru_cache(MAX_SHAPES)(
            lambda numbers, _: statically(lambda: _specialise(graph, numbers))
        )

    def __call__(self, *args: Any) -> Sequence[Any]:
        inputs, numbers = args[: self.count], args[self.count :]
        forward, bridges = self.specialised(numbers, repr(numbers))  # 0.0 equals -0.0.
        bridge.attach(bridges, tensors := [*inputs, *forward(*inputs)], ())
        return tensors[self.count : self.count + self.results]


def _specialise(graph: Graph, numbers: tuple[Any, ...]) -> tuple[Forward, list[bridge.Bridge]]:
    """Build the forward program for these values of the symbols, and a bridge for each result.

    The program returns the graph's outputs, and then the residuals.
    """
    forward = Forward(graph, dict(zip(graph.symbols, numbers)))
    for var in graph.outputs:
        forward.fetch(forward.values[var])
    indices = {var: at for at, var in enumerate(graph.inputs + graph.outputs)}
    base, bridges, saved = aliases.bases(graph), [], {}
    for result in (var for var in graph.outputs if not var.meta.stop_gradient):
        gradient, recipe = forward.gradient(result), _recipe(graph, result)
        saved_tensors = {var for node in recipe.nodes for var in node.saved_tensors}
        versioned = [
            var for var in saved_tensors | {base[var] for var in saved_tensors} if var in indices
        ]
        # The caller may overwrite any other tensor, so the program saves a copy of it.
        shared = {forward.values[var].id: indices[var] for var in versioned}
        sources = [forward.values[var] for var in recipe.inputs]
        for value in (*gradient.reads, *sources):
            if value.id not in shared and value.id not in saved:
                saved[value.id] = len(graph.inputs) + forward.fetches
                forward.fetch(value)
        reads, contents = (
            [shared[v.id] if v.id in shared else saved[v.id] for v in values]
            for values in (gradient.reads, sources)
        )
        again = functools.partial(
            _first_order, _HigherOrder(recipe, numbers, (0,)), gradient.upstream
        )
        upstream, checked, inputs = (
            [indices[var] for var in part] for part in (gradient.upstream, versioned, recipe.inputs)
        )
        plain = bridge.Backward(gradient.program, reads)
        backwards = plain, bridge.Backward(again, contents + inputs)
        residuals = {*checked, *reads, *contents}
        bridges.append(_bridge(indices[result], upstream, residuals, checked, *backwards))
    return forward, bridges


def _recipe(graph: Graph, result: Var) -> Graph:
    """The nodes that make one output from the graph's inputs and other outputs."""
    return _part(graph, subgraphs.leading_to(graph.nodes, [result], graph.outputs), {result})


def _bridge(
    result: int,
    upstream: Sequence[int],
    residuals: Collection[int],
    versioned: Sequence[int],
    *backwards: bridge.Backward,
) -> bridge.Bridge:
    """Make a bridge from two functions for all gradients: without `create_graph`, and with it."""

    def backward(wanted: bridge.Indices, create_graph: bool) -> bridge.Backward:
        return bridge.select(backwards[create_graph], upstream, wanted)

    return bridge.Bridge(result, upstream, residuals, backward, lambda _: versioned)


def _first_order(
    order: _HigherOrder, upstream: Sequence[Var], seed: Any, *tensors: Any
) -> list[Any]:
    """Compute differentiable first-order gradients for `upstream`.

    `tensors` has the data of each of the recipe's inputs, and then a tensor with each one's
    history.
    """
    count = len(order.recipe.inputs)
    inputs = map(bridge.with_data, tensors[count:], tensors[:count])
    gradients = order.differentiable(seed, *inputs)
    found = {order.recipe.inputs[at]: gradient for at, gradient in zip(order.sources, gradients)}
    return [found[var] for var in upstream]


class _HigherOrder:
    """A gradient of some order under `create_graph`, as a program that recomputes `recipe`.

    `path` says which result is differentiated at each order. A nested `paddle.grad` of the eager
    calls would be simpler, but it crashes the outer one.
    """

    def __init__(self, recipe: Graph, numbers: tuple[Any, ...], path: tuple[int, ...]) -> None:
        self.recipe, self.numbers, self.path = recipe, numbers, path
        count = len(recipe.inputs)
        self.sources = [at for at, x in enumerate(recipe.inputs) if not x.meta.stop_gradient]
        self.sources += range(count, count + len(path) - 1)

    def plain(self, seed: Any, *tensors: Any) -> list[Any]:
        return self._program(*tensors, seed)

    def differentiable(self, seed: Any, *tensors: Any) -> list[Any]:
        results = self.plain(seed, *tensors)
        bridge.attach(self._bridges, joined := [*tensors, seed, *results], ())
        return joined[len(tensors) + 1 :]

    @locks.cached_property
    def _program(self) -> Forward:
        def build() -> Forward:
            program = Forward(self.recipe, dict(zip(self.recipe.symbols, self.numbers)))
            program.differentiate(self.path)
            return program

        return statically(build)

    @locks.cached_property
    def _bridges(self) -> list[bridge.Bridge]:
        reads, bridges = range(len(self.recipe.inputs) + len(self.path)), []
        for at in range(len(self.sources)):
            order = _HigherOrder(self.recipe, self.numbers, (*self.path, at))
            backwards = (bridge.Backward(f, reads) for f in (order.plain, order.differentiable))
            bridges.append(_bridge(len(reads) + at, order.sources, reads, reads, *backwards))
        return bridges
