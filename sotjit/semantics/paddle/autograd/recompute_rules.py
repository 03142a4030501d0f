"""The rule for `recompute`.

Eager calls the function twice: in the forward pass, and again in the backward pass. The trace calls
it once, and marks its nodes for rematerialization. That is the same only if the function has no
side effect, and if nothing that it reads has changed in between. Otherwise the graph breaks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.graph import tapes
from sotjit.graph.ir import leaves
from sotjit.paddle_compat.traced import recompute
from sotjit.semantics.paddle.autograd.gradient_slots import require_training_capture, slot_of
from sotjit.semantics.paddle.autograd.pylayer_rules import is_tracked, items_of
from sotjit.semantics.paddle.autograd.stored_gradients import GradientState
from sotjit.semantics.python import operators
from sotjit.semantics.tracer import Tracer, rule
from sotjit.values.base import TRUE, Object, Value
from sotjit.values.containers import Sequence
from sotjit.values.tensors import Tensor


@rule(recompute)
def recomputed(
    t: Tracer,
    function: Value,
    /,
    *args: Value,
    preserve_rng_state: Value = TRUE,
    use_reentrant: Value = TRUE,
    **kwargs: Value,
) -> Value:
    """Trace the function once, and break unless a second run would give the same."""
    require_training_capture(t, "recompute")
    recorder, nodes = t.recorder, t.heap.builder.nodes
    given = (item for value in (*args, *kwargs.values()) for item in items_of(value))
    tracked = [x for x in given if isinstance(x, Tensor) and is_tracked(x)]
    if "offload_indices" in kwargs or (recorder.grad_enabled and not tracked):
        raise Break(graph_breaks.AUTOGRAD, "this use of recompute")
    first, effects, changes = len(nodes), len(t.heap.journal), len(t.heap.changed)
    start = Object(t.heap, object).serial
    with recorder.recomputing():
        region, result = recorder.region, t.call(function, *args, **kwargs)
    if region is None or not recorder.grad_enabled:
        return result
    made = {var for node in nodes[first:] for var in leaves(node.outputs)}
    bases = [t.heap.builder.alias_sets[var].base for node in nodes[first:] for var in node.writes]
    draws = any(node.random for node in nodes[first:])
    outputs = [item for item in items_of(result) if isinstance(item, Tensor)]
    if (
        len(t.heap.journal) > effects
        or min(t.heap.changed[changes:], default=start) < start
        or not made.issuperset(bases)
        or (draws and not operators.truth(t, preserve_rng_state))
        or not all(y.var in made and is_tracked(y) for y in outputs)
    ):
        raise Break(graph_breaks.AUTOGRAD, "recompute of a function with side effects")
    check = _rerun_check(t, [function, *args, *kwargs.values()], first)
    recorder.history.reruns.setdefault(region, []).append(check)
    if not operators.truth(t, use_reentrant):
        return result
    results = [y.var for y in outputs]
    used = {
        x
        for node in tapes.history_of(nodes[first:], results)
        for x in tapes.differentiable_inputs(node)
    }
    results += (x.var for x in tracked if x.var not in used and _heeds_empty_gradient(t, x))
    if len(results) > 1:
        recorder.history.joint_results.append((results, t.origin()))
    if not isinstance(result, Sequence):
        return result
    items = items_of(result)
    return items[0] if len(items) == 1 else Sequence(t.heap, tuple, items)


def _heeds_empty_gradient(t: Tracer, argument: Tensor) -> bool:
    """Whether the empty gradient that eager sends to an unused argument has any effect.

    It has none only on a leaf without the fake-empty mark.
    """
    slot = slot_of(t, argument, "recompute")
    return argument.has_history or slot.is_fake_empty or GradientState.NO_LEAF in slot.before


def _rerun_check(t: Tracer, call: list[Value], first: int) -> Callable[[], None]:
    """Return a check that breaks if anything which a recomputed call may read has changed since.

    `call` has the function and its arguments, and `first` is the position of its first node.
    """
    heap, origin = t.heap, t.origin()
    class_writes = {name: dict(writes) for name, writes in heap.classes.writes.items()}
    stored = [value for writes in class_writes.values() for value in writes.values()]
    # The function may have read any existing object that the trace has met so far.
    readable = {x.serial for x in heap.externals.values() if not isinstance(x, Tensor)}
    readable |= _virtual_objects([*call, *heap.mutated, *stored])
    alias_sets = {heap.builder.alias_sets[x] for n in heap.builder.nodes[first:] for x in n.inputs}
    changes, writes = len(heap.changed), sum(len(alias_set.writes) for alias_set in alias_sets)

    def check() -> None:
        if (
            not readable.isdisjoint(heap.changed[changes:])
            or heap.classes.writes != class_writes
            or sum(len(alias_set.writes) for alias_set in alias_sets) != writes
        ):
            raise Break(
                graph_breaks.AUTOGRAD, "recompute of a function whose state changes", origin
            )

    return check


def _virtual_objects(roots: Iterable[object]) -> set[int]:
    """Return the serials of the roots, and of every virtual object that they refer to.

    This follows all attributes, as `Object.parts` leaves out some that code can read through, such
    as the mapping behind a view or an iterator.
    """
    found: set[int] = set()
    pending = [(root, True) for root in roots]
    while pending:
        item, is_root = pending.pop()
        parts: Iterable[object] = ()
        if isinstance(item, Object) and not isinstance(item, Tensor):
            if item.serial not in found and (is_root or not item.source):
                found.add(item.serial)
                parts = [part for name, part in vars(item).items() if name != "real"]
        elif type(item) is dict:
            parts = item.values()
        elif type(item) is list or type(item) is tuple:
            parts = item
        pending += ((part, False) for part in parts)
    return found
