"""Finds the key-value caches that a graph grows, and rewrites it to grow them in place.

    before:  t = concat([x, new], axis)        after:  write_part(buffer, new, axis, length of x)
             return y, t                               t = first_part(buffer, axis, length of t)
                                                       return y

`x` is then the first part of `buffer`, which has spare room along the axis, and the caller makes
the result as a longer view of it. That is right only if `x` is *donated*: nothing else refers to
it, and it is dropped with the call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from sotjit.graph import aliases, subgraphs, tapes
from sotjit.graph.ir import Graph, Node, Var
from sotjit.graph.ops import registry
from sotjit.graph.ops.updates import first_part, write_part
from sotjit.graph.sizes import Size, Sym

Length = TypeVar("Length", int, Size)
_ROOM = 128  # A buffer's length is a multiple of this. A cache is copied once in so many tokens.


class Cache(NamedTuple):
    """An input `old`, which `node` lengthens along `axis` into the output `new`."""

    node: Node
    old: Var
    new: Var
    axis: int


def capacity(length: Length) -> Length:
    return (length + _ROOM - 1) // _ROOM * _ROOM


def find(graph: Graph) -> list[Cache]:
    """The caches of a graph that has no gradients and no other effects on its inputs."""
    inputs, outputs = set(graph.inputs).difference(graph.parameters), set(graph.outputs)
    found: dict[Var, Cache | None] = {}
    for node in graph.nodes:
        if node.name != "concat" or not (node.params and node.rule_applies):
            continue
        (old, *rest), axis, (new,) = node.params["xs"], node.params["axis"], node.outputs
        if old in inputs and len(rest) == 1 and new and new in outputs and type(axis) is int:
            shape = old.meta.shape
            if shape and type(shape[axis]) is Sym and all(map(_may_be_one, shape[:axis])):
                found[old] = None if old in found else Cache(node, old, new, axis % len(shape))
    if not found or tapes.trains(graph.nodes) or tapes.has_live_outputs(graph):
        return []
    sets = aliases.alias_sets(graph)
    if any(sets[x].writes for x in graph.inputs) or any(node.defines for node in graph.nodes):
        return []
    is_alone = lambda new: not sets[new].writes and outputs & sets[new].tensors.keys() == {new}
    caches = [x for x in found.values() if x and outputs.isdisjoint(sets[x.old].tensors)]
    return [x for x in caches if is_alone(x.new) and x.new not in graph.numbers]


def _may_be_one(size: Size | None) -> bool:
    """A larger axis before the length would make a cache with spare room strided."""
    return size == 1 or type(size) is Sym


def in_place(graph: Graph, caches: Sequence[Cache]) -> tuple[Graph, list[Node]]:
    """The graph with buffers for the caches' inputs, without their outputs; and its new nodes."""
    buffers = {x.old: _buffer_of(x) for x in caches}
    by_node, by_old = {x.node: x for x in caches}, {x.old: x for x in caches}

    def call(
        like: Node, target: Callable[..., Any], args: tuple[Any, ...], made: Var | None
    ) -> Node:
        op, params = registry.bind(target, args, {})
        outputs, writes = ((made,), ()) if made else ((), args[:1])
        node = Node(target.__name__, target, args, {}, params, outputs, like.grad_enabled, writes)
        return replace(node, op=op, marks=like.marks, filename=like.filename, lineno=like.lineno)

    def read(like: Node, cache: Cache, part: Var) -> Node:
        args = buffers[cache.old], cache.axis, part.meta.shape[cache.axis]
        return call(like, first_part, args, part)

    def rewritten(at: int, node: Node) -> Iterator[Node]:
        cache = by_node.get(node)
        assert not cache or node.params
        operands = node.params["xs"][1:] if cache and node.params else node.inputs
        names = {x: Var(f"{x}_{at}", x.meta) for x in operands if x in by_old}
        yield from (read(node, by_old[x], part) for x, part in names.items())
        if cache:
            part, start = names.get(operands[0], operands[0]), cache.old.meta.shape[cache.axis]
            yield call(node, write_part, (buffers[cache.old], part, cache.axis, start), None)
            yield read(node, cache, cache.new)
        else:
            yield subgraphs.renamed(node, names)

    nodes = [each for at, node in enumerate(graph.nodes) for each in rewritten(at, node)]
    grown = {x.new for x in caches}
    inputs, outputs = (
        [buffers.get(x, x) for x in graph.inputs],
        [x for x in graph.outputs if x not in grown],
    )
    own = [x for x in nodes if x.target in (first_part, write_part)]
    return replace(graph, inputs=inputs, nodes=nodes, outputs=outputs, donation=None), own


def _buffer_of(cache: Cache) -> Var:
    shape = list(cache.new.meta.shape)
    shape[cache.axis] = capacity(shape[cache.axis])
    return Var(f"{cache.old}_buffer", cache.new.meta._replace(shape=tuple(shape)))
