"""A compiled graph as plain data, and its linking into a Python function."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Container, Mapping, Sequence, Set
from typing import Any

from sotjit.backends import eager
from sotjit.backends.native.callable_graph import CallableGraph
from sotjit.backends.native.joining import Function, join_runs
from sotjit.graph.ir import Graph, Node, Var


@dataclasses.dataclass(frozen=True)
class UnlinkedGraph:
    """A compiled graph as plain data. `link` loads its code and returns its function.

    Each node in `segments` has a `target` that loads that segment. `freed` has the outputs whose
    history a backward pass in the graph has freed.
    """

    graph: Graph
    segments: frozenset[Node]
    freed: Set[Var]

    def link(self) -> Callable[..., Sequence[Any]]:
        return self.link_with_segments()[0]

    def link_with_segments(self) -> tuple[Callable[..., Sequence[Any]], CallableGraph | None]:
        """The graph's function, and its segments if native code can call those in its place."""
        functions = functools.cache(lambda load: load())
        linked = {node: functions(node.target) for node in self.segments}
        graph, joined = join_runs(self.graph, linked, lambda part: _function_of(part, linked))
        return _function_of(graph, linked | joined, self.freed), CallableGraph.of(
            self.graph, linked
        )


def _function_of(
    graph: Graph, functions: Mapping[Node, Function], freed: Container[Var] = ()
) -> Function:
    """A function that calls a graph's nodes in turn: natively if they have one of `functions`."""
    replay, dead = eager.ReplayWriter(graph), eager.last_uses(graph)
    name_of = functools.cache(replay.constant)
    for call in graph.nodes:
        if call in functions:
            replay.set_grad_enabled(call.grad_enabled)
            function, arguments = name_of(functions[call]), replay.spell(call.args)
            replay.lines.append(f"{list(call.outputs)} = {function}{arguments}")
            replay.define_sizes(call)
        else:
            replay.call(call)
        replay.release(dead[call])
    return replay.finish(freed)
