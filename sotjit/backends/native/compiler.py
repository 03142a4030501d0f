"""Compiles a graph to a function that calls its segments and the eager nodes between them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Container, Mapping, Sequence, Set
from typing import Any, NamedTuple

from sotjit import config
from sotjit.backends import eager, fallbacks
from sotjit.backends.native import cache, growth, passes, plan_cache, precision
from sotjit.backends.native.callable_graph import WithFallback
from sotjit.backends.native.kernels import integer_gemm
from sotjit.backends.native.llvm import linker
from sotjit.backends.native.loops.compiling import compile_loop
from sotjit.backends.native.loops.differentiable import NativeLoop
from sotjit.backends.native.lowering import lower_segment
from sotjit.backends.native.partition import (
    functionalize,
    inplace_updates,
    measuring,
    output_aliases,
    reasons,
    segments,
)
from sotjit.backends.native.partition.dropout_masks import separate_draw
from sotjit.backends.native.partition.escape_analysis import updates
from sotjit.backends.native.partition.fingerprint import Fingerprint, digest_of, fingerprint_of
from sotjit.backends.native.partition.outlining import OutlinedBlock, blocks_of
from sotjit.backends.native.plan_cache import Plan, SegmentCall
from sotjit.backends.native.segment import CompiledSegment, Segment
from sotjit.backends.native.target import Target
from sotjit.backends.native.unlinked import UnlinkedGraph
from sotjit.graph import data_sizes, subgraphs, tapes
from sotjit.graph.ir import Compiled, Definition, Graph, Node, Var
from sotjit.graph.ops.updates import write_over
from sotjit.graph.sizes import Sym
from sotjit.host import locks, system
from sotjit.prims import lowerings, verifier
from sotjit.prims.lowerings import Lowering


def target_for(options: config.Options) -> Target:
    return dataclasses.replace(Target.host(), fast_math=options.fast_math)


def may_compile(node: Node) -> bool:
    """Whether this process may run generated code. If not, report a fallback at `node`."""
    if not (is_allowed := system.may_make_executable()):
        fallbacks.announce(fallbacks.Fallback(node, *linker.DENIAL, warns=True))
    return is_allowed


def compile_graph(graph: Graph, options: config.Options) -> Compiled:
    if graph.nodes and not may_compile(graph.nodes[0]):
        return eager.compile_graph(graph)
    unlinked, groups, why_eager = compile_unlinked(graph, options)
    run = unlinked.link()
    if tapes.has_live_outputs(graph):
        run = _while_linkable(run, graph)
    of_rewritten = functools.partial(compile_graph, options=options)
    run = growth.with_growing_caches(run, graph, of_rewritten)
    return Compiled(run, groups, why_eager)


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


class CompiledParts(NamedTuple):
    """A compiled graph that is not linked yet, and what reports say of the graph's nodes."""

    unlinked: UnlinkedGraph
    groups: list[list[Node]]  # For each launch, the nodes that it computes.
    reasons: dict[Node, str]  # Why each of the others is eager.


def compile_unlinked(
    graph: Graph,
    options: config.Options,
    eager_nodes: Container[Node] = (),
    target: Target | None = None,
) -> CompiledParts:
    """Partition a graph and compile its segments, by default for this CPU."""
    core, afterwards, outputs, copies = output_aliases.split(graph)
    freed = tapes.freed_results(graph.nodes)
    freed = {new for old, new in zip(graph.outputs, outputs) if old in freed}
    made = {var for node in core for var in node.outputs}
    needed = dict.fromkeys([*outputs, *(var for node in afterwards for var in node.inputs)])
    graph = dataclasses.replace(graph, nodes=[*core], outputs=[x for x in needed if x in made])
    originals = {node: core[source] for node, source in _prepared(graph).items()}
    of_body = functools.partial(compile_graph, options=options)
    target = target or target_for(options)
    originals = {compile_loop(x, graph, options, target, of_body): y for x, y in originals.items()}
    graph = dataclasses.replace(graph, nodes=list(originals))
    planner = _Compiler(graph, options, target)
    plan = planner.cached_plan(afterwards, outputs, eager_nodes, copies)
    calls, segment_calls, groups = list[Node](), set[Node](), list[list[Node]]()
    for step in plan.steps:
        if isinstance(step, SegmentCall):
            compiled, nodes = planner.known[step.key], step.segment.nodes
            groups += ([nodes[k] for k in each] for each in compiled.groups)
            segment_calls.add(step := _call_of(step, compiled, options))
        calls.append(step)
    groups += ([node] for node in graph.nodes if isinstance(node.target, NativeLoop))
    linked = dataclasses.replace(graph, nodes=calls, outputs=outputs)
    return CompiledParts(
        UnlinkedGraph(linked, frozenset(segment_calls), freed),
        [[*dict.fromkeys(originals[x] for x in group if x in plan.native)] for group in groups],
        {originals[node]: reason for node, reason in plan.reasons.items()},
    )


