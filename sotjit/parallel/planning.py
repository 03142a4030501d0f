"""Chooses a strategy for every op of a graph, and a layout for every tensor."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from sotjit.graph import aliases
from sotjit.graph.ir import Graph, Node, Var
from sotjit.parallel import costs, layouts, strategies
from sotjit.parallel.axes import axes_of, operands
from sotjit.parallel.capture import PlanError, dependents, where
from sotjit.parallel.layouts import Layout
from sotjit.parallel.strategies import OpSharding, Strategy

MODES = ("semi_auto", "auto")
DATASETS = ("data_parallel", "full_batch")


@dataclass(eq=False)
class Plan:
    """How a graph is sharded: a strategy for each op, a layout for each tensor, and the cost.

    `outputs` has, for each computed result that is not a scalar, the number of shards along each
    dimension.
    """

    devices: int
    mode: str
    dataset: str
    cost: float
    choices: dict[Node, OpSharding] = field(repr=False)
    stored_layouts: dict[Var, Layout] = field(repr=False)  # Each tensor as it is given or made.
    output_layouts: dict[Var, Layout] = field(repr=False)  # Each output as it is returned.
    outputs: list[tuple[int, ...]] = field(default_factory=list)

    @property
    def strategies(self) -> dict[str, Strategy]:
        """Each op's strategy by name, in program order. The second matmul is `matmul_1`."""
        found: dict[str, Strategy] = {}
        seen: collections.Counter[str] = collections.Counter()
        for node, choice in self.choices.items():
            name = f"{node.name}_{seen[node.name]}" if seen[node.name] else node.name
            found[name] = strategies.strategy_of(node, choice)
            seen[node.name] += 1
        return found

    def __str__(self) -> str:
        rows = [("op", "line", "strategy", "result", "reshards")]
        for (name, strategy), (node, choice) in zip(self.strategies.items(), self.choices.items()):
            moves = (
                f"input {at}: {_describe(self.stored_layouts[var])} -> {_describe(layout)}"
                for at, (var, layout) in enumerate(zip(operands(node), choice.inputs))
                if self.stored_layouts[var] != layout
            )
            results = ", ".join(_describe(layout) for layout in choice.outputs if layout)
            rows.append((name, str(node.lineno), str(strategy), results, "; ".join(moves)))
        widths = [max(map(len, column)) for column in zip(*rows)]
        table = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        title = f"{self.mode} plan for {self.devices} devices, {self.dataset}: cost {self.cost:.3g}"
        return "\n".join([title, *table, f"outputs: {self.outputs}"])


def _describe(layout: Layout) -> str:
    return f"{layout.splits}{' partial' if layout.summed else ''}"


