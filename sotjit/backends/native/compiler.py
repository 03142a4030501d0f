"""Compiles a graph to a function that calls its segments and the eager nodes between them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Container, Mapping, Sequence, Set
from typing import Any

from sotjit import config
from sotjit.backends import eager, fallbacks
from sotjit.backends.native import cache, passes, precision
from sotjit.backends.native.llvm import linker
from sotjit.backends.native.lowering import lower_segment
from sotjit.backends.native.partition import (
    functionalize,
    inplace_updates,
    output_aliases,
    segments,
)
from sotjit.backends.native.partition.dropout_masks import separate_draw
from sotjit.backends.native.partition.escape_analysis import updates
from sotjit.backends.native.partition.fingerprint import Fingerprint, digest_of, fingerprint_of
from sotjit.backends.native.partition.outlining import OutlinedBlock, blocks_of
from sotjit.backends.native.runtime import packed_weights, threads
from sotjit.backends.native.segment import CompiledSegment, Segment
from sotjit.backends.native.target import Target
from sotjit.backends.native.unlinked import UnlinkedGraph
from sotjit.graph import subgraphs, tapes
from sotjit.graph.ir import Compiled, Graph, Node
from sotjit.host import locks, system
from sotjit.prims import lowerings, verifier
from sotjit.prims.lowerings import Lowering


def target_for(options: config.Options) -> Target:
    host = Target.host(threads.available(options.threads))
    return dataclasses.replace(host, fast_math=options.fast_math)


def may_compile(node: Node) -> bool:
    """Whether this process may run generated code. If not, report a fallback at `node`."""
    if not (is_allowed := system.may_make_executable()):
        fallbacks.announce(fallbacks.Fallback(node, *linker.DENIAL, warns=True))
    return is_allowed


def compile_graph(graph: Graph, options: config.Options) -> Compiled:
    if graph.nodes and not may_compile(graph.nodes[0]):
        return eager.compile_graph(graph)
    unlinked, groups = compile_unlinked(graph, options)
    run = unlinked.link()
    return Compiled(_while_linkable(run, graph) if tapes.has_live_outputs(graph) else run, groups)


def _while_linkable(run: Callable[..., Any], graph: Graph) -> Callable[..., Any]:
    """Wrap a differentiable graph to run eagerly once the process forbids new executable memory.

    Its backward pass is compiled only when it first runs, and would fail then.
    """

    @functools.cache
    def replay() -> Callable[..., Any]:
        may_compile(graph.nodes[0])
        return eager.compile_graph(graph).run

    is_denied = system.denies_write_execute
    return lambda *args: replay()(*args) if is_denied() else run(*args)


def compile_unlinked(
    graph: Graph, options: config.Options, eager_nodes: Container[Node] = ()
) -> tuple[UnlinkedGraph, list[list[Node]]]:
    """Partition and compile a graph. Also return, for each launch, the nodes that it computes."""
    freed = tapes.freed_results(graph.nodes)
    core, afterwards, outputs = output_aliases.split(graph)
    freed = {new for old, new in zip(graph.outputs, outputs) if old in freed}
    made = {var for node in core for var in node.outputs}
    needed = dict.fromkeys([*outputs, *(var for node in afterwards for var in node.inputs)])
    graph = dataclasses.replace(graph, nodes=[*core], outputs=[x for x in needed if x in made])
    rewritten = (
        functionalize.functionalize(graph)
        if tapes.trains(graph.nodes)
        else inplace_updates.redirect_writes(graph)
    )
    originals = {
        part: core[original] for node, original in rewritten.items() for part in separate_draw(node)
    }
    graph = dataclasses.replace(graph, nodes=list(originals))
    fingerprints = {node: fingerprint_of(node) for node in graph.nodes}
    native, externs, parts = segments.plan(graph, options.precision, fingerprints, eager_nodes)
    compiler = _Compiler(graph, options, fingerprints, native, externs)
    wanted, numbers, calls, native_calls = set(outputs), set(graph.numbers), [], set()
    groups: list[list[Node]] = []
    pieces = [
        x
        for part in parts
        for x in (blocks_of(part, fingerprints) if isinstance(part, list) else [part])
    ]
    for piece in reversed([*pieces, *afterwards]):
        if isinstance(piece, OutlinedBlock):
            nodes = piece.nodes
            segment = subgraphs.extract(graph, nodes, wanted, lambda node: native[node].operands)
            segment.numbers = [var for var in segment.outputs if var in numbers]
            piece, kernels = compiler.call_of(segment, piece)
            native_calls.add(piece)
            groups[:0] = (
                list(dict.fromkeys(originals[nodes[k]] for k in each if nodes[k] not in externs))
                for each in kernels
            )
        calls.append(piece)
        wanted.update(piece.inputs)
        numbers.difference_update(piece.inputs)
    linked = dataclasses.replace(graph, nodes=calls[::-1], outputs=outputs)
    return UnlinkedGraph(linked, frozenset(native_calls), freed), groups


class _Compiler:
    """Compiles each distinct segment of a graph once, unless the disk has it."""

    def __init__(
        self,
        graph: Graph,
        options: config.Options,
        fingerprints: Mapping[Node, Fingerprint],
        lowered: Mapping[Node, Lowering],
        externs: Set[Node],
    ) -> None:
        self.options, self.target, self.externs = options, target_for(options), externs
        self.fingerprints, self.lowered, self.known = (
            fingerprints,
            lowered,
            dict[str, CompiledSegment](),
        )
        # Code for other sizes would be right too, but its loops may round in another way.
        is_free = lambda x: type(x.hint) is float and graph.conditions is not None
        hints = [float if is_free(x) else x.hint for x in graph.symbols]
        weights = (x for x in graph.parameters if len(x.meta.shape) == 2)
        self.packs_floats = (
            sum(x.meta.traced_bytes for x in weights) <= packed_weights.MOST_COPIED_BYTES
        )
        checks = verifier.is_enabled()
        self.key_parts = options, self.target, graph.conditions, hints, checks, self.packs_floats

    def call_of(self, segment: Graph, block: OutlinedBlock) -> tuple[Node, Sequence[Sequence[int]]]:
        """Return a node that calls the compiled segment, and each launch's node positions."""
        # Autograd's nodes are made in the segment's grad mode.
        segment.grad_enabled |= any(not var.meta.stop_gradient for var in segment.outputs)
        compiled = self._cached(segment, block)
        load = compiled.load
        if not self.externs.isdisjoint(segment.nodes):
            load = functools.partial(load, segment.nodes)
        if not compiled.updates:
            call = subgraphs.call_of(segment, "segment", load)
            call.args += tuple(block.arguments.values())
            return call, compiled.groups
        # The eager calls also take tensors of which the native code needs only the shape.
        taken = set(segment.inputs)
        more = [x for x in subgraphs.extract(segment, segment.nodes, ()).inputs if x not in taken]
        whole = dataclasses.replace(segment, inputs=more + segment.inputs)
        other = functools.partial(_without_updates, whole, self.options)
        load = functools.partial(_load_with_fallback, load, len(more), other)
        return subgraphs.call_of(whole, "segment", load), compiled.groups

    def _cached(self, segment: Graph, block: OutlinedBlock) -> CompiledSegment:
        digest = digest_of(segment, map(self.fingerprints.__getitem__, segment.nodes))
        symbols = [(x, x.low, x.high) for x in (*segment.symbols, *block.arguments)]
        externs = [k for k, node in enumerate(segment.nodes) if node in self.externs]
        key = cache.key_of(digest, block.numbers, symbols, externs, self.key_parts)
        if key not in self.known:
            if passes.is_logged() or not (compiled := cache.load(key)):
                cache.save(key, compiled := self._compile(segment, block))
            else:
                config.logger("kernels").info("loaded a segment (%s) from the disk cache", key[:12])
            self.known[key] = compiled
        return self.known[key]

    def _compile(self, segment: Graph, block: OutlinedBlock) -> CompiledSegment:
        lowered = self.lowered
        if block.arguments:
            symbols, mode = [*segment.symbols, *block.arguments], self.options.precision
            segment = dataclasses.replace(segment, nodes=block.lifted(), symbols=symbols)
            lowered = {x: lowerings.lower(x, precision.is_half(x, mode)) for x in segment.nodes}
        has_externs = not self.externs.isdisjoint(segment.nodes)
        computation = lower_segment(segment, lowered, self.externs, self.options)
        computation = passes.run(dataclasses.replace(computation, packs_floats=self.packs_floats))
        return Segment(segment, computation, self.target, has_externs).compile()


