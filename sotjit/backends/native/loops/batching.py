"""Splits a loop's body into the work that needs the previous turn, and the work that does not.

A loop runs in *chunks* of several turns. What no carried tensor leads to is done once for each
chunk, with a new first axis for its turns, as one large matrix product is faster than many thin
ones. A chunk's size is bounded, so its temporaries do not grow with the loop's length.

    body                          for each chunk                    for each turn
    a = x[:, i] @ w               rows = x[:, f : f + k] @ w
    h = tanh(a + h @ u)                                             h = tanh(rows[j] + h @ u)

Random numbers that depend on no tensor, such as dropout's masks, are drawn for each chunk too, in
eager's order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from sotjit.backends.native.partition.dropout_masks import separate_draw
from sotjit.graph import data_sizes, loops, sizes, subgraphs
from sotjit.graph.assumptions import Assumptions
from sotjit.graph.calls import CallContext, node_for
from sotjit.graph.ir import Node, Var
from sotjit.graph.loops import Body
from sotjit.graph.schema import Splits, View
from sotjit.graph.sizes import Shape, Sym
from sotjit.paddle_compat import tensors
from sotjit.paddle_compat.ops import c_ops

_PRODUCTS = ("matmul", "linear", "linear_v2")
_CHUNK_BYTES, _FEWEST_TURNS, _MOST_TURNS = 2**22, 8, 256


def without_draws(body: Body) -> tuple[Body, Body] | None:
    """The body's random draws, and the rest, which scans their results.

    Returns None if a draw depends on a tensor.
    """
    nodes = [part for node in body.nodes for part in separate_draw(node)]
    draws = [node for node in nodes if node.random]
    if any(node.inputs for node in draws):
        return None
    drawn = [var for node in draws for var in node.outputs if var]
    rest = replace(body, nodes=[node for node in nodes if not node.random], scanned=drawn)
    return Body(draws, body.index, {}, drawn), rest


class Chunked(NamedTuple):
    """A body, split into the nodes for a chunk and those for a turn."""

    nodes: list[Node]  # For a chunk.
    rows: dict[Var, Var]  # For a tensor of the body, that of all the chunk's turns.
    turn: Body
    first: Sym  # The index of the chunk's first turn.
    turns: Sym  # How many turns the chunk has. Its hint is the most that it may have.


def chunked(body: Body) -> Chunked:
    results = (var for node in body.nodes if not node.views for var in node.outputs if var)
    turn_bytes = max((var.meta.traced_bytes for var in results), default=1)
    most = min(max(_CHUNK_BYTES // turn_bytes // 4, _FEWEST_TURNS), _MOST_TURNS)
    first, turns = sizes.symbol("first", 0, low=0), sizes.symbol("turns", most, low=1)
    batcher = _Batcher(body, first, turns)
    kept = [node for node in body.nodes if not batcher.take(node)]
    read = {*(var for node in kept for var in node.inputs), *body.results}
    turn = replace(body, nodes=kept, scanned=[var for var in batcher.rows if var in read])
    return Chunked(batcher.nodes, batcher.rows, turn, first, turns)


class _Batcher:
    def __init__(self, body: Body, first: Sym, turns: Sym) -> None:
        self.index, self.first, self.turns = body.index, first, turns
        self.nodes, self.invariants = list[Node](), set(body.invariants)
        self.rows = {var: self._stacked(var) for var in body.scanned}
        # Pointwise work is cheaper inside a turn's fused loops, unless a product needs it.
        factors = (x.inputs[0] for x in body.nodes if x.name in (*_PRODUCTS, "embedding"))
        self.feeding = set(subgraphs.leading_to(body.nodes, factors))

    def _stacked(self, var: Var) -> Var:
        return Var(f"{var}_rows", var.meta._replace(shape=(self.turns, *var.meta.shape)))

    def take(self, node: Node) -> bool:
        """Add the node's work to the chunk if that is possible, and say whether it is."""
        moving = [var for var in node.inputs if var not in self.invariants]
        if self.index in data_sizes.symbols_of(node):
            return node.name == "getitem" and not moving and self._take_sweep(node)
        if not moving:
            self.nodes.append(node)
            self.invariants.update(filter(None, node.outputs))
            return True
        result, *others = node.outputs
        if not result or others or any(var not in self.rows for var in moving):
            return False
        whole = self._stacked(result)
        if node.op.view is View.RESHAPE and len(node.inputs) == 1:
            self.rows[result] = self._reshaped(node, self.rows[moving[0]], whole.meta.shape)
        elif _is_product_of_rows(node, moving) or (
            node in self.feeding and _is_pointwise(node, moving, result)
        ):
            self.nodes.append(replace(subgraphs.renamed(node, self.rows), outputs=(whole,)))
            self.rows[result] = whole
        return result in self.rows

    def _take_sweep(self, node: Node) -> bool:
        sweep, (result,) = loops.sweep_of(node, self.index, self.turns, self.first), node.outputs
        if not (sweep and result):
            return False
        row, axis = [*result.meta.shape], sweep.axis
        if sweep.keeps_axis:
            del row[axis]
        shape = (*row[:axis], self.turns, *row[axis:])
        x = self._add(node, shape, tensors.get_item, node.inputs[0], sweep.keys)
        order = [axis, *(k for k in range(len(shape)) if k != axis)]
        x = self._add(node, (self.turns, *row), c_ops.transpose, x, order)
        if sweep.is_reversed:
            x = self._add(node, x.meta.shape, tensors.get_item, x, (slice(None, None, -1),))
        self.rows[result] = self._reshaped(node, x, (self.turns, *result.meta.shape))
        return True

    def _reshaped(self, node: Node, x: Var, shape: Shape) -> Var:
        return self._add(node, shape, c_ops.reshape, x, [*shape])

    def _add(self, like: Node, shape: Shape, target: Callable[..., object], *args: object) -> Var:
        """Add a view on the way to the rows of `like`'s result."""
        assert like.outputs[0]
        result = Var(f"rows{len(self.nodes)}", like.outputs[0].meta._replace(shape=shape))
        node = node_for(target, args, {}, CallContext(like.grad_enabled), Assumptions())
        self.nodes.append(replace(node, outputs=(result,)))
        return result


def _is_product_of_rows(node: Node, moving: Sequence[Var]) -> bool:
    """Whether the node treats the rows of its one moving operand alike, with one weight matrix."""
    if node.name not in (*_PRODUCTS, "embedding") or [*moving] != node.inputs[:1]:
        return False
    is_matrix = len(node.inputs[1].meta.shape) == 2
    return is_matrix and not (node.params or {}).get("transpose_x")


def _is_pointwise(node: Node, moving: Sequence[Var], result: Var) -> bool:
    has_axis = "axis" in (node.params or {})
    is_pointwise = node.op.splits is Splits.POINTWISE or node.name == "apply_mask"
    is_aligned = all(len(var.meta.shape) == len(result.meta.shape) for var in moving)
    return is_pointwise and is_aligned and not has_axis
