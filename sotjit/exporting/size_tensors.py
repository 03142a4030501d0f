"""Computes the small tensors that follow from a trace's symbols alone, for other values of those.

They are shapes, bounds and counters. Exploration needs their elements to know the next fragment.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import paddle

from sotjit.graph import sizes
from sotjit.graph.ir import Node, Var, leaves, map_leaves
from sotjit.graph.sizes import Sym

Symbols: TypeAlias = Mapping[Sym, int]
Elements: TypeAlias = Callable[[Symbols], tuple[Any, ...]]


def by_formula(formula: np.ndarray) -> Elements:
    return lambda symbols: tuple([sizes.substitute(n, symbols) for n in formula.flat])


def by_replay(nodes: Sequence[Node], result: Var) -> Elements:
    """For a tensor with no formula, as after a cast through floats, its ops run eagerly."""
    needed, path = {result}, list[Node]()
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            path.insert(0, node)
            needed.update(node.inputs[node.op.reads_shape_only :])
    return functools.partial(_replay, path, result)


def _replay(path: Sequence[Node], result: Var, symbols: Symbols) -> tuple[Any, ...]:
    made: dict[Var | None, paddle.Tensor] = {}

    def real(leaf: Any) -> Any:
        if not isinstance(leaf, Var):
            return sizes.substitute(leaf, symbols)
        if leaf in made:
            return made[leaf]
        return paddle.empty(
            [*map(real, leaf.meta.shape)], leaf.meta.dtype
        )  # Only its shape is read.

    for node in path:
        args, kwargs = map_leaves(real, (node.args, node.kwargs))
        made.update(zip(node.outputs, leaves(node.target(*args, **kwargs))))
    return tuple(made[result].numpy().ravel().tolist())
