"""Compiles a trace for one target into a call that needs no Python, or says why there is none.

Where the JIT would come back to Python between two segments, this puts something native:

    an op whose result is empty      nothing, as there is no element to compute
    a rolled loop                    a call of its executable
    a test for infinities            a launch that fails the call
    weights that cannot be folded    the segment without folding
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sotjit.backends import native
from sotjit.backends.native import build_program
from sotjit.backends.native.callable_graph import CallableGraph, LinkedSegment
from sotjit.backends.native.codegen.assemble import BufferInterface
from sotjit.backends.native.codegen.calls import Caller, Operand
from sotjit.backends.native.executable.data import Executable
from sotjit.backends.native.loops.differentiable import NativeLoop
from sotjit.backends.native.partition import functionalize
from sotjit.backends.native.schedule.layout import Buffer
from sotjit.backends.native.target import Target
from sotjit.exporting import empty_tensors
from sotjit.exporting.sources import Source, Traced, Untraceable
from sotjit.graph import sizes
from sotjit.graph.ir import Node, Var
from sotjit.prims import build as p
from sotjit.prims.primitives import SUM
from sotjit.saved.donation import InPlace
from sotjit.saved.fragment_calls import FragmentCalls
from sotjit.saved.fragments import ProgramSite
from sotjit.saved.tracing import Trace
from sotjit.saved.translation import fragment_of

_SIZED_BY_DATA = "one of its sizes depends on data"
_COUNT = sizes.symbol("count", 2**20, low=1)


def compile_trace(
    source: Source, traced: Traced, site: ProgramSite, numbers: Sequence[int], target: Target
) -> FragmentCalls:
    """The call that updates a loop's state in place if it can, and else the plain one."""
    if traced.in_place:
        try:
            return _compile(source, *traced.in_place, site, numbers, target)
        except Untraceable:
            pass
    return _compile(source, traced.plain, None, site, numbers, target)


def _compile(
    source: Source,
    trace: Trace,
    in_place: InPlace | None,
    site: ProgramSite,
    numbers: Sequence[int],
    target: Target,
) -> FragmentCalls:
    def refuse(node: Node, why: str) -> Untraceable:
        return Untraceable(
            f"{source.describe(node)} needs Paddle, as {why}", trace.conditions, False
        )

    graph = empty_tensors.pruned(trace.graph)
    unlinked, groups, reasons = native.compile_unlinked(graph, source.options, target=target)
    for node, why in reasons.items():
        raise refuse(node, _SIZED_BY_DATA if _reads_unknown_size(node) else why)
    weights = {var: source.weights[slot.number] for var, slot in zip(graph.inputs, trace.inputs)}
    segments: list[LinkedSegment] = []
    for node in unlinked.graph.nodes:
        if node in unlinked.segments:
            if not (segment := LinkedSegment.of(node, node.target())):
                raise refuse(_maker(trace, node), "its segment gives complex numbers or gradients")
            segments += _with_checks(segment, weights, target)
        elif isinstance(node.target, NativeLoop) and not node.random:
            segments.append(_rolled_loop(node))
        elif not functionalize.is_version_bump(node):
            raise refuse(node, "it draws random numbers" if node.random else _SIZED_BY_DATA)
    fragment = fragment_of(trace, site, None)
    fragment.link(numbers)
    whole = dataclasses.replace(unlinked.graph, outputs=trace.graph.outputs)
    fragment.callable, fragment.in_place = CallableGraph(whole, segments), in_place
    calls = FragmentCalls(fragment, source.weights, target)
    if not calls.native:
        raise refuse(trace.graph.nodes[-1], "it or an earlier op computes a size in Python")
    return calls


def _reads_unknown_size(node: Node) -> bool:
    return any(None in var.meta.shape for var in node.inputs)


def _maker(trace: Trace, segment: Node) -> Node:
    """The last of the trace's nodes that gives one of a segment's results."""
    makers = [x for x in trace.graph.nodes if not set(segment.outputs).isdisjoint(x.outputs)]
    return (makers or trace.graph.nodes)[-1]


def _with_checks(
    segment: LinkedSegment, weights: Mapping[Var, Any], target: Target
) -> Iterator[LinkedSegment]:
    """A segment, after what `Frozen` would test before it (`prims/passes/conv_folding.py`)."""
    frozen = segment.frozen
    if frozen and frozen.derived_inputs([*map(weights.get, segment.inputs)]) is None:
        assert frozen.folds
        yield segment._replace(executable=frozen.folds.build_unfolded(), frozen=None)
        return
    for var in (segment.inputs[k] for k in (frozen.finite if frozen else ())):
        args = var, sizes.product(var.meta.shape)
        node = dataclasses.replace(segment.node, args=args, outputs=())
        yield LinkedSegment(node, [var], _finite_check(var.meta.dtype, target), None)
    yield segment


def _finite_check(dtype: str, target: Target) -> Executable:
    """A program of a tensor and its size, which fails unless the tensor's sum is finite."""
    x = p.parameter((_COUNT,), dtype)
    total = p.cast(p.reduce(SUM, x, [0]), dtype)
    test = build_program.build([x], [(total - total).differs(0)], [_COUNT], target).routine
    caller, tensor, flag = Caller(), Buffer("input", _COUNT, dtype), Buffer("arena", 1, "bool")
    caller.call(test, [Operand(tensor), Operand(flag)])
    caller.fail_as_not_finite(flag)
    return caller.finish(BufferInterface([tensor], symbols=[_COUNT]), target).executable


def _rolled_loop(node: Node) -> LinkedSegment:
    loop, (operands, count, symbols) = node.target, node.args
    assert isinstance(loop, NativeLoop)
    call = dataclasses.replace(node, args=(*operands, *(symbols[k] for k in loop.picks), 0, count))
    return LinkedSegment(call, operands, loop.runner.executable, None)
