"""The sharding choices for one op: the shard count of each axis, and the layouts that follow."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sotjit.graph.ir import Node
from sotjit.graph.schema import Splits
from sotjit.parallel.axes import SplitAxis, operands
from sotjit.parallel.capture import PlanError, where
from sotjit.parallel.layouts import WHOLE, Layout, Split

Strategy = tuple[tuple[int, ...], ...]


class OpSharding(NamedTuple):
    """One way to shard an op: the layout of each operand and each result."""

    ways: int  # How many different pieces of work there are.
    inputs: tuple[Layout, ...]  # By operand.
    outputs: tuple[Layout | None, ...]


def choose(node: Node, axes: Sequence[SplitAxis], ways: Sequence[int]) -> OpSharding:
    """The sharding of a node that splits each of its `axes` into the matching count in `ways`.

    The last axis changes fastest over the ranks. Any ranks left over repeat the work.
    """
    used = [
        (axis, Split(n, math.prod(ways[at + 1 :])))
        for at, (axis, n) in enumerate(zip(axes, ways))
        if n > 1
    ]

    def dims(rank: int, splits: dict[int | None, Split]) -> tuple[Split, ...]:
        return tuple(splits.get(dim, WHOLE) for dim in range(rank))

    inputs = tuple(
        Layout(dims(len(var.meta.shape), {axis.inputs[at]: split for axis, split in used}))
        for at, var in enumerate(operands(node))
    )
    kept = {axis.output: split for axis, split in used}
    summed = tuple(split for axis, split in used if axis.output is None)
    outputs = tuple(
        Layout(dims(len(var.meta.shape), kept), summed) if var else None for var in node.outputs
    )
    return OpSharding(math.prod(ways), inputs, outputs)


def all_choices(node: Node, axes: Sequence[SplitAxis], devices: int) -> list[OpSharding]:
    """Every way to shard a node across the devices. The first is full replication."""

    def divisions(rest: Sequence[SplitAxis], left: int) -> Iterator[tuple[int, ...]]:
        if not rest:
            yield ()
            return
        for n in range(1, left + 1):
            if left % n == 0 and rest[0].size % n == 0:
                yield from ((n, *others) for others in divisions(rest[1:], left // n))

    return [choose(node, axes, ways) for ways in divisions(axes, devices)]


def data_parallel(node: Node, axes: Sequence[SplitAxis], devices: int) -> OpSharding:
    """The sharding that splits dimension 0 of a node's highest-rank operand, if that divides."""
    ranks = [len(var.meta.shape) for var in operands(node)]
    rows = [axis for axis in axes if axis.inputs[ranks.index(max(ranks))] == 0]
    rows = rows or [axis for axis in axes if axis.output == 0]
    ways = [devices if axis in rows and axis.size % devices == 0 else 1 for axis in axes]
    return choose(node, axes, ways)


def strategy_of(node: Node, choice: OpSharding) -> Strategy:
    return tuple(layout.splits for layout in choice.inputs[: _arity(node)])


def _arity(node: Node) -> int:
    """How many operands a node's strategy covers. A bias is left out, as it follows the weight."""
    return 2 if node.op.splits is Splits.PRODUCT else len(operands(node))


def users_choices(axes: dict[Node, list[SplitAxis]], devices: int) -> dict[Node, OpSharding]:
    """The sharding of each node for which the user gave a strategy with `shard`.

    One sharded call may make several nodes. The strategy belongs to those that it fits, and to any
    others of their kind, so it is an error if there is none or if one of those does not fit.
    """
    choices = {}
    for strategy, group in itertools.groupby(axes, lambda node: node.marks.strategy):
        if strategy is None:
            continue
        fitted, errors = {}, {}
        for node in group:
            try:
                fitted[node] = choose(node, axes[node], _ways(node, axes[node], strategy, devices))
            except PlanError as error:
                errors[node] = error
        kinds = {node.name for node in fitted}
        wrong = [node for node in errors if node.name in kinds or not fitted]
        if wrong:
            raise errors[min(wrong, key=lambda n: (_arity(n) != len(strategy), -len(axes[n])))]
        choices.update(fitted)
    return choices


def _ways(node: Node, axes: Sequence[SplitAxis], strategy: Strategy, devices: int) -> list[int]:
    def error(problem: str) -> PlanError:
        return PlanError(f"{where(node)}: the strategy {strategy} {problem}")

    shapes, given = [var.meta.shape for var in operands(node)[: _arity(node)]], list(strategy)
    if node.op.splits is Splits.SOFTMAX and node.params and len(given) == len(shapes) == 2:
        if len(given[1]) == len(shapes[1]) - 1:  # Paddle has given the label a dimension of 1.
            at = node.params["axis"] % len(shapes[1])
            given[1] = (*given[1][:at], 1, *given[1][at:])
    if list(map(len, given)) != list(map(len, shapes)):
        raise error(f"has the wrong rank for inputs of shapes {[list(s) for s in shapes]}")
    for at, (shape, splits) in enumerate(zip(shapes, given)):
        for dim, (size, n) in enumerate(zip(shape, splits)):
            dimension = f"dimension {dim} of input {at}"
            if size and size % n:
                raise error(f"does not divide {dimension}, which has size {size}")
            if n > 1 and not any(a.inputs[at] == dim and a.size % n == 0 for a in axes):
                raise error(f"splits {dimension} {n} ways, which this op cannot do")
    ways = []
    for axis in axes:
        counts = {splits[dim] for splits, dim in zip(given, axis.inputs) if dim is not None}
        if len(counts) > 1:
            raise error(f"splits matching dimensions of its inputs {sorted(counts)} ways")
        ways.append(counts.pop())
    if devices % math.prod(ways):
        raise error(f"makes {math.prod(ways)} pieces, which does not fit {devices} devices")
    return ways
