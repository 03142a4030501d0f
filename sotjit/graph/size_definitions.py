"""Gives a node's results a data size for each axis that no shape rule knows (data_sizes.py)."""

from __future__ import annotations

import itertools
from typing import Any

from sotjit.graph.assumptions import Assumptions
from sotjit.graph.eager_probe import Result
from sotjit.graph.ir import Definition, Node, leaves, map_leaves
from sotjit.graph.sizes import Size, Sym, hint


def define(
    node: Node, found: Any, observed: Any, assumptions: Assumptions, is_constant: bool
) -> Any:
    """The results `found`, with a symbol that the node defines in place of each unknown size.

    `observed` has the results of an eager run, whose sizes become the hints. `is_constant` says
    that every call has the same operands.
    """
    outputs, defines = enumerate(leaves(observed)), []

    def defined(result: object) -> object:
        output, real = next(outputs)
        if not isinstance(result, Result):
            return result
        shape = list(result.meta.shape)
        for axis in (axis for axis, size in enumerate(shape) if size is None):
            value = real.meta.shape[axis]
            guess = value if is_constant else likely_size(node, real.meta.shape, axis)
            if symbol := assumptions.data_size((node.filename, node.lineno), value, guess):
                defines.append(Definition(symbol, output, axis))
                shape[axis] = assumptions.simplify(symbol)
        return result.with_shape(tuple(shape))

    found = map_leaves(defined, found)
    node.defines = tuple(defines)
    node.fallible |= bool(defines)
    return found


def likely_size(node: Node, shape: tuple[int, ...], axis: int) -> Size | None:
    """The size of an operand that this axis of a result seems to copy, as the 4 of `boxes[mask]`.

    The first axis of an op that selects is a count, even if it has selected everything.
    """
    if shape[axis] < 2 or (node.op.sized_by_data and (axis == 0 or node.rule_applies)):
        return None
    places = itertools.product((axis - len(shape), axis), (var.meta.shape for var in node.inputs))
    alike = [own[at] for at, own in places if -len(own) <= at < len(own)]
    alike = [size for size in alike if hint(size) == shape[axis]]
    return min(alike, key=lambda size: not isinstance(size, Sym), default=None)


def copies_sizes(node: Node, observed: Any) -> bool:
    """Whether each size of a node's results seems to be an operand's."""
    shapes = [leaf.meta.shape for leaf in leaves(observed) if isinstance(leaf, Result)]
    return all(likely_size(node, shape, axis) for shape in shapes for axis in range(len(shape)))
