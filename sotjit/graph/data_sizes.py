"""Data sizes: symbols for the sizes that depend on a tensor's data, and the nodes that check them.

A node *defines* such a symbol as an axis of one of its results. What the trace assumes of it cannot
be a guard, as it has no value until that node has run. It becomes a *check node* right after it:

    found = paddle.nonzero(x > 0)          t2: int64[u0, 1] = nonzero(t1)
    if len(found) < 100:                   _ = check((u0 >= 1))
        y = table[found]                   _ = check((u0 < 100))
                                           t3: float32[u0, 1, 8] = getitem(x1, t2)

A check that fails raises `CheckFailed`, and the fragment is rolled back. No effect lies between a
check and the node that it follows, so a rollback for that node also serves for the check.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import paddle

from sotjit.graph import sizes
from sotjit.graph.assumptions import Assumptions
from sotjit.graph.ir import Node, Var, leaves
from sotjit.graph.schema import OpSchema
from sotjit.graph.sizes import Sym

CHECK = OpSchema(fallible=True, gradient="", saves="", static=False)
_VALUE = OpSchema(gradient="", saves="", static=False)


class CheckFailed(Exception):
    """The data of this call does not have the sizes that the graph assumes of `symbol`."""

    def __init__(self, symbol: Sym) -> None:
        self.symbol = symbol


def check_node(condition: Sym, symbol: Sym, after: Node) -> Node:
    """A node that raises unless `condition` is true. `after` is the node that defines `symbol`."""

    def check(holds: bool) -> None:
        if not holds:
            raise CheckFailed(symbol)

    node = Node("check", check, (condition,), {}, None, (), after.grad_enabled, op=CHECK)
    node.fallible, node.filename, node.lineno = True, after.filename, after.lineno
    return node


def value_node(symbol: Sym, result: Var, after: Node) -> Node:
    """A node whose result holds a data size, for Python code that uses it after the graph."""
    node = Node("size", _as_tensor, (symbol,), {}, None, (result,), after.grad_enabled, op=_VALUE)
    node.filename, node.lineno = after.filename, after.lineno
    return node


def _as_tensor(size: int) -> paddle.Tensor:
    return paddle.full([], size, "int64")


def with_checks(
    nodes: Iterable[Node], assumptions: Assumptions, values: Mapping[Sym, Var]
) -> Iterator[Node]:
    """The nodes, and after each the checks and the `values` of the data sizes that it defines."""
    checks: dict[Sym | None, list[Sym]] = {}
    for condition in assumptions.checks:
        checks.setdefault(assumptions.latest_data_size(condition), []).append(condition)
    for node in nodes:
        yield node
        for symbol, _, _ in node.defines:
            yield from (check_node(each, symbol, node) for each in checks.get(symbol, ()))
        for symbol, _, _ in node.defines:
            if symbol in values:
                yield value_node(symbol, values[symbol], node)


def is_check(node: Node) -> bool:
    return node.op is CHECK


def is_bookkeeping(node: Node) -> bool:
    """Whether a node only checks or returns a data size, and stands for no op of the program."""
    return node.op is CHECK or node.op is _VALUE


def defined_by(nodes: Iterable[Node]) -> set[Sym]:
    return {each.symbol for node in nodes for each in node.defines}


def symbols_of(node: Node) -> set[Sym]:
    """The symbols in a node's arguments and in the shapes of its tensors."""
    tensors = [*node.inputs, *filter(None, node.outputs)]
    numbers = [*leaves((node.args, node.kwargs)), *(n for x in tensors for n in x.meta.shape)]
    return set[Sym]().union(*(sizes.symbols_in(x) for x in numbers if isinstance(x, Sym)))
