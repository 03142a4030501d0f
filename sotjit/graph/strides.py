"""Works out what a tensor's strides would allow in eager, from the views that lead to it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable

import paddle

from sotjit.graph import eager_probe, sizes
from sotjit.graph.builder import GraphBuilder
from sotjit.graph.ir import Node, Var, leaves
from sotjit.graph.ops.indexing import keys_of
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
    node, var, views = _views_leading_to(var, builder.nodes)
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
    tensor = None if _has_symbols(var, views) else _replay_views(var, views)
    return None if tensor is None else bool(tensor.is_contiguous())


def can_view(builder: GraphBuilder, result: Var) -> bool:
    """Whether the `view` that gives `result` surely works in eager, as `y.T.view([-1])` does not.

    Only a view of a tensor that the graph makes is judged. The backends leave the others to Paddle.
    """
    _, start, views = _views_leading_to(result, builder.alias_sets[result].views)
    if start in builder.inputs or {x.op.view for x, _ in views} <= {View.ALIAS, View.RESHAPE}:
        return True
    if _has_symbols(start, views):
        return _merges_only_adjacent(builder, start, views)
    try:
        return _replay_views(start, views) is not None or _merges_only_adjacent(
            builder, start, views
        )
    except ValueError:
        return False


def _merges_only_adjacent(builder: GraphBuilder, start: Var, views: list[tuple[Node, Var]]) -> bool:
    """Whether the last view merges only axes that are known to follow each other in memory.

    Those are the last axes of a contiguous tensor, as far back as no subscript has touched them.
    """
    *earlier, (last, result) = views
    dense = len(start.meta.shape)  # So many of the last axes can be merged.
    for node, var in earlier:
        keys, rank = keys_of(node), len(node.inputs[0].meta.shape)
        if node.op.view in (View.ALIAS, View.RESHAPE) and dense >= rank:
            dense = len(var.meta.shape)
        elif keys and all(type(key) is slice or type(sizes.hint(key)) is int for key in keys):
            cuts = [(at, key) for at, key in enumerate(keys) if key != slice(None)]
            for at, key in cuts:
                dense = min(dense, rank - at - (type(key) is not slice or key.step is not None))
        else:
            dense = 0
    before, after = last.inputs[0].meta.shape, result.meta.shape
    if None in (*before, *after):
        return False
    # Each other border between two axes must also be one of the result's.
    kept = {sizes.hint(x): x for x in itertools.accumulate(after, operator.mul, initial=1)}
    borders = [*itertools.accumulate(before[:-1], operator.mul)][: len(before) - dense]
    holds = builder.assumptions.holds
    return all(sizes.hint(x) in kept and holds("eq", x, kept[sizes.hint(x)]) for x in borders)


def _has_symbols(start: Var, views: list[tuple[Node, Var]]) -> bool:
    numbers = [*start.meta.shape, *leaves([(node.args, node.kwargs) for node, _ in views])]
    return any(isinstance(x, Sym) for x in numbers)


def _views_leading_to(
    var: Var, nodes: Iterable[Node]
) -> tuple[Node | None, Var, list[tuple[Node, Var]]]:
    """The tensor that `var` is a view of, after its node if any, and each view with its result."""
    producers = {x: node for node in nodes for x in node.outputs}
    views: list[tuple[Node, Var]] = []
    while (node := producers.get(var)) and node.views and not node.op.returns_argument:
        views.insert(0, (node, var))
        var = node.inputs[0]
    return node, var, views


def _replay_views(start: Var, views: list[tuple[Node, Var]]) -> paddle.Tensor | None:
    """Run a chain of views on a contiguous tensor, unless a tensor's data decides the strides."""
    if None in start.meta.shape or any(len(node.inputs) > 1 for node, _ in views):
        return None
    tensor = paddle.empty(start.meta.shape, start.meta.dtype, device="cpu")
    for node, result in views:
        if node.op.writes is not Writes.FLAG:
            results = leaves(eager_probe.run(node, {node.inputs[0]: tensor}))
            tensor = dict(zip(node.outputs, results))[result]
    return tensor
