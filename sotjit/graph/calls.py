"""Turns an op call into a node with the effects that its schema declares, and no results yet."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from sotjit.graph.assumptions import Assumptions
from sotjit.graph.ir import Marks, Node, Var, leaves, map_leaves
from sotjit.graph.ops import registry
from sotjit.graph.ops.parameters import parameters_of
from sotjit.graph.schema import Writes
from sotjit.graph.sizes import Sym


class CallContext(NamedTuple):
    """The grad mode, the marks and the source line of an op call."""

    grad_enabled: bool = True
    marks: Marks = Marks()
    filename: str = ""
    lineno: int = 0


def node_for(
    target: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    context: CallContext,
    assumptions: Assumptions,
) -> Node:
    """Make the node for an op call, leaving its `outputs` empty.

    A symbolic argument is specialised unless the op's shape rule accepts a symbol there.
    """
    op, params = registry.bind(target, args, kwargs)
    fixed: object = args, kwargs
    if op.rule and params is not None:
        fixed = [params[k] for k, each in parameters_of(op.rule).items() if not each.takes_symbols]
    if values := {x: assumptions.specialise(x) for x in leaves(fixed) if isinstance(x, Sym)}:
        fix = lambda leaf: values.get(leaf, leaf) if isinstance(leaf, Sym) else leaf
        args, kwargs = map_leaves(fix, (args, kwargs))
        op, params = registry.bind(target, args, kwargs)
    node = Node(registry.name_of(target), target, tuple(args), dict(kwargs), params, (), op=op)
    node.grad_enabled, node.marks, node.filename, node.lineno = context
    written = args[:1] if op.writes else [(params or {}).get(k) for k in op.updates.split()]
    node.writes = tuple(var for var in written if isinstance(var, Var))
    node.views, node.random = bool(op.view or op.writes), op.random
    has_autograd = node.grad_enabled and op.has_results and op.writes is not Writes.FLAG
    node.fallible = (
        op.fallible
        or any(None in var.meta.shape for var in node.inputs)
        or (has_autograd and any(not var.meta.stop_gradient for var in node.writes))
    )
    return node
