"""Cuts a graph into pipeline stages by its marks."""

from __future__ import annotations

import collections
import graphlib
from collections.abc import Collection
from dataclasses import dataclass, replace

from sotjit.graph import aliases, subgraphs
from sotjit.graph.ir import Graph, Node, Var
from sotjit.parallel.capture import PlanError, where


@dataclass(eq=False)
class Stage:
    """One stage of a pipeline: a subgraph, and the rank that runs it."""

    number: int
    rank: int
    graph: Graph


class _StageOrder:
    """The dependencies between pipeline stages, each with a pair of nodes for error messages."""

    def __init__(self) -> None:
        self.links: dict[tuple[int, int], tuple[Node, Node]] = {}

    def feeds(self, source: int, target: int) -> bool:
        reached, size = {source}, 0
        while size != len(reached):
            size = len(reached)
            reached |= {after for before, after in self.links if before in reached}
        return target != source and target in reached

    def last(self, stages: Collection[int]) -> int:
        return max(stages, key=lambda s: (not any(self.feeds(s, other) for other in stages), s))

    def first(self, stages: Collection[int]) -> int:
        return min(stages, key=lambda s: (any(self.feeds(other, s) for other in stages), s))

    def sort(self, stages: Collection[int]) -> list[int]:
        before = {s: sorted(a for a, b in self.links if b == s) for s in sorted(stages)}
        try:
            return list(graphlib.TopologicalSorter(before).static_order())
        except graphlib.CycleError as error:
            cycle = error.args[1]
        links = (
            f"stage {a} ({where(self.links[a, b][0])}) "
            f"feeds stage {b} ({where(self.links[a, b][1])})"
            for a, b in zip(cycle, cycle[1:])
        )
        raise PlanError(f"the stages depend on each other in a cycle: {'; '.join(links)}")


def cut(graph: Graph) -> list[Stage]:
    """Cut a graph into its pipeline stages, in topological order."""
    numbers, order = _assign(graph)
    _require_private_writes(graph, numbers)
    stages = []
    for number in order.sort(set(numbers.values())):
        nodes = [node for node in graph.nodes if numbers[node] == number]
        elsewhere = (node.inputs for node in graph.nodes if numbers[node] != number)
        part = subgraphs.extract(graph, nodes, set(graph.outputs).union(*elsewhere))
        for node in nodes:
            if any(var in part.outputs and None in var.meta.shape for var in node.outputs if var):
                raise PlanError(f"{where(node)} leaves its stage with a size that depends on data")
        stages.append(Stage(number, _rank(number, nodes), replace(part, symbols=[], parameters=[])))
    return stages


def _assign(graph: Graph) -> tuple[dict[Node, int], _StageOrder]:
    """Give each node a stage number, and find the dependencies between the stages.

    An unmarked node joins the last stage that feeds it, or else the first stage that uses it.
    """
    producers = {var: node for node in graph.nodes for var in node.outputs}
    numbers: dict[Node, int] = {}
    order = _StageOrder()

    def link(source: Node, target: Node) -> None:
        if numbers[source] != numbers[target]:
            order.links.setdefault((numbers[source], numbers[target]), (source, target))

    users: dict[Node | None, list[Node]] = collections.defaultdict(list)
    for node in graph.nodes:
        sources = [producers[var] for var in node.inputs if producers.get(var) in numbers]
        marked = node.index if node.stage is None else node.stage
        if marked is not None or sources:
            numbers[node] = order.last({numbers[s] for s in sources}) if marked is None else marked
        for source in sources:
            link(source, node)
        for var in node.inputs:
            users[producers.get(var)].append(node)
    everything = set(numbers.values()) or {0}
    for node in reversed(graph.nodes):
        if node not in numbers:
            numbers[node] = order.first({numbers[user] for user in users[node]} or everything)
            for user in users[node]:
                link(node, user)
    return numbers, order


def _rank(number: int, nodes: list[Node]) -> int:
    named = {node.index: node for node in nodes if node.index is not None}
    if len(named) > 1:
        marks = " and ".join(f"index {index} ({where(node)})" for index, node in named.items())
        raise PlanError(f"stage {number} runs on one rank, but it has {marks}")
    return next(iter(named), number)


def _require_private_writes(graph: Graph, numbers: dict[Node, int]) -> None:
    """Raise `PlanError` if a node writes in place to a tensor that another stage reads.

    Each stage gets its own copy of a tensor, so the other stage would miss the write.
    """
    alias_sets = aliases.alias_sets(graph)
    readers: dict[Var, set[int]] = collections.defaultdict(set)
    for node in graph.nodes:
        for var in node.inputs:
            readers[var].add(numbers[node])
    for node in graph.nodes:
        for var in node.writes:
            shared = [*alias_sets[var].tensors] if alias_sets[var].views else [var]
            if set().union(*(readers[x] for x in shared)) - {numbers[node]}:
                raise PlanError(f"{where(node)} writes in place to a tensor of several stages")