def _without_updates(graph: Graph, options: config.Options) -> Callable[..., Any]:
    """Compile the fallback for a segment that cannot write its inputs, as they are strided or
    overlap.

    If all its writes are partial, only those become eager. Otherwise the whole segment does.
    """
    writers = [node for node in graph.nodes if updates(node)]
    if all(node.op.inplace_update for node in writers):
        if not may_compile(writers[0]):
            return eager.compile_graph(graph).run
        with locks.COMPILE:
            return compile_unlinked(graph, options, writers)[0].link()
    reason = (
        f"the ops compiled with this {writers[0].name} run eagerly, as a tensor that they update "
        "is strided or shares memory with another input"
    )
    hint = "Give each updated tensor, such as a running mean, contiguous memory of its own."
    fallbacks.announce(fallbacks.Fallback(writers[0], reason, hint))
    return eager.compile_graph(graph).run


def _load_with_fallback(
    load: Callable[[], Callable[..., Any]], skipped: int, other: Callable[[], Callable[..., Any]]
) -> Callable[..., Any]:
    """Load a segment as a function that calls `other()`'s result whenever the segment declines.

    The first `skipped` arguments are only for that fallback.
    """
    run, replay = load(), functools.cache(other)

    def call(*args: Any) -> Any:
        results = run(*args[skipped:])
        return replay()(*args) if results is None else results

    return call
