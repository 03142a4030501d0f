"""Finds the axes along which an op can be sharded, by probing Paddle's SPMD rules.

An SPMD rule propagates one sharding from an op's inputs to its results. Sharding each input
dimension in turn reveals the op's axes: the sets of dimensions that must be split together.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sotjit.graph.ir import Node, Var, leaves
from sotjit.graph.ops.products import transposes
from sotjit.graph.schema import Splits
from sotjit.paddle_compat import spmd

Shape = tuple[int, ...]
Dims = tuple[int | None, ...]


class SplitAxis(NamedTuple):
    """One way to shard an op: a dimension of each operand and of the result, split together.

    An operand with None stays whole. If `output` is None, the op sums over this axis.
    """

    inputs: Dims
    output: int | None
    size: int  # The number of shards must divide this.


def operands(node: Node) -> list[Var]:
    """A node's tensor operands, in the order of the op's signature."""
    if node.params is None:
        return node.inputs
    return [leaf for leaf in leaves(node.params) if isinstance(leaf, Var)]


def axes_of(node: Node) -> list[SplitAxis]:
    """The axes along which a node can be sharded, by result dimension, with summed axes last."""
    finder, result = _FINDERS.get(node.op.splits), node.outputs[0] if node.outputs else None
    if not finder or not result or node.random or node.params is None:
        return []
    shapes, out = [var.meta.shape for var in operands(node)], result.meta.shape
    if any({None, 0} & set(shape) for shape in (*shapes, out)):
        return []
    axes = []
    for inputs, output in finder(node, shapes, out):
        sizes = [shape[d] for shape, d in zip((*shapes, out), (*inputs, output)) if d is not None]
        axes.append(SplitAxis(inputs, output, math.gcd(*sizes)))
    return sorted(axes, key=lambda axis: len(out) if axis.output is None else axis.output)


Found = Sequence[tuple[Dims, int | None]]


def _primes(number: int) -> list[int]:
    found, factor = [], 2
    while factor * factor <= number:
        if number % factor:
            factor += 1
        else:
            found.append(factor)
            number //= factor
    return sorted({*found, number} - {1})


@functools.lru_cache(maxsize=1024)
def _probe(rule: str, shapes: tuple[Shape, ...], *attributes: Any) -> Found:
    """Ask an SPMD rule which dimensions of the inputs and the result are split together."""
    infer, found = spmd.forward_rule(rule), {}
    options = [list(each) if isinstance(each, tuple) else each for each in attributes]
    for at, shape in enumerate(shapes):
        for dim, size in enumerate(shape):
            # A reshape can be split only by a factor that both shapes have.
            for ways in _primes(size) if rule == "reshape" else [2] * (size > 1):
                specs = (
                    spmd.sharded_spec(s, dim if k == at else None, ways)
                    for k, s in enumerate(shapes)
                )
                input_specs, results = infer(*specs, *options)
                dims = (spmd.split_dimension(each) for each in input_specs)
                inputs = tuple(None if d is None or s[d] == 1 else d for s, d in zip(shapes, dims))
                if inputs[at] == dim:
                    found[inputs] = spmd.split_dimension(results[0])
    return list(found.items())


def _pointwise(node: Node, shapes: list[Shape], out: Shape) -> Found:
    if not all(_broadcasts(shape, out) for shape in shapes):
        return []
    pairs = [{dim: inputs[1] for inputs, dim in _probe("add", (out, shape))} for shape in shapes]
    split = [dim for dim, size in enumerate(out) if size > 1]
    found = [(tuple(pair[dim] for pair in pairs), dim) for dim in split]
    return [(inputs, dim) for inputs, dim in found if set(inputs) - {None}]


def _broadcasts(shape: Shape, out: Shape) -> bool:
    return len(shape) <= len(out) and all(a in (1, b) for a, b in zip(shape[::-1], out[::-1]))


def _product(node: Node, shapes: list[Shape], out: Shape) -> Found:
    x, y, *bias = shapes
    flips = (len(shape) > 1 and flip for shape, flip in zip(shapes, transposes(node)))
    found = _probe("matmul", (x, y), *flips)
    if not bias:
        return found
    if bias[0] != out[-1:]:
        return []
    return [((*inputs, 0 if dim == len(out) - 1 else None), dim) for inputs, dim in found]


def _reshape(node: Node, shapes: list[Shape], out: Shape) -> Found:
    return _probe("reshape", (shapes[0],), out) if len(shapes) == 1 and out else []


def _transpose(node: Node, shapes: list[Shape], out: Shape) -> Found:
    assert node.params
    return _probe("transpose", (shapes[0],), tuple(dim % len(out) for dim in node.params["perm"]))


def _reduction(node: Node, shapes: list[Shape], out: Shape) -> Found:
    params, rank = node.params or {}, len(shapes[0])
    if len(shapes) > 1 or not rank:
        return []
    axis = None if params.get("reduce_all") else params.get("axis")
    dims = [] if axis is None else np.ravel(axis).tolist()
    reduced = tuple(sorted({dim % rank for dim in dims} or range(rank)))
    found = _probe("sum", (shapes[0],), reduced, len(out) == rank)
    return [(inputs, dim) for inputs, dim in found if dim is not None or node.op.reduce_kind]


def _softmax(node: Node, shapes: list[Shape], out: Shape) -> Found:
    """The axes of a softmax or a cross entropy, whose label is split like its logits."""
    assert node.params
    if any(len(shape) != len(out) for shape in shapes) or not out:
        return []
    found = _probe("softmax", (shapes[0],), node.params["axis"] % len(out))
    return [(inputs * len(shapes), dim) for inputs, dim in found]


_FINDERS: dict[Splits | None, Callable[[Node, list[Shape], Shape], Found]] = {
    Splits.POINTWISE: _pointwise,
    Splits.PRODUCT: _product,
    Splits.RESHAPE: _reshape,
    Splits.TRANSPOSE: _transpose,
    Splits.REDUCTION: _reduction,
    Splits.SOFTMAX: _softmax,
}
