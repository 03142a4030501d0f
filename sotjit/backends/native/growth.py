"""Decides, call by call, whether a graph copies its key-value caches or grows them in place.

Short caches are copied, which is as quick. The graph that grows them is compiled once it is needed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from sotjit.backends import lazy_compiles
from sotjit.backends.native.runtime.cache_buffers import CacheGroup, run_growing
from sotjit.graph import growing_caches, sizes
from sotjit.graph.dtypes import ITEM_SIZES
from sotjit.graph.ir import Compiled, Graph
from sotjit.host import system
from sotjit.paddle_compat import fields

LEAST_BYTES = 8 << 20  # Of all of a graph's caches.
_VIEWS = "FLAGS_use_stride_kernel"  # Without it, Paddle has no `as_strided`.
_Run = Callable[..., Sequence[Any]]


def with_growing_caches(
    copying: _Run, graph: Graph, compile_graph: Callable[[Graph], Compiled]
) -> _Run:
    """Wrap a graph's function, if it has donated caches.

    All axes before the growing one must have the size 1. Otherwise spare room would make a cache
    strided, and Paddle misreads and miswrites a strided tensor that is indexed by a tensor.
    """
    donation = graph.donation
    if not donation or not fields.deciding_words():
        return copying
    caches = [x for x in growing_caches.find(graph) if x.old in donation.inputs]
    kinds: dict[tuple[Any, ...], CacheGroup] = {}
    for x in caches:
        empty = CacheGroup(x.axis, x.new.meta.dtype, [], [])
        group = kinds.setdefault((x.new.meta.shape, x.axis, empty.dtype), empty)
        group.inputs.append(graph.inputs.index(x.old))
        group.outputs.append(graph.outputs.index(x.new))
    groups, first = list(kinds.values()), len(graph.inputs)
    symbols, grown = ", ".join(map(repr, graph.symbols)), [[*shape] for shape, *_ in kinds]
    text = f"lambda {symbols}: {donation.flag} and {grown}"
    shapes_if_donated = eval(text, {**sizes.NAMESPACE})

    @functools.cache
    @lazy_compiles.timed()
    def growing() -> _Run | None:
        if not system.may_make_executable():
            return None
        rewritten, own = growing_caches.in_place(graph, caches)
        compiled = compile_graph(rewritten)
        return compiled.run if compiled.reasons.keys().isdisjoint(own) else None

    def applies(shapes: Sequence[list[int]]) -> bool:
        pairs = list(zip(groups, shapes))
        size = sum(math.prod(shape) * len(x.inputs) * ITEM_SIZES[x.dtype] for x, shape in pairs)
        is_dense = all(math.prod(shape[: x.axis]) == 1 for x, shape in pairs)
        return size >= LEAST_BYTES and is_dense and paddle.get_flags(_VIEWS)[_VIEWS]

    def run(*arguments: Any) -> Sequence[Any]:
        shapes = shapes_if_donated(*arguments[first:])
        if shapes and applies(shapes) and (in_place := growing()):
            return run_growing(in_place, groups, shapes, list(arguments))
        return copying(*arguments)

    return run
