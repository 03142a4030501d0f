"""The planner's cost model: one device's work for a training step, in float operations."""

from __future__ import annotations

import math
from collections.abc import Collection

from sotjit.graph.ir import Node, Var
from sotjit.graph.ops.products import transposes
from sotjit.graph.schema import Splits
from sotjit.parallel.axes import operands
from sotjit.parallel.layouts import Layout

PER_ELEMENT = 100  # The cost of receiving one element.
PER_COLLECTIVE = 100_000


def _elements(var: Var) -> int:
    return math.prod(1 if size is None else size for size in var.meta.shape)


def compute(node: Node, ways: int) -> float:
    results = [var for var in node.outputs if var]
    work = max(map(_elements, node.inputs + results), default=0)
    if node.op.splits is Splits.PRODUCT and node.params:
        shape = operands(node)[0].meta.shape
        depth = shape[-2 if transposes(node)[0] and len(shape) > 1 else -1]
        work = 2 * _elements(results[0]) * (depth or 1)
    trained = any(not var.meta.stop_gradient for var in results)
    return work * (3 if trained else 1) / ways


def _collective(elements: float) -> float:
    return PER_COLLECTIVE + PER_ELEMENT * elements


def _combine(var: Var, layout: Layout, devices: int, over_all: bool) -> float:
    """The cost of making a tensor whole: an all-reduce if `over_all`, or else an all-gather."""
    local = _elements(var) / math.prod(layout.splits)
    return _collective(local * (2 * (devices - 1) / devices if over_all else devices - 1))


def reshard(var: Var, stored: Layout, wanted: Collection[Layout], devices: int) -> float:
    """The cost of getting a tensor from its `stored` layout into all the `wanted` ones.

    The tensor is made whole at most once, and its gradient is then summed over the ranks.
    """
    if all(map(stored.contains, wanted)):
        return 0
    forward = _combine(var, stored, devices, math.prod(s.ways for s in stored.summed) == devices)
    backward = _collective(2 * _elements(var) * (devices - 1) / devices)
    return forward + (0 if var.meta.stop_gradient else backward)


def synchronise(var: Var, stored: Layout, devices: int) -> float:
    """The cost of summing an input's gradient over the ranks that hold the same shard."""
    if var.meta.stop_gradient or stored.pieces == devices:
        return 0
    return _combine(var, stored, devices, stored.pieces == 1)
