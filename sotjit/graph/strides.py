"""Works out whether a tensor would be contiguous in eager, from the views that lead to it."""

from __future__ import annotations

from collections.abc import Callable

import paddle

from sotjit.graph import eager_probe
from sotjit.graph.builder import GraphBuilder
from sotjit.graph.ir import Node, Var, leaves
from sotjit.graph.schema import View, Writes
from sotjit.graph.sizes import Sym


def is_contiguous(builder: GraphBuilder, var: Var, of_input: Callable[[Var], bool]) -> bool | None:
    """Whether `var` would be contiguous in eager, or None if that cannot be known.

    `of_input` tells whether a graph input is contiguous.
    """
    if builder.open_loops:  # A carried tensor may have other strides in the next turn.
        return None
    alias_set = builder.alias_sets[var]
    # Any two inputs may be one tensor, whose strides an op can change under the other's name.
    shared = builder.inputs if alias_set.base in builder.inputs else [var]
    if any(builder.alias_sets[x].is_written for x in shared) or var.meta.device != "cpu":
        return None
    producers = {x: node for node in builder.nodes for x in node.outputs}
    views: list[tuple[Node, Var]] = []
    while (node := producers.get(var)) and node.views and not node.op.returns_argument:
        views.insert(0, (node, var))
        var = node.inputs[0]
    if not all(x.rule_applies and x.op.rule for x in (node, *dict(views)) if x):
        return None
    kinds = {x.op.view for x, _ in views if x.op.writes is not Writes.FLAG}
    start = bool(node) or of_input(var)
    if start and kinds <= {View.ALIAS, View.RESHAPE}:
        return True
    if any(x.op.returns_argument for each in shared for x in builder.alias_sets[each].views):
        return None  # It may have been made contiguous since.
    if not start:
        return False if kinds <= {View.ALIAS} else None
    return _replay_views(var, views)


def _replay_views(start: Var, views: list[tuple[Node, Var]]) -> bool | None:
    """Whether a chain of views of a contiguous tensor is contiguous, found by running them.

    Returns None if a symbol or a tensor's data decides the strides.
    """
    numbers = [*start.meta.shape, *leaves([(node.args, node.kwargs) for node, _ in views])]
    has_indices = any(len(node.inputs) > 1 for node, _ in views)
    if has_indices or None in start.meta.shape or any(isinstance(x, Sym) for x in numbers):
        return None
    tensor = paddle.empty(start.meta.shape, start.meta.dtype, device="cpu")
    for node, result in views:
        if node.op.writes is not Writes.FLAG:
            results = leaves(eager_probe.run(node, {node.inputs[0]: tensor}))
            tensor = dict(zip(node.outputs, results))[result]
    return bool(tensor.is_contiguous())
