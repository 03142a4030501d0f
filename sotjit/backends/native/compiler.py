"""Compiles a graph to a function that calls its segments and the eager nodes between them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Container, Mapping, Sequence, Set
from typing import Any

from sotjit import config
from sotjit.backends import eager, fallbacks
from sotjit.backends.native import partition, passes, puts, training
from sotjit.backends.native.dropout import separate_draw
from sotjit.backends.native.lowering import lower_segment
from sotjit.backends.native.runtime import threads
from sotjit.backends.native.segment import Segment
from sotjit.backends.native.target import Target
from sotjit.backends.native.visibility import updates
from sotjit.graph import subgraphs, tapes
from sotjit.graph.ir import Compiled, Graph, Node, Var
from sotjit.prims.lowerings import Lowering


@dataclasses.dataclass(frozen=True)
class Outline:
    """A compiled graph that is not yet linked. The `target` of each of its `segments` loads it."""

    graph: Graph
    segments: frozenset[Node]
    spent: Set[Var]

    def link(self) -> Callable[..., Sequence[Any]]:
        replay, dead = eager.Replay(self.graph), eager.last_uses(self.graph)
        for call in self.graph.nodes:
            if call in self.segments:
                replay.set_grad_enabled(call.grad_enabled)
                function, arguments = replay.constant(call.target()), replay.spell(call.args)
                replay.lines.append(f"{list(call.outputs)} = {function}{arguments}")
            else:
                replay.call(call)
            replay.release(dead[call])
        return replay.finish(self.spent)


def target_for(options: config.Options) -> Target:
    host = Target.host(threads.available(options.threads))
    return dataclasses.replace(host, fast_math=options.fast_math)


def compile_graph(graph: Graph, options: config.Options) -> Compiled:
    outline, groups = outline_of(graph, options)
    return Compiled(outline.link(), groups)


def outline_of(
    graph: Graph, options: config.Options, eager_nodes: Container[Node] = ()
) -> tuple[Outline, list[list[Node]]]:
    """Also gives the nodes that run natively, by kernel."""
    target = target_for(options)
    steps = training.prepared(graph) if tapes.trains(graph.nodes) else puts.prepared(graph)
    originals = {part: original for node, original in steps.items() for part in separate_draw(node)}
    graph = dataclasses.replace(graph, nodes=list(originals))
    native, parts = partition.plan(graph, options.precision, eager_nodes)
    wanted, numbers, calls = set(graph.outputs), set(graph.numbers), []
    groups: list[list[Node]] = []
    for part in reversed(parts):
        if isinstance(part, list):
            segment = subgraphs.extract(graph, part, wanted, lambda node: native[node].operands)
            segment.numbers = [var for var in segment.outputs if var in numbers]
            part, kernels = _compile_segment(segment, native, options, target)
            groups[:0] = (
                list(dict.fromkeys(map(originals.__getitem__, kernel))) for kernel in kernels
            )
        calls.append(part)
        wanted.update(part.inputs)
        numbers.difference_update(part.inputs)
    segments = frozenset(call for call in calls if call not in originals)
    spent = tapes.spent(graph.nodes).intersection(graph.outputs)
    return Outline(dataclasses.replace(graph, nodes=calls[::-1]), segments, spent), groups


def _compile_segment(
    segment: Graph, lowered: Mapping[Node, Lowering], options: config.Options, target: Target
) -> tuple[Node, Sequence[Sequence[Node]]]:
    """The segment as one call, and its nodes by kernel."""
    # Autograd's nodes are made in the segment's grad mode.
    segment.grad_enabled |= any(not var.meta.stop_gradient for var in segment.outputs)
    computation = passes.run(lower_segment(segment, lowered, options))
    compiled = Segment(segment, computation, target).compile()
    if not computation.updated:
        return subgraphs.call_of(segment, "segment", compiled.load), compiled.groups
    # The eager calls also take tensors of which the native code needs only the shape.
    taken = set(segment.inputs)
    more = [x for x in subgraphs.extract(segment, segment.nodes, ()).inputs if x not in taken]
    whole = dataclasses.replace(segment, inputs=more + segment.inputs)
    other = functools.partial(_without_updates, whole, options)
    return subgraphs.call_of(
        whole, "segment", functools.partial(_or_else, compiled.load, len(more), other)
    ), compiled.groups


def _without_updates(graph: Graph, options: config.Options) -> Callable[..., Any]:
    """For tensors that native code cannot write. Puts are as quick when they are eager calls."""
    writers = [node for node in graph.nodes if updates(node)]
    if all(node.op.puts for node in writers):
        return outline_of(graph, options, writers)[0].link()
    reason = (
        f"the ops compiled with this {writers[0].name} run eagerly, as a tensor that they update "
        "is strided or shares memory with another input"
    )
    hint = "Give each updated tensor, such as a running mean, contiguous memory of its own."
    fallbacks.announce(fallbacks.Fallback(writers[0], reason, hint))
    return eager.compile_graph(graph).run


def _or_else(
    load: Callable[[], Callable[..., Any]], skipped: int, other: Callable[[], Callable[..., Any]]
) -> Callable[..., Any]:
    """Calls the segment without the first inputs, and the other function if that gives None."""
    run, replay = load(), functools.cache(other)

    def call(*args: Any) -> Any:
        results = run(*args[skipped:])
        return replay()(*args) if results is None else results

    return call
