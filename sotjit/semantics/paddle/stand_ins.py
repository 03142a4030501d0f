"""Checks on a tensor that stands for others, as a rolled loop's stacked rows do for its items."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from sotjit.graph import tapes
from sotjit.graph.ir import Var
from sotjit.semantics.tracer import Tracer
from sotjit.values.symbolic_lists import Unroll
from sotjit.values.tensors import Tensor


def hide_identity(t: Tracer, tensor: Tensor, sites: Iterable[Hashable]) -> Tensor:
    """Unroll if `tensor` is compared by identity, used as a key, or given an attribute.

    In eager it may be the same object as another, such as a loop's state and an item of its list.
    """
    tensor.unknown_identity = Unroll(sites)

    def check(outputs: list[Var]) -> None:
        if tensor.namespace is not None and tensor.namespace.entries:
            tensor.require_identity()

    t.recorder.history.checks.append(check)
    return tensor


def require_private(
    t: Tracer, tensor: Tensor, sites: Iterable[Hashable], has_strides: bool = True
) -> None:
    """Unroll, once the trace has ended, if a program could tell `tensor` from what eager has.

    It stands for other tensors, and has neither their identity nor their aliases. So it and its
    views must not be returned, written, or be where a backward pass ends. Unless it `has_strides`
    like theirs, they must not meet an op that other strides make fail, such as `view`.
    """
    var, builder = tensor.var, t.heap.builder

    def check(outputs: list[Var]) -> None:
        views = {var}
        for node in builder.nodes:
            if node.views and node.inputs[:1] and node.inputs[0] in views:
                if node.op.needs_strides and node.op.fallible and not has_strides:
                    raise Unroll(sites)
                views.update(filter(None, node.outputs))
        passes = map(tapes.gradient_args, filter(tapes.is_gradients, builder.nodes))
        ends = [x for each in passes for x in (*each.wrt, *each.blocked)]
        if builder.alias_sets[var].writes or not views.isdisjoint([*outputs, *ends]):
            raise Unroll(sites)

    t.recorder.history.checks.append(check)
