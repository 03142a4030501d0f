"""Keeps the backward pass of a `DataParallel` model in the graph, and its reducer in Paddle.

The reducer averages the gradients over the ranks, from a hook on each parameter. So the graph only
computes the gradients, and then ends. Its fragment *delivers* them, by a backward pass of Paddle's
that starts at the parameters themselves and so runs nothing but their hooks:

    y = model(x)            in the graph:  y = ...; g = gradients([loss], wrt=[w])
    loss.backward()    ->   after it:      reducer.prepare_for_backward([w]); backward([w], [g])
    optimizer.step()        the next graph

The ranks thus make the same collectives as in eager, whichever of them are compiled.
"""

from __future__ import annotations

import paddle

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.graph import tapes
from sotjit.graph.ir import Var
from sotjit.guards.checks import Claim
from sotjit.guards.sources import Call
from sotjit.paddle_compat import traced
from sotjit.paddle_compat.autograd import engine, leaf_state
from sotjit.paddle_compat.ops import c_ops
from sotjit.semantics.tracer import Tracer, rule
from sotjit.values.base import NONE, Emitter, Value
from sotjit.values.containers import Sequence
from sotjit.values.tensors import Tensor


class _Reached(Value):
    """The tensors from which a reducer searches autograd's graph for the parameters in use.

    They are the model's outputs. Once the graph's own backward pass has used up their history, they
    are views of the tensors from outside that it led to.
    """

    cls = list

    def __init__(self, t: Tracer, outputs: list[Tensor]) -> None:
        self.t, self.outputs = t, outputs
        variables, inputs = [x.var for x in outputs], t.heap.inputs
        tape = tapes.history_of(t.heap.builder.nodes, variables)
        self.ends = [inputs[var] for var in tapes.leaves_of(tape, variables) if var in inputs]

    def reconstruct(self, out: Emitter) -> str:
        if not self.t.recorder.history.delivery:
            return out(Sequence(self.t.heap, list, self.outputs))
        return out.define(self, "{}({})", _views_of, Sequence(self.t.heap, list, self.ends))


def _views_of(tensors: list[paddle.Tensor]) -> list[paddle.Tensor]:
    with paddle.enable_grad():  # The search counts only what it reaches through some op.
        return [c_ops.reshape(x, x.shape) for x in tensors]


@rule(traced.prepare_for_backward)
def prepare_for_backward(t: Tracer, reducer: Value, outputs: Value) -> Value | None:
    history = t.recorder.history
    items = outputs.forced() if isinstance(outputs, Sequence) else [outputs]
    tensors = [x for x in items if isinstance(x, Tensor)]
    if len(tensors) < len(items) or history.pylayer_calls or t.is_in_try_block():
        return None
    t.heap.forbid_summaries()
    t.heap.journal.append(("{}.prepare_for_backward({})", (reducer, _Reached(t, tensors))))
    history.reducers.add(reducer)
    return NONE


def can_deliver(t: Tracer) -> bool:
    """Whether just one reducer awaits this backward pass, and nothing could catch its errors.

    Several would make their collectives in another order than on a rank that runs eagerly.
    """
    history = t.recorder.history
    is_plain = not (history.pylayer_calls or history.reruns or history.delivery)
    return len(history.reducers) == 1 and is_plain and not t.is_in_try_block()


def is_reduced(t: Tracer, leaf: Tensor) -> bool:
    """Whether the tensor is a leaf from outside whose only hooks are a reducer's."""
    if not leaf.source or leaf.has_history or not leaf_state.has_only_reduce_hooks(leaf.real):
        return False
    test = Call(leaf_state.has_only_reduce_hooks, (leaf.source,))
    t.heap.guards.require(Claim(leaf.source, "is a leaf with only a reducer's hooks", test))
    return True


def deliver(t: Tracer, gradients: dict[Tensor, Tensor]) -> None:
    """Hand the gradients to their leaves after the graph, which must end with this call."""
    history, count, origin = t.recorder.history, len(t.heap.builder.nodes), t.origin()
    if not gradients:
        raise Break(graph_breaks.AUTOGRAD, "backward in a distributed job")
    lists = (Sequence(t.heap, list, part) for part in (gradients, gradients.values()))
    t.heap.journal.append(("{}({}, {}, False, None)", (engine.run_backward, *lists)))
    history.delivery = too_late = Break(
        graph_breaks.AUTOGRAD, "backward in a distributed job", origin
    )

    def require_last(outputs: list[Var]) -> None:
        if len(t.heap.builder.nodes) > count:
            raise too_late

    history.checks.append(require_last)
    t.pending_cut = graph_breaks.REDUCER
