"""What a trace knows of autograd's history, beyond the nodes of its graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break, Origin
from sotjit.graph import tapes
from sotjit.graph.builder import GraphBuilder
from sotjit.graph.ir import Node, Var
from sotjit.graph.schema import Writes
from sotjit.prims.lowerings.registry import rule_of
from sotjit.values.tensors import Tensor

_MOST_EAGER_PYLAYERS, _MOST_PYLAYERS = 2, 64


@dataclass(eq=False)
class PyLayerCall:
    """A call of a `PyLayer`. In the graph, the history of its results starts at new `leaves`."""

    leaves: list[Tensor]
    # Traces its `backward`: from the leaves' gradients to each input with its gradient.
    backward: Callable[[Mapping[Tensor, Tensor | None]], list[tuple[Tensor, Tensor | None]]]
    results: list[Var]  # As the caller got them.
    origin: Origin
    is_used: bool = False


class AutogradHistory:
    """The leaves, `PyLayer` calls and `recompute` regions of one trace, and the checks on them."""

    def __init__(self, builder: GraphBuilder) -> None:
        self.builder, self.nodes = builder, builder.nodes
        self.leaves: dict[Var, Tensor] = {}  # Those that a node has made, or has given a new name.
        # What has been asked of tensors with no node to show for it: `.grad`, and `stop_gradient`
        # with the count of nodes at that time.
        self.with_slots, self.flag_reads = set[Var](), dict[Var, int]()
        self.pylayer_calls: list[PyLayerCall] = []
        # Each gets the graph's outputs once the trace has ended, and may break.
        self.checks: list[Callable[[list[Var]], None]] = []
        # By recomputed region. Each breaks if running its function now would do something else.
        self.reruns: dict[int, list[Callable[[], None]]] = {}
        # The results and unused arguments of a reentrant `recompute`. Eager seeds all or none.
        self.joint_results: list[tuple[list[Var], Origin]] = []
        self.reducers: set[object] = (
            set()
        )  # Of the `DataParallel` models that await a backward pass.
        # Once gradients are on their way to it, the break for any code that would need them.
        self.delivery: Break | None = None

    @functools.cached_property
    def last_uses(self) -> dict[Var, int]:
        """Once the trace has ended, the position of the last node that takes each tensor."""
        return {var: position for position, node in enumerate(self.nodes) for var in node.inputs}

    def note(self, node: Node, results: Iterable[Tensor]) -> None:
        """Record which of a new node's results have a history, and which are leaves."""
        is_recorded_write = node.grad_enabled and node.op.writes is not Writes.FLAG
        if is_recorded_write and not self.leaves.keys().isdisjoint(node.writes):  # Eager refuses.
            raise Break(graph_breaks.AUTOGRAD, f"{node.name} on a leaf that needs a gradient")
        for tensor in results:
            if not tensor.var.meta.stop_gradient:
                tensor.has_history |= bool(tapes.differentiable_inputs(node))
                if not tensor.has_history:
                    self.leaves[tensor.var] = tensor

    def is_intact(self, tape: Sequence[Node]) -> bool:
        """Whether nothing that the tape has saved was freed or overwritten since."""
        is_freed = not tapes.freed_nodes(self.nodes).isdisjoint(tape)
        return not (is_freed or tapes.is_overwritten(self.nodes, tape, self.builder.alias_sets))

    def has_recomputed(self, tape: Iterable[Node]) -> bool:
        return any(node.marks.recomputed is not None for node in tape)

    def require_same_reruns(self, tape: Iterable[Node]) -> None:
        """Break if a recomputed function on the tape would now do something else.

        Eager's backward pass calls that function again, in the state of that time.
        """
        regions = dict.fromkeys(node.marks.recomputed for node in tape)
        for region in (each for each in self.reruns if each in regions):
            for check in self.reruns[region]:
                check()

    def require_no_zero_seeds(self, roots: list[Var]) -> None:
        """Break if an unused result of a `recompute`, which eager seeds with zeros, reaches more
        leaves.
        """
        if not self.joint_results:
            return
        tape = tapes.history_of(self.nodes, roots)
        reached = {*roots, *(var for node in tape for var in tapes.differentiable_inputs(node))}
        for results, origin in self.joint_results:
            if not reached.isdisjoint(results) and (unused := [*{*results} - reached]):
                if not reached.issuperset(
                    tapes.leaves_of(tapes.history_of(self.nodes, unused), unused)
                ):
                    raise Break(
                        graph_breaks.AUTOGRAD, "recompute with an unused result or argument", origin
                    )

    def can_differentiate(self, call: PyLayerCall, tape: Iterable[Node]) -> bool:
        """Whether a backward pass through this `PyLayer` call can be traced.

        Each call adds a `gradients` node for the whole tape. Only native ones share their work, so
        few calls are allowed if the tape has an eager op.
        """
        if call.is_used or any(self.builder.alias_sets[var].writes for var in call.results):
            return False
        is_compiled = all(rule_of(node) or node.views for node in tape)
        return len(self.pylayer_calls) <= (_MOST_PYLAYERS if is_compiled else _MOST_EAGER_PYLAYERS)

    def require_complete(self, outputs: list[Var]) -> None:
        """Break unless a later backward pass from the outputs would do what it does in eager."""
        for check in self.checks:
            check(outputs)
        if not (self.pylayer_calls or self.reruns):
            return
        freed = tapes.freed_results(self.nodes)
        live = [var for var in outputs if var not in freed]
        tape = tapes.history_of(self.nodes, live, freed)
        self.require_same_reruns(tape)
        for var in live:
            self.require_no_zero_seeds([var])
        leaves = set(tapes.leaves_of(tape, live))
        for call in self.pylayer_calls:
            if any(leaf.var in leaves for leaf in call.leaves):
                raise Break(graph_breaks.CUSTOM_GRADIENT, origin=call.origin)
