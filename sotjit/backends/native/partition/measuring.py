"""Computes a size that depends on data apart from its op, so that the op itself can be native.

Native code must know all sizes before it starts. Where an op's schema has a `measure`, a cheap
eager call finds them first:

    t3: float32[u0, 8] = segment_pool(x, ids)          _: [u0, 0] = measure(ids)
    check(u0 >= 1)                               ->    check(u0 >= 1)
                                                       t3: float32[u0, 8] = segment_pool(x, ids)

Non-maximum suppression is measured afterwards instead. Its padded twin is native, and a cheap eager
call cuts that one's results to size (`graph/ops/suppression.py`).
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import paddle

from sotjit.graph import data_sizes
from sotjit.graph.ir import Definition, Meta, Node, Var
from sotjit.graph.ops import registry, suppression
from sotjit.graph.schema import OpSchema
from sotjit.paddle_compat.ops import c_ops

MEASURE = OpSchema(fallible=True, gradient="", saves="", static=False)
_CPU = paddle.CPUPlace()


def measure_first(nodes: Sequence[Node]) -> dict[Node, Node]:
    """Return the rewritten nodes in order, each mapped to the original that it came from."""
    found, waiting = dict[Node, Node](), dict[Node, Node]()
    for node in nodes:
        if not data_sizes.is_check(node):
            found |= waiting
            waiting = {}
        if node.defines and node.op.measure and node.params and node.rule_applies:
            found[_measuring(node, node.op.measure, node.params)] = node
            waiting = {replace(node, defines=()): node}
        elif node.name in suppression.TWINS and node.params and node.rule_applies:
            found |= dict.fromkeys(padded_and_cut(node, node.params), node)
        else:
            found[node] = node
    return found | waiting


def _measuring(node: Node, measure: Callable[..., Sequence[int]], params: dict[str, Any]) -> Node:
    """A node whose result has no elements, and has the sizes as its first axes."""
    symbols = [each.symbol for each in node.defines]
    return replace(
        node,
        name="measure",
        target=functools.partial(_as_shape, measure),
        args=tuple(params[name] for name in inspect.signature(measure).parameters),
        kwargs={},
        params=None,
        outputs=(Var(f"{symbols[0]}_measured", Meta((*symbols, 0), "bool")),),
        op=MEASURE,
        defines=tuple(Definition(symbol, 0, axis) for axis, symbol in enumerate(symbols)),
    )


def padded_and_cut(node: Node, params: dict[str, Any]) -> list[Node]:
    """The node of a suppression's padded twin, and the one that cuts its results to size."""
    twin, outputs = suppression.TWINS[node.name], [var for var in node.outputs if var]
    operands = {name: x.meta if isinstance(x, Var) else x for name, x in params.items()}
    metas = suppression.padded_results([var.meta for var in outputs], operands)
    room = [Var(f"{var}_padded", meta) for var, meta in zip(outputs[: twin.padded], metas)]
    total, name = Var(f"{outputs[0]}_total", metas[-1]), twin.function.__name__
    padded = replace(
        node,
        name=name,
        target=twin.function,
        outputs=(*room, *outputs[twin.padded :], total),
        op=registry.schema_of(name),
        defines=(),
    )
    call: dict[str, Any] = dict(target=_cut, args=(total, *room), kwargs={}, params=None)
    cut = replace(node, name="measure", outputs=node.outputs[: twin.padded], op=MEASURE, **call)
    return [padded, cut]


def _cut(total: paddle.Tensor, *padded: paddle.Tensor) -> list[paddle.Tensor]:
    return [suppression.first_rows(x, total) for x in padded]


def _as_shape(measure: Callable[..., Sequence[int]], *args: Any) -> paddle.Tensor:
    return c_ops.empty([*measure(*args), 0], paddle.bool, _CPU)
