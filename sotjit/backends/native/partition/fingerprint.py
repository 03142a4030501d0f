"""Describes what nodes and segments compute, whatever their tensors' names, as cache keys."""

from __future__ import annotations

import functools
import hashlib
import uuid
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import paddle

from sotjit.graph.dtypes import FLOATS
from sotjit.graph.ir import Graph, Meta, Node, Var, map_leaves
from sotjit.graph.sizes import Sym
from sotjit.paddle_compat.framework import DataType, Place, VarType

_ARITHMETIC = frozenset({"add", "subtract", "multiply", "divide"})
_PLAIN = frozenset({int, float, complex, bool, str, type(None), type(...), Sym})
_SPELLED = (np.dtype, type, DataType, VarType, Place, paddle.CPUPlace)


class Fingerprint(NamedTuple):
    """A node's op, parameters, shapes and dtypes. Nodes with equal ones share a lowering."""

    text: str  # With a gap for each of the numbers.
    numbers: tuple[int | float, ...]  # Constants that often differ between iterations of a loop.
    tensors: list[Var]  # Its distinct operands and then its results, as the text numbers them.


def with_numbers(node: Node, change: Callable[[Any], Any]) -> dict[str, Any] | None:
    """Return the node's parameters with `change` applied to each number that could be a symbol.

    Those are the indices in a subscript and the scalar operands of float arithmetic.
    """
    params = node.params
    if params and node.name == "getitem" and len(node.inputs) == 1:

        def key(item: Any) -> Any:
            if type(item) is slice:
                return slice(key(item.start), key(item.stop), item.step)
            return change(item) if type(item) is int and item >= 0 else item

        index = params["index"]
        return params | {"index": tuple(map(key, index)) if type(index) is tuple else key(index)}
    if params and node.name in _ARITHMETIC and all(x.meta.dtype in FLOATS for x in node.inputs):
        return {k: change(x) if type(x) in (int, float) else x for k, x in params.items()}
    return params


def fingerprint_of(node: Node) -> Fingerprint:
    indices: dict[Var, int] = {}
    numbers: list[int | float] = []

    def gap(number: int | float) -> type:
        numbers.append(number)
        return type(number)

    def spell(leaf: Any) -> Any:
        if type(leaf) is Var:
            return f"#{indices.setdefault(leaf, len(indices))}", _spelled(leaf.meta)
        if type(leaf) in _PLAIN or isinstance(leaf, _SPELLED):
            return leaf
        if type(leaf) is np.ndarray or isinstance(leaf, np.generic):
            return (
                type(leaf),
                str(leaf.dtype),
                leaf.shape,
                hashlib.sha256(leaf.tobytes()).hexdigest(),
            )
        return uuid.uuid4()  # Nothing is known to equal it.

    params, op = with_numbers(node, gap), node.op
    call = (node.args, node.kwargs) if params is None else params
    tree = map_leaves(spell, (call, node.inputs, node.writes, node.outputs))
    flags = node.grad_enabled, node.views, node.random, node.fallible, node.rule_applies
    marks = node.marks._replace(recomputed=None)  # `digest_of` numbers those within the segment.
    schema = op.has_results, op.writes is None, op.saves, op.gradient
    return Fingerprint(repr((node.name, tree, flags, marks, schema)), tuple(numbers), [*indices])


@functools.lru_cache(maxsize=1024)
def _spelled(meta: Meta) -> str:
    return f"{meta} {meta.stop_gradient} {meta.device}"


def digest_of(segment: Graph, fingerprints: Iterable[Fingerprint]) -> str:
    """Hash a segment's fingerprints and how its nodes are wired, without `Fingerprint.numbers`."""
    indices = {var: k for k, var in enumerate(segment.inputs)}
    regions: dict[int | None, int] = {None: 0}
    lines: list[object] = [[_spelled(var.meta) for var in indices]]
    for node, fingerprint in zip(segment.nodes, fingerprints, strict=True):
        wires = [indices.setdefault(var, len(indices)) for var in fingerprint.tensors]
        lines += fingerprint.text, wires, regions.setdefault(node.marks.recomputed, len(regions))
    for some in (segment.outputs, segment.parameters, segment.numbers):
        lines.append([indices[var] for var in some])
    return hashlib.sha256(repr((lines, segment.grad_enabled)).encode()).hexdigest()
