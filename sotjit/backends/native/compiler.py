"""Compiles a graph to a function that calls its segments and the eager nodes between them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from sotjit import config
from sotjit.backends import eager
from sotjit.backends.native import partition
from sotjit.backends.native.runtime import threads
from sotjit.backends.native.segment import Segment
from sotjit.backends.native.target import Target
from sotjit.graph.ir import Compiled, Graph, Node, Var
from sotjit.prims import lowerings


def _as_node(
    nodes: list[Node], graph: Graph, wanted: set[Var], options: config.Options, target: Target
) -> tuple[Node, Sequence[Sequence[Node]]]:
    """A segment as one call, which gives those of its results that are `wanted` after it."""
    made = dict.fromkeys(var for node in nodes for var in node.outputs if var)
    inputs = list(
        dict.fromkeys(var for node in nodes for var in lowerings.operands(node) if var not in made)
    )
    outputs = [var for var in made if var in wanted]
    # Autograd's nodes are made in the segment's grad mode.
    tracked = graph.grad_enabled or any(not var.meta.stop_gradient for var in outputs)
    parameters = list(set(graph.parameters).intersection(inputs))
    compiled = Segment(
        Graph(inputs, graph.symbols, nodes, outputs, tracked, parameters), options, target
    ).compile()
    arguments = (*inputs, *graph.symbols)
    return Node(
        "segment", compiled.run, arguments, {}, None, tuple(outputs), tracked
    ), compiled.groups


def compile_graph(graph: Graph, options: config.Options) -> Compiled:
    target, used = Target.host(threads.available()), partition.used_in(graph)
    originals = {
        part: node for node in graph.nodes for part in partition.separate_draws(node, used)
    }
    parts = list(partition.segments(dataclasses.replace(graph, nodes=list(originals))))
    wanted, calls = set(graph.outputs), []
    groups: list[list[Node]] = []
    for part in reversed(parts):
        if isinstance(part, list):
            part, kernels = _as_node(part, graph, wanted, options, target)
            groups[:0] = ([originals[node] for node in kernel] for kernel in kernels)
        calls.append(part)
        wanted.update(part.inputs)

    outline = dataclasses.replace(graph, nodes=calls[::-1])
    replay, dead = eager.Replay(outline), eager.last_uses(outline)
    for call in outline.nodes:
        if call in originals:
            replay.call(call)
        else:
            replay.set_grad_enabled(call.grad_enabled)
            function, arguments = replay.constant(call.target), replay.spell(call.args)
            replay.lines.append(f"{list(call.outputs)} = {function}{arguments}")
        replay.release(dead[call])
    return Compiled(replay.finish(), groups)
