"""Gives a `loop` node a compiled target."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace

from sotjit.backends import eager
from sotjit.backends.joinable import joinable
from sotjit.backends.native import cache
from sotjit.backends.native.loops import batching
from sotjit.backends.native.loops.differentiable import NativeLoop
from sotjit.backends.native.loops.programs import LoopPrograms
from sotjit.backends.native.loops.running import LoopRunner
from sotjit.backends.native.partition.fingerprint import digest_of, fingerprint_of
from sotjit.backends.native.partition.plain import is_plain, is_tracked_index
from sotjit.backends.native.target import Target
from sotjit.config import Options
from sotjit.graph import data_sizes, loops
from sotjit.graph.dtypes import DTYPES
from sotjit.graph.ir import Compiled, Graph, Node
from sotjit.graph.loops import Body, Loop
from sotjit.prims.build import NotLowerable, require


def compile_loop(
    node: Node,
    around: Graph,
    options: Options,
    target: Target,
    compile_graph: Callable[[Graph], Compiled],
) -> Node:
    """Compile a `loop` node of the graph `around`. Any other node is returned as it is.

    If the whole body is native, the loop is one call with one backward pass. Otherwise each turn
    calls the body as a compiled graph.
    """
    if not isinstance(node.target, Loop):
        return node
    body = node.target.body
    graph = replace(body.graph(), conditions=around.conditions)
    if options.precision == "fp32" and not options.weights:
        with contextlib.suppress(NotLowerable):
            return replace(node, target=_native_loop(body, graph, target))
    weights = zip(graph.inputs, node.inputs)
    graph.parameters = [own for own, var in weights if var in around.parameters]
    return replace(node, target=Loop(body, compile_graph(graph).run))


def _native_loop(body: Body, graph: Graph, target: Target) -> NativeLoop:
    tensors = [*graph.inputs, *(var for node in body.nodes for var in node.outputs[:1] if var)]
    require(all(is_plain(var, DTYPES) for var in tensors) and joinable(body.nodes) is body.nodes)
    require(all(loops.slope(n, body.index) == 0 for var in tensors for n in var.meta.shape))
    require(not any(map(is_tracked_index, (*graph.inputs, *body.results))))
    parts = batching.without_draws(body)
    require(parts)
    assert parts
    draws, pure = parts
    require(not any(body.index in data_sizes.symbols_of(node) for node in draws.nodes))
    require({*draws.symbols} <= {*pure.symbols})
    programs = LoopPrograms(pure, batching.chunked(pure), target)
    draw = Loop(draws, eager.compile_graph(draws.graph()).run) if draws.nodes else None
    runner = LoopRunner(programs, draw, _key_of(body, graph, target))
    return NativeLoop(runner, [*map(body.symbols.index, pure.symbols)])


def _key_of(body: Body, graph: Graph, target: Target) -> str:
    """The disk cache's key for all that decides a loop's code."""
    fingerprints = [*map(fingerprint_of, body.nodes)]
    digest = digest_of(replace(graph, outputs=body.results), fingerprints)
    numbers = [each.numbers for each in fingerprints]
    symbols = [(x, x.low, x.high, x.hint) for x in graph.symbols]
    return cache.key_of(digest, numbers, symbols, len(body.carried), graph.conditions, target)