class Planner:
    """Searches for the cheapest sharding plan of a graph.

    `given` has the inputs whose layout is already fixed. The planner picks the other layouts.
    """

    def __init__(
        self, graph: Graph, batch: Collection[Var], given: Mapping[Var, Layout], devices: int
    ) -> None:
        self.graph, self.batch, self.devices = graph, batch, devices
        # Memory that is written must be one tensor, so it and its views stay whole.
        self.mutable = mutable = aliases.mutable(graph)
        self.axes = {
            node: axes_of(node) if mutable.isdisjoint(node.outputs) or not node.views else []
            for node in graph.nodes
        }
        self.given = {var: _whole(var) for var in graph.inputs if var in mutable} | dict(given)
        self.fixed = strategies.users_choices(self.axes, devices)
        self.producers = {
            v: (node, at) for node in graph.nodes for at, v in enumerate(node.outputs)
        }
        self.uses: dict[Var, list[tuple[Node, int]]] = collections.defaultdict(list)
        for node in graph.nodes:
            for at, var in enumerate(operands(node)):
                self.uses[var].append((node, at))
        self.tensors = [*graph.inputs, *filter(None, self.producers)]
        self.output_layouts: dict[Var, Layout] = {}
        # Whether to shard weights that no strategy of the user's shards.
        self.splits_weights = False
        self._require_whole_writes()

    def _require_whole_writes(self) -> None:
        base = aliases.bases(self.graph)
        for node in self.graph.nodes:
            if any(base[v] in self.given and self.given[base[v]].pieces > 1 for v in node.writes):
                raise PlanError(f"{where(node)} writes to an input that is split over the ranks")

    def plan(self, mode: str, dataset: str) -> Plan:
        ways = self.devices if dataset == "data_parallel" else 1
        self.output_layouts = {
            var: layouts.by_rows(var.meta.shape, ways) for var in self.graph.outputs
        }
        varying, self.splits_weights = dependents(self.graph, self.batch), False
        semi = {
            node: strategies.data_parallel(
                node, axes, 1 if varying.isdisjoint(node.inputs) else self.devices
            )
            for node, axes in self.axes.items()
        } | self.fixed
        plans = [self._finish(semi, mode, dataset)]
        if mode == "auto":
            self.splits_weights = True
            options = {
                node: strategies.all_choices(node, axes, self.devices)
                for node, axes in self.axes.items()
                if node not in self.fixed
            }
            replicated = semi | {node: choices[0] for node, choices in options.items()}
            for start in (semi, replicated, self._greedy(options)):
                plans.append(self._finish(self._descend(dict(start), options), mode, dataset))
        return min(plans, key=lambda plan: plan.cost)

    def _finish(self, choices: dict[Node, OpSharding], mode: str, dataset: str) -> Plan:
        cost = self._cost(choices, choices, self.tensors)
        stored_layouts = {var: self._stored_layout(var, choices) for var in self.tensors}
        return Plan(self.devices, mode, dataset, cost, choices, stored_layouts, self.output_layouts)

    def _greedy(self, options: Mapping[Node, Sequence[OpSharding]]) -> dict[Node, OpSharding]:
        """Choose each op's sharding in program order, as the cheapest given the earlier choices."""
        choices: dict[Node, OpSharding] = {}
        for node in self.graph.nodes:
            self._improve(choices, node, options.get(node) or [self.fixed[node]], node.inputs)
        return choices

    def _descend(
        self, choices: dict[Node, OpSharding], options: Mapping[Node, Sequence[OpSharding]]
    ) -> dict[Node, OpSharding]:
        """Improve a plan by local search: reshard one op at a time while the cost falls."""
        before = None
        while choices != before:
            before = dict(choices)
            for node in [*options, *reversed(list(options))]:
                touched = [*node.inputs, *filter(None, node.outputs)]
                self._improve(choices, node, [choices[node], *options[node]], touched)
        return choices

    def _improve(
        self,
        choices: dict[Node, OpSharding],
        node: Node,
        among: Sequence[OpSharding],
        touched: list[Var],
    ) -> None:
        def cost(choice: OpSharding) -> int:
            choices[node] = choice
            return round(self._cost(choices, [node], dict.fromkeys(touched)))

        choices[node] = min(among, key=cost)

    def _cost(
        self, choices: Mapping[Node, OpSharding], nodes: Iterable[Node], tensors: Iterable[Var]
    ) -> float:
        total = sum(costs.compute(node, choices[node].ways) for node in nodes)
        for var in tensors:
            stored, wanted = self._stored_layout(var, choices), self._wanted(var, choices)
            wanted += [self.output_layouts[var]] if var in self.output_layouts else []
            wanted += [_whole(var)] if var in self.mutable else []
            total += costs.reshard(var, stored, wanted, self.devices)
            total += 0 if var in self.producers else costs.synchronise(var, stored, self.devices)
        return total

    def _wanted(self, var: Var, choices: Mapping[Node, OpSharding]) -> list[Layout]:
        return [choices[node].inputs[at] for node, at in self.uses[var] if node in choices]

    def _stored_layout(self, var: Var, choices: Mapping[Node, OpSharding]) -> Layout:
        """The layout in which a tensor is produced or passed in, before any resharding."""
        if var in self.producers:
            node, at = self.producers[var]
            layout = choices[node].outputs[at]
            assert layout
            return layout
        if var in self.given:
            return self.given[var]
        if asked := [layout for layout in self._wanted(var, self.fixed) if layout.pieces > 1]:
            return asked[0]
        wanted = set(self._wanted(var, choices))
        return wanted.pop() if self.splits_weights and len(wanted) == 1 else _whole(var)


def _whole(var: Var) -> Layout:
    return layouts.whole(len(var.meta.shape))
