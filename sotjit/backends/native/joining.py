"""Joins each run of consecutive segments, such as a model's repeated blocks, into one native call.

    before:  h = block(x, w0);  h = block(h, w1);  y = head(h, w2)
    after:   y = joined(x, w0, w1, w2)

No Python runs between the segments then, and what passes between them needs no tensor. Joining
compiles nothing: the same code runs, so the results have the same bits.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from sotjit.backends import lazy_compiles
from sotjit.backends.native.callable_graph import CallableGraph, LinkedSegment, in_order
from sotjit.backends.native.partition.functionalize import is_version_bump
from sotjit.backends.native.runtime.frozen import DerivedInputs, WeightMemo
from sotjit.backends.native.runtime.loader import load
from sotjit.graph import sizes, subgraphs
from sotjit.graph.ir import Graph, Node

Function: TypeAlias = Callable[..., Any]

_SHORTEST_RUN = 3  # Segments.
_CALLS_BEFORE_JOINING = 3  # A graph that runs only once or twice would not repay it.


class Joined(WeightMemo):
    """The function of a graph of segments. `stepwise` calls them one by one, to the same effect."""

    def __init__(self, whole: CallableGraph, stepwise: Function) -> None:
        graph = whole.graph
        super().__init__(whole.parameter_indices)
        self.whole, self.stepwise, self.tensors = whole, stepwise, len(graph.inputs)
        self.calls = itertools.count()
        self.program: Function | None = None

    def __call__(self, *args: Any) -> Any:
        if self.program or next(self.calls) >= _CALLS_BEFORE_JOINING:
            if derived := self.derived_inputs(args):
                tensors, symbols = args[: self.tensors], args[self.tensors :]
                self.program = self.program or self._load(tensors)
                if (results := self.program(*tensors, *derived.trailing, *symbols)) is not None:
                    return results
        return self.stepwise(*args)

    def derive(self, tensors: Sequence[Any]) -> DerivedInputs | None:
        if (derived := self.whole.derived_inputs(tensors)) is None:
            return None
        return DerivedInputs((), tuple(in_order(derived)))

    @lazy_compiles.timed()
    def _load(self, tensors: Sequence[Any]) -> Function:
        whole, derived = self.whole, self.whole.derived_inputs(tensors)
        assert derived is not None
        target = whole.segments[0].executable.target
        return load(whole.routine(derived, target, whole.graph.symbols).executable)


def join_runs(
    graph: Graph, functions: Mapping[Node, Function], link: Callable[[Graph], Function]
) -> tuple[Graph, dict[Node, Function]]:
    """The graph with one node for each run of segments, and the functions of those nodes.

    `functions` has that of each segment, and `link` makes one that calls a graph's in turn.
    """
    numbers, wanted = set(graph.numbers), set(graph.outputs)

    def is_joinable(node: Node) -> bool:
        if node not in functions or not numbers.isdisjoint(node.outputs):
            return is_version_bump(node)
        segment = LinkedSegment.of(node, functions[node])
        return segment is not None and not segment.is_checked

    nodes, joined = list[Node](), dict[Node, Function]()
    for is_run, group in itertools.groupby(reversed(graph.nodes), is_joinable):
        run = [*group][::-1]
        segments, bumps = [x for x in run if x in functions], [x for x in run if x not in functions]
        if is_run and len(segments) >= _SHORTEST_RUN:
            wanted.update(var for node in bumps for var in node.inputs)
            part = _with_symbols(subgraphs.extract(graph, segments, wanted))
            whole = CallableGraph.of(part, functions)
            assert whole
            run = [subgraphs.call_of(part, "segments", Joined), *bumps]
            joined[run[0]] = Joined(whole, link(part))
        wanted.update(var for node in run for var in node.inputs)
        nodes[:0] = run
    return dataclasses.replace(graph, nodes=nodes), joined


def _with_symbols(part: Graph) -> Graph:
    """A graph of segments with the symbols that they take, which may be sizes that data decides."""
    taken = (x for node in part.nodes for x in node.args if isinstance(x, sizes.Sym))
    mode = part.nodes[0].grad_enabled
    return dataclasses.replace(part, symbols=[*dict.fromkeys(taken)], grad_enabled=mode)
