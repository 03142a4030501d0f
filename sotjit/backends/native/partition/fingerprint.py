"""Describes what nodes and segments compute, whatever their tensors' names, as cache keys."""

from __future__ import annotations

import functools
import hashlib
import io
import pickle
import uuid
from collections.abc import Callable, Iterable, Sequence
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
        return leaf if type(leaf) in _PLAIN else {_described(leaf) or uuid.uuid4()}

    params = with_numbers(node, gap)
    call = (node.args, node.kwargs) if params is None else params
    tree = map_leaves(spell, (call, node.inputs, node.writes, node.outputs))
    marks = node.marks._replace(recomputed=None)  # `digest_of` numbers those within the segment.
    return Fingerprint(repr((_traits(node), tree, marks)), tuple(numbers), [*indices])


def _traits(node: Node) -> tuple[object, ...]:
    """What a node is, apart from its arguments, results and marks."""
    op = node.op
    flags = node.grad_enabled, node.views, node.random, node.fallible, node.rule_applies
    return node.name, flags, op.has_results, op.writes is None, op.saves, op.gradient


def _described(constant: object) -> str | None:
    """A text that only equal constants have, or None if nothing is known to equal this one."""
    if type(constant) in _PLAIN or isinstance(constant, _SPELLED):
        return repr(constant)
    if type(constant) is np.ndarray or isinstance(constant, np.generic):
        contents = hashlib.sha256(constant.tobytes()).hexdigest()
        return f"{type(constant)} {constant.dtype} {constant.shape} {contents}"
    return None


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


def exact_digest_of(graph: Graph, symbols: Sequence[Sym], facts: object) -> str | None:
    """Hash a whole graph with its numbers and lines, or return None if some constant is unknown.

    This makes no fingerprints, as it must be far quicker than the work that it saves.
    """
    rows = [
        (_traits(x), x.args, x.kwargs, x.params, x.writes, x.outputs, *x.marks, x.defines, x.lineno)
        for x in graph.nodes
    ]
    tensors = [*graph.inputs, *(var for node in graph.nodes for var in node.outputs if var)]
    types = [_spelled(var.meta) for var in tensors]
    ends = len(graph.inputs), graph.outputs, graph.parameters, graph.numbers, graph.grad_enabled
    bounds = [(x, x.low, x.high) for x in symbols]
    try:
        _Speller(text := io.BytesIO(), tensors).dump((rows, types, ends, bounds, facts))
    except pickle.PicklingError:
        return None
    return hashlib.sha256(text.getbuffer()).hexdigest()


class _Speller(pickle.Pickler):
    """Writes equal trees as equal bytes, which are only hashed. `pickle` walks the trees in C."""

    def __init__(self, file: io.BytesIO, tensors: Sequence[Var]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.fast = True  # A memo would make the bytes depend on which equal objects are the same.
        self.tensors = {var: (_leaf, (at,)) for at, var in enumerate(tensors)}

    def reducer_override(self, value: Any) -> Any:
        if value is _leaf:
            return NotImplemented
        if type(value) is Var and value in self.tensors:
            return self.tensors[value]
        if type(value) is slice:
            return _leaf, (value.start, value.stop, value.step)
        if isinstance(value, list | tuple):  # A subclass, such as a named tuple.
            return _leaf, ([*value],)
        if text := _described(value):
            return _leaf, (text,)
        raise pickle.PicklingError


def _leaf(*parts: object) -> None:
    """Marks, in `_Speller`'s bytes, an object that is not built in."""
