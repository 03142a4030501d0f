"""Estimates how long work takes in eager, and how long it would take to compile.

The estimates use shapes and never a clock, so that a script switches to compiled code at the same
point in every run, and its results repeat. The rates are rough, and those of one x86 core.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle

from sotjit.graph import sizes, tapes
from sotjit.graph.dtypes import INTEGERS
from sotjit.graph.ir import Graph, Node, Var
from sotjit.paddle_compat.tensors import Parameter

# In seconds.
_OP, _ELEMENT, _MULTIPLY_ADD = 15e-6, 1e-9, 0.04e-9
_MADE_ELEMENT, _MADE_PIXEL = 3e-9, 8e-9  # With the op's reads and arithmetic, which go unseen.
_WEIGHT = 0.2e-9  # An element of a matrix that a product reads.
_COMPILED_CALL, _COMPILED_TAPE = 35e-6, 200e-6  # The second, if Paddle runs its backward pass.
_ANY_GRAPH, _COMPILED_OP = 0.25, 4e-3
_TRACED_OP = 2e-3  # With a second trace, for a size or number that changes.
# In inference, a block that repeats is traced and compiled once. Each repeat costs this for an op.
_REPEATED_OP = 0.5e-3
_LEAST_COMPILED = 200  # Ops of such a graph, as a block has several layers and the ends are extra.
EVENT = 0.1e-6  # A line or call that Python runs while it is watched (line_events.c).
TRACED_INSTRUCTION = 5e-6

_WITH_BACKWARD, _COMPILED_BACKWARD = 3, 2  # As factors.
_SAVED = 0.65  # The share of eager's time that compiled code saves.
_PRODUCTS = ("matmul", "linear", "bmm")


class Cost(NamedTuple):
    """A graph's estimated seconds."""

    eager: float  # Of one run.
    saved: float  # In each run, if it is compiled.
    compile: float


def of_tensor(tensor: paddle.Tensor | None) -> float:
    """The seconds of the eager op that has made a tensor, with its backward pass."""
    if tensor is None:
        return _OP
    shape = tensor.shape
    is_image = len(shape) > 3 and shape[-1] > 3  # And no convolution's weight.
    seconds = _OP + math.prod(shape) * (_MADE_PIXEL if is_image else _MADE_ELEMENT)
    return seconds if tensor.stop_gradient else seconds * _WITH_BACKWARD


def of_product(arguments: Sequence[Any]) -> float:
    """The seconds that a result hides, if its arguments begin with rows and a weight matrix."""
    if len(arguments) < 2 or type(arguments[0]) is not paddle.Tensor:
        return 0.0
    x, weight = arguments[:2]
    if type(weight) is not Parameter or weight.ndim != 2 or x.shape[-1:] != weight.shape[:1]:
        return 0.0
    if not x.is_floating_point():
        return 0.0
    rows = math.prod(x.shape[:-1])
    return math.prod(weight.shape) * (_WEIGHT + _MULTIPLY_ADD * rows)


def runs_to_pay(seconds_per_op: float, ops: float, distinct: float) -> float:
    """After how many runs code has paid for its compile, as far as one can tell before a trace.

    A run has so many `ops`, of which so many are `distinct`.
    """
    ops = max(ops, 1)
    cost = _with_repeats(_TRACED_OP + _COMPILED_OP, ops, distinct) / ops
    return cost / (_SAVED * max(seconds_per_op, _OP))


def _with_repeats(seconds_per_op: float, ops: float, distinct: float) -> float:
    compiled = min(max(2 * distinct, _LEAST_COMPILED), ops)
    return seconds_per_op * compiled + _REPEATED_OP * (ops - compiled)


def of_graph(graph: Graph) -> Cost:
    eager, ops = _of_nodes(graph.nodes)
    has_tape = not tapes.trains(graph.nodes) and not all(
        x.meta.stop_gradient for x in graph.outputs
    )
    saved = _SAVED * eager - (_COMPILED_TAPE if has_tape else _COMPILED_CALL)
    kinds = {(x.filename, x.lineno, x.name, *(y.meta.shape for y in x.inputs)) for x in graph.nodes}
    is_inference = all(x.meta.stop_gradient for node in graph.nodes for x in node.outputs if x)
    in_loops = ops - len(graph.nodes)
    distinct = len(kinds) + in_loops if is_inference else ops
    return Cost(eager, saved, _ANY_GRAPH + _with_repeats(_COMPILED_OP, ops, distinct))


def _of_nodes(nodes: list[Node]) -> tuple[float, float]:
    """Their seconds in eager, and how many ops there are to compile."""
    seconds = ops = 0.0
    forward: tuple[float, float] | None = None  # The same, before the first derivative.
    for node in nodes:
        if tapes.is_gradients(node) and tapes.gradient_args(node).create_graph:
            forward = forward or (seconds, ops)
            seconds, ops = seconds + 2 * forward[0], ops + forward[1] / 2
        own, count = _OP + _ELEMENT * _elements(node) + _MULTIPLY_ADD * _multiply_adds(node), 1.0
        if body := getattr(node.target, "body", None):  # Of a loop.
            turn, count = _of_nodes(body.graph().nodes)
            own += turn * max((sizes.hint(x) for x in node.args if type(x) is sizes.Sym), default=1)
        is_tracked = any(x and not x.meta.stop_gradient for x in node.outputs)
        seconds += own * (_WITH_BACKWARD if is_tracked else 1)
        ops += count * (_COMPILED_BACKWARD if is_tracked else 1)
    return seconds, ops


def _elements(node: Node) -> int:
    """How many it reads and writes. An op with indices, such as a lookup, may touch only a few."""
    made = sum(map(_size, node.outputs))
    is_sparse = node.params and node.params.get("lazy_mode")
    if node.views or is_sparse or any(var.meta.dtype in INTEGERS for var in node.inputs):
        return 0 if node.views else 2 * made
    return made + sum(map(_size, node.inputs))


def _multiply_adds(node: Node) -> int:
    inputs, result = node.inputs, next(iter(node.outputs), None)
    if "conv" in node.name and len(inputs) > 1:
        return _size(result) * _size(inputs[1]) // _extent(inputs[1], 0)
    return _size(result) * _extent(inputs[0], -1) if node.name.startswith(_PRODUCTS) else 0


def _size(var: Var | None) -> int:
    return var.meta.traced_bytes // var.meta.item_size if var else 0


def _extent(var: Var, axis: int) -> int:
    return (var.meta.shape and sizes.hint(var.meta.shape[axis])) or 1
