"""Finds which launch of an executable does the work of each graph node, for the reports."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from sotjit.graph.ir import Node, Var
from sotjit.prims import build as p
from sotjit.prims.build import Expr
from sotjit.prims.primitives import Kind
from sotjit.prims.traversal import reachable


def by_kernel(
    nodes: Sequence[Node], values: Mapping[Var, Expr], roots: Sequence[Sequence[Expr]]
) -> list[list[int]]:
    """For each launch, the positions in `nodes` of the nodes that it computes. There may be none.

    `roots` has the values that each launch stores. A node that a pass has folded away goes with its
    first reader, or else with the next node.
    """
    kernels: dict[Expr, int] = {}
    for number, some in enumerate(roots):
        for value in reachable(some, kernels):
            kernels.setdefault(value, number)
    groups: list[list[int]] = [[] for _ in roots] or [[]]
    readers, number = dict[Var | None, int](), len(groups) - 1
    for position, work in reversed([*enumerate(_work(nodes, values))]):
        node = nodes[position]
        number = kernels[work] if work in kernels else readers.get(_result(node), number)
        readers.update(dict.fromkeys(node.inputs, number))
        groups[number].append(position)
    return [group[::-1] for group in groups]


def _result(node: Node) -> Var | None:
    return next(filter(None, (*node.outputs, *node.writes)), None)


def _work(nodes: Sequence[Node], values: Mapping[Var, Expr]) -> Iterator[Expr | None]:
    """Yield the value that holds each node's main work: its compound primitive, or else its result.

    A linear layer is thus attributed to its GEMM, even if a later loop adds the bias.
    """
    seen: set[Expr] = set()
    for node in nodes:
        result = values.get(var) if (var := _result(node)) else None
        own = [x for x in reachable(filter(None, [result]), seen) if x not in seen]
        seen.update(own)
        if result and p.under_reshapes(result) in own:  # As when a reduction drops its axes.
            result = p.under_reshapes(result)
        yield next((x for x in reversed(own) if x.kind is Kind.COMPOUND), result)
