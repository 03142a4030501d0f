"""Compiles a trace for one target into a call that needs no Python, or says why there is none.

Where the JIT would come back to Python between two segments, this puts something native:

    an op whose result is empty      nothing, as there is no element to compute
    a rolled loop                    a call of its executable
    a test for infinities            a launch that fails the call
    weights that cannot be folded    the segment without folding
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sotjit.backends import native
from sotjit.backends.native import UnlinkedGraph, build_program
from sotjit.backends.native.callable_graph import CallableGraph, LinkedSegment
from sotjit.backends.native.codegen.assemble import BufferInterface
from sotjit.backends.native.codegen.calls import Caller, Operand
from sotjit.backends.native.executable.data import Executable
from sotjit.backends.native.loops.differentiable import NativeLoop
from sotjit.backends.native.partition import functionalize
from sotjit.backends.native.schedule.layout import Buffer
from sotjit.backends.native.target import Target
from sotjit.config import Options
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


class Request(NamedTuple):
    """A site that needs a fragment, and the values of its symbols."""

    source: Source
    options: Options
    site: ProgramSite
    numbers: Sequence[int]

    def compile(self, traced: Traced, target: Target) -> FragmentCalls:
        """The call that updates a loop's state in place if it can, and else the plain one."""
        if traced.in_place:
            with contextlib.suppress(Untraceable):
                return self._compile(*traced.in_place, target)
        return self._compile(traced.plain, None, target)

    def _compile(self, trace: Trace, in_place: InPlace | None, target: Target) -> FragmentCalls:
        graph = empty_tensors.pruned(trace.graph)
        unlinked, _, reasons = native.compile_unlinked(graph, self.options, target=target)
        for node, why in reasons.items():
            raise self._refusal(trace, node, _SIZED_BY_DATA if _reads_unknown_size(node) else why)
        whole = dataclasses.replace(unlinked.graph, outputs=trace.graph.outputs)
        fragment = fragment_of(trace, self.site, None)
        fragment.link(self.numbers)
        fragment.callable = CallableGraph(whole, [*self._segments(trace, unlinked, target)])
        fragment.in_place = in_place
        if not (calls := FragmentCalls(fragment, self.source.weights, target)).native:
            why = "it or an earlier op has a size, a rank or a dtype that only Python can handle"
            raise self._refusal(trace, trace.graph.nodes[-1], why)
        return calls

    def _segments(
        self, trace: Trace, unlinked: UnlinkedGraph, target: Target
    ) -> Iterator[LinkedSegment]:
        tensors = (self.source.weights[slot.number] for slot in trace.inputs)
        weights, load = dict(zip(trace.graph.inputs, tensors)), functools.cache(operator.call)
        for node in unlinked.graph.nodes:
            if node in unlinked.segments:
                if not (segment := LinkedSegment.of(node, load(node.target))):
                    why = "its segment gives complex numbers or gradients"
                    raise self._refusal(trace, _maker(trace, node), why)
                yield from _with_checks(segment, weights, target)
            elif isinstance(node.target, NativeLoop) and not node.random:
                yield _rolled_loop(node)
            elif not functionalize.is_version_bump(node):
                why = "it draws random numbers" if node.random else _SIZED_BY_DATA
                raise self._refusal(trace, node, why)

    def _refusal(self, trace: Trace, node: Node, why: str) -> Untraceable:
        reason = f"{self.source.describe(node)} needs Paddle, as {why}"
        return Untraceable(reason, trace.conditions, False)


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
