"""Traces `PyLayer.apply`.

`forward` is traced without gradients, and its results become new leaves. When a backward pass
reaches those, `backward` is traced, and the gradients that it returns seed the `PyLayer`'s inputs.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import paddle

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.graph.ir import Var
from sotjit.paddle_compat import traced
from sotjit.paddle_compat.ops import c_ops
from sotjit.semantics.paddle.autograd.gradient_slots import require_training_capture
from sotjit.semantics.paddle.autograd.history import PyLayerCall
from sotjit.semantics.paddle.tensor_members import set_stop_gradient
from sotjit.semantics.python import attributes, operators
from sotjit.semantics.tracer import Tracer, rule
from sotjit.values.base import NONE, Constant, Object, Value, is_none
from sotjit.values.containers import Sequence
from sotjit.values.tensors import Tensor


class PyLayerContext:
    """Stands for the `ctx` of a `PyLayer`."""

    container: Any = None
    non_differentiable: Any = ()
    materialize_grads = True

    def save_for_backward(self, *tensors: Any) -> None:
        self.container = tensors

    def saved_tensor(self) -> Any:
        return self.container

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.non_differentiable = tensors

    def mark_not_inplace(self, *tensors: Any) -> None:
        pass

    def set_materialize_grads(self, value: bool) -> None:
        self.materialize_grads = value

    def set_grad_in_dtype_consistent(self, value: bool) -> None:
        pass


def items_of(value: Value) -> list[Value]:
    return list(value.forced()) if isinstance(value, Sequence) else [value]


def _tensors(values: list[Value]) -> list[Tensor]:
    """Return the tensors among the values. Break at a nested list of tensors."""
    if any(isinstance(x, Tensor) for y in values if isinstance(y, Sequence) for x in y.forced()):
        raise Break(graph_breaks.AUTOGRAD, "a PyLayer with a list of tensors")
    return [value for value in values if isinstance(value, Tensor)]


def is_tracked(tensor: Tensor) -> bool:
    return tensor.is_gradient or not tensor.var.meta.stop_gradient


@rule(traced.apply_pylayer)
def apply(t: Tracer, cls: Value, /, *args: Value, **kwargs: Value) -> Value:
    require_training_capture(t, "a PyLayer")
    inputs, context = _tensors([*args, *kwargs.values()]), Object(t.heap, PyLayerContext)
    context.escape_break = Break(graph_breaks.AUTOGRAD, "a PyLayer whose ctx is kept", t.origin())
    before = [x.var for x in inputs]
    with t.recorder.grad_mode(False):
        result = t.call(attributes.get_attribute(t, cls, "forward"), context, *args, **kwargs)
    outputs = _tensors(items_of(result))
    alias_sets = t.heap.builder.alias_sets
    shares = any(y.source or alias_sets[y.var] is alias_sets[x] for y in outputs for x in before)
    if (
        shares
        or not outputs
        or before != [x.var for x in inputs]
        or len(set(outputs)) < len(outputs)
    ):
        raise Break(graph_breaks.AUTOGRAD, "a PyLayer that returns or changes its input")
    if not (t.recorder.grad_enabled and any(map(is_tracked, inputs))):
        return result
    if not all(y.var.meta.dtype.startswith("float") for y in outputs):
        raise Break(graph_breaks.AUTOGRAD, "this PyLayer")

    fixed = items_of(attributes.get_attribute(t, context, "non_differentiable"))
    starts = {y: _new_leaf(t, y) for y in outputs if y not in fixed}
    # Each input's history goes on from a tensor of its own, whatever happens to the input later.
    entries = [t.recorder.record(c_ops.assign, (x,), {}) for x in inputs]
    backward = functools.partial(_backward, t, cls, context, entries, outputs, starts)
    tracked: Any = {y: t.recorder.record(c_ops.assign, (leaf,), {}) for y, leaf in starts.items()}
    results = [y.var for y in tracked.values()]
    t.recorder.history.pylayer_calls.append(
        PyLayerCall([*starts.values()], backward, results, t.origin())
    )
    items = [
        tracked.get(item, item) if isinstance(item, Tensor) else item for item in items_of(result)
    ]
    return items[0] if len(items) == 1 else Sequence(t.heap, tuple, items)


def _new_leaf(t: Tracer, tensor: Tensor) -> Any:
    copy = t.recorder.record(c_ops.assign, (tensor,), {})
    t.recorder.record(set_stop_gradient, (copy, Constant(False)), {})
    return copy


def _backward(
    t: Tracer,
    cls: Value,
    context: Object,
    entries: list[Any],
    outputs: list[Tensor],
    starts: Mapping[Tensor, Tensor],
    found: Mapping[Tensor, Tensor | None],
) -> list[tuple[Tensor, Tensor | None]]:
    fills = operators.truth(t, attributes.get_attribute(t, context, "materialize_grads"))
    first = len(t.heap.builder.nodes)
    with t.recorder.grad_mode(False):
        zeros = lambda y: t.call(t.heap.known(paddle.zeros_like), y) if fills else NONE
        for seed in filter(None, found.values()):
            seed.is_gradient = True
        seeds = [(y in starts and found.get(starts[y])) or zeros(y) for y in outputs]
        given = items_of(t.call(attributes.get_attribute(t, cls, "backward"), context, *seeds))
    if len(given) != len(entries) or not all(map(_fits, given, entries)):
        raise Break(graph_breaks.AUTOGRAD, "a PyLayer with unusual gradients")
    made = {var for node in t.heap.builder.nodes[first:] for var in node.outputs if var}
    _require_unshared(t, _tensors(given), made | {seed.var for seed in found.values() if seed})
    return [(x, gradient) for x, gradient in zip(entries, given) if isinstance(gradient, Tensor)]


def _require_unshared(t: Tracer, gradients: list[Tensor], fresh: set[Var]) -> None:
    """Break if a gradient shares memory with another, with an older tensor, or with an output.

    Paddle does not copy what `backward` returns. It may become a leaf's `.grad`, which is later
    accumulated and cleared in place. `fresh` has the tensors that `backward` got or made.
    """
    shared = Break(graph_breaks.AUTOGRAD, "a PyLayer whose gradient shares memory", t.origin())
    alias_sets = [t.heap.builder.alias_sets[gradient.var] for gradient in gradients]
    is_repeated = len(set(map(id, alias_sets))) < len(alias_sets)
    if is_repeated or not all(fresh.issuperset(each.tensors) for each in alias_sets):
        raise shared

    def check(outputs: list[Var]) -> None:
        if any(var in each.tensors for each in alias_sets for var in outputs):
            raise shared

    t.recorder.history.checks.append(check)


def _fits(gradient: Value, x: Tensor) -> bool:
    if x.var.meta.stop_gradient:
        return is_none(gradient)
    return isinstance(gradient, Tensor) and gradient.var.meta[:2] == x.var.meta[:2]
