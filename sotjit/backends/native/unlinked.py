"""A compiled graph as plain data, and its linking into a Python function."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence, Set
from typing import Any

from sotjit.backends import eager
from sotjit.backends.native.callable_graph import CallableGraph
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
        replay, dead = eager.ReplayWriter(self.graph), eager.last_uses(self.graph)
        functions = functools.cache(lambda load: load())
        loaded = functools.cache(lambda load: replay.constant(functions(load)))
        for call in self.graph.nodes:
            if call in self.segments:
                replay.set_grad_enabled(call.grad_enabled)
                function, arguments = loaded(call.target), replay.spell(call.args)
                replay.lines.append(f"{list(call.outputs)} = {function}{arguments}")
                replay.define_sizes(call)
            else:
                replay.call(call)
            replay.release(dead[call])
        linked = {node: functions(node.target) for node in self.segments}
        return replay.finish(self.freed), CallableGraph.of(self.graph, linked)