def _prepared(graph: Graph) -> dict[Node, Node]:
    """Rewrite a graph's nodes so that more can be native, and map each to its original."""
    rewritten = (
        functionalize.functionalize(graph)
        if tapes.trains(graph.nodes)
        else inplace_updates.redirect_writes(graph)
    )
    measured = measuring.measure_first([*rewritten]).items()
    return {part: rewritten[source] for node, source in measured for part in separate_draw(node)}


def _call_of(step: SegmentCall, compiled: CompiledSegment, options: config.Options) -> Node:
    """A node whose target loads the compiled segment."""
    segment, load = step.segment, compiled.load
    if step.has_externs:
        load = functools.partial(load, segment.nodes)
    if compiled.updates:
        # The eager calls also take tensors of which the native code needs only the shape.
        taken = set(segment.inputs)
        more = [x for x in subgraphs.extract(segment, segment.nodes, ()).inputs if x not in taken]
        segment = dataclasses.replace(segment, inputs=more + segment.inputs)
        other = functools.partial(_without_updates, segment, options)
        load = functools.partial(WithFallback, load, len(more), other)
    call = subgraphs.call_of(segment, "segment", load)
    call.args += step.arguments
    call.defines = step.defines
    return call


class _Compiler:
    """Plans a graph and compiles each distinct segment once, unless the disk has them."""

    fingerprints: Mapping[Node, Fingerprint]
    lowered: Mapping[Node, Lowering]
    externs: Set[Node]

    def __init__(self, graph: Graph, options: config.Options, target: Target) -> None:
        self.graph, self.options, self.target = graph, options, target
        self.data_sizes = [each.symbol for node in graph.nodes for each in node.defines]
        self.symbols = [*graph.symbols, *self.data_sizes]
        self.known = dict[str, CompiledSegment]()  # By key.
        # Code for other sizes would be right too, but its loops may round in another way.
        is_free = lambda x: type(x.hint) is float and graph.conditions is not None
        hints = [float if is_free(x) else x.hint for x in self.symbols]
        weights = (x for x in graph.parameters if len(x.meta.shape) == 2)
        self.weight_bytes = 1 << (sum(x.meta.traced_bytes for x in weights) - 1).bit_length()
        checks = verifier.is_enabled()
        self.key_parts = options, self.target, graph.conditions, hints, checks, self.weight_bytes

    def cached_plan(
        self,
        afterwards: Sequence[Node],
        outputs: Sequence[Var],
        eager_nodes: Container[Node],
        copies: Set[Var],
    ) -> Plan:
        """The graph's plan, whose segments are then `known`. `afterwards` run last, eagerly."""
        nodes = self.graph.nodes
        entry = plan_cache.entry_for(
            dataclasses.replace(self.graph, nodes=[*nodes, *afterwards]),
            self.symbols,
            (repr(self.key_parts), len(nodes), outputs),
            [at for at, node in enumerate(nodes) if node in eager_nodes],
            [var for node in nodes for var in node.outputs if var in copies],
        )
        if entry and (plan := entry.load()):
            if all(self._load(x.key) for x in plan.steps if isinstance(x, SegmentCall)):
                return plan
        plan = self._plan(afterwards, outputs, eager_nodes, copies)
        if entry:
            entry.save(plan)
        return plan

    def _plan(
        self,
        afterwards: Sequence[Node],
        outputs: Sequence[Var],
        eager_nodes: Container[Node],
        copies: Set[Var],
    ) -> Plan:
        graph = self.graph
        self.fingerprints = prints = {node: fingerprint_of(node) for node in graph.nodes}
        partition = segments.plan(graph, self.options.precision, prints, eager_nodes, copies)
        self.lowered, self.externs = partition.lowered, partition.externs
        pieces = [
            x
            for part in partition.parts
            for x in (blocks_of(part, prints) if isinstance(part, list) else [part])
        ]
        native = partition.lowered.keys() - partition.externs
        native.update(node for node in graph.nodes if isinstance(node.target, NativeLoop))
        why_eager = {
            node: reasons.why_eager(node, graph.nodes, partition.lowerable, native)
            for node in graph.nodes
            if node not in native and node.op is not measuring.MEASURE
            if not functionalize.is_version_bump(node)
        }
        return Plan(self._steps([*pieces, *afterwards], outputs), native, why_eager)

    def _steps(
        self, pieces: Sequence[Node | OutlinedBlock], outputs: Sequence[Var]
    ) -> list[SegmentCall | Node]:
        """Make a segment of each block, which returns just what later steps need."""
        wanted, numbers, later_sizes = set(outputs), set(self.graph.numbers), set[Sym]()
        steps = list[SegmentCall | Node]()
        for piece in reversed(pieces):
            if isinstance(piece, OutlinedBlock):
                steps.append(step := self._step(piece, wanted, numbers, later_sizes))
                piece = _call_of(step, self.known[step.key], self.options)
            else:
                steps.append(piece)
            wanted.update(piece.inputs)
            numbers.difference_update(piece.inputs)
            later_sizes.update(data_sizes.symbols_of(piece) if self.data_sizes else ())
        return steps[::-1]

    def _step(
        self, block: OutlinedBlock, wanted: set[Var], numbers: Set[Var], later_sizes: Set[Sym]
    ) -> SegmentCall:
        # A size that the segment defines leaves it as an axis of an output.
        exported = [
            (symbol, var, axis)
            for node in block.nodes
            for symbol, output, axis in node.defines
            if symbol in later_sizes and (var := node.outputs[output])
        ]
        wanted.update(var for _, var, _ in exported)
        segment = self._extract(block.nodes, wanted)
        segment.numbers = [var for var in segment.outputs if var in numbers]
        # Autograd's nodes are made in the segment's grad mode.
        segment.grad_enabled |= any(not var.meta.stop_gradient for var in segment.outputs)
        return SegmentCall(
            segment,
            self._compiled(segment, block),
            tuple(block.arguments.values()),
            tuple(Definition(x, segment.outputs.index(var), axis) for x, var, axis in exported),
            not self.externs.isdisjoint(block.nodes),
        )

    def _extract(self, nodes: Sequence[Node], wanted: Container[Var]) -> Graph:
        """The nodes as a graph, which takes the data sizes of earlier nodes as symbols."""
        segment = subgraphs.extract(self.graph, nodes, wanted, lambda x: self.lowered[x].operands)
        if self.data_sizes:
            used = set[Sym]().union(*map(data_sizes.symbols_of, nodes))
            used -= data_sizes.defined_by(nodes)
            segment.symbols = [*segment.symbols, *filter(used.__contains__, self.data_sizes)]
        return segment

    def _compiled(self, segment: Graph, block: OutlinedBlock) -> str:
        """Load or compile a segment, and return its key."""
        digest = digest_of(segment, map(self.fingerprints.__getitem__, segment.nodes))
        symbols = [(x, x.low, x.high) for x in (*segment.symbols, *block.arguments)]
        externs = [k for k, node in enumerate(segment.nodes) if node in self.externs]
        key = cache.key_of(digest, block.numbers, symbols, externs, self.key_parts)
        if not self._load(key):
            self.known[key] = self._compile(segment, block)
            cache.save(key, self.known[key])
        return key

    def _load(self, key: str) -> bool:
        """Make a segment `known`, and return whether that was possible without compiling it."""
        if key not in self.known and not passes.is_logged() and (compiled := cache.load(key)):
            config.logger("kernels").info("loaded a segment (%s) from the disk cache", key[:12])
            self.known[key] = compiled
        return key in self.known

    def _compile(self, segment: Graph, block: OutlinedBlock) -> CompiledSegment:
        lowered = self.lowered
        if block.arguments:
            symbols, mode = [*segment.symbols, *block.arguments], self.options.precision
            segment = dataclasses.replace(segment, nodes=block.lifted(), symbols=symbols)
            lowered = {x: lowerings.lower(x, precision.is_half(x, mode)) for x in segment.nodes}
        has_externs = not self.externs.isdisjoint(segment.nodes)
        computation = lower_segment(segment, lowered, self.externs, self.options)
        window = integer_gemm.largest_window(self.target) if self.options.precision == "int8" else 0
        computation = passes.run(
            dataclasses.replace(computation, weight_bytes=self.weight_bytes, int8_window=window)
        )
        return Segment(segment, computation, self.target, has_externs).compile()


def _without_updates(graph: Graph, options: config.Options) -> Callable[..., Any]:
    """Compile the fallback for a segment that cannot write its inputs, as they are strided or
    overlap.

    If all its writes only copy data, just those become eager. Otherwise the whole segment does.
    """
    writers = [node for node in graph.nodes if updates(node)]
    if all(node.op.inplace_update or node.target is write_over for node in writers):
        if not may_compile(writers[0]):
            return eager.compile_graph(graph).run
        with locks.COMPILE:
            return compile_unlinked(graph, options, writers).unlinked.link()
    reason = (
        f"the ops compiled with this {writers[0].name} run eagerly, as a tensor that they update "
        "is strided or shares memory with another input"
    )
    hint = "Give each updated tensor, such as a running mean, contiguous memory of its own."
    fallbacks.announce(fallbacks.Fallback(writers[0], reason, hint))
    return eager.compile_graph(graph).run
