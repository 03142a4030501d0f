"""The `.grad` of a leaf while a graph is traced, and the rules that read and write it.

In Paddle, a leaf has a slot for one gradient and a *fake-empty* mark:

| Event | The gradient | The mark |
| --- | --- | --- |
| A backward pass | Replaced if absent or marked; otherwise added to in place | Removed |
| `clear_gradient()` | Zeroed in place | Set, if there is a gradient |
| `clear_gradient(False)`, `grad = None` | Loses its memory, also for whoever holds it | Stays |
| `grad = value` | Overwritten in place | Stays |

A sparse gradient is released by either kind of clearing.

A `GradientSlot` follows these events, and only their outcome is written back after the graph. So a
whole step never stores a gradient in `.grad`:

    loss.backward()               in the graph:  g = gradients([loss], wrt=[w])
    optimizer.step()        ->                   sgd_(w, g)
    optimizer.clear_grad()        after it:      w.grad is zeros, and marked
"""

from __future__ import annotations

import functools
import operator
from typing import Any

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break, Origin
from sotjit.graph.ir import Var
from sotjit.graph.ops.updates import write_over
from sotjit.guards.checks import Claim, Is
from sotjit.guards.sources import Attribute, Call, Name
from sotjit.paddle_compat import traced, versions
from sotjit.paddle_compat._fields import gather
from sotjit.paddle_compat.autograd import leaf_state
from sotjit.paddle_compat.ops import c_ops
from sotjit.paddle_compat.tensors import share_gradient, stored_gradient
from sotjit.semantics.paddle.autograd import stored_gradients
from sotjit.semantics.paddle.autograd.sparse_gradients import SparseGradient, SparseRows
from sotjit.semantics.paddle.autograd.stored_gradients import GradientState
from sotjit.semantics.paddle.tensor_members import MEMBERS
from sotjit.semantics.python import operators
from sotjit.semantics.tracer import Tracer, rule
from sotjit.values.base import NONE, TRUE, Constant, Emitter, Value, is_none
from sotjit.values.tensors import Tensor

_CLEARED = GradientState.FAKE_EMPTY, GradientState.FAKE_EMPTY | GradientState.PRESENT
_IGNORE_THE_MARK = "grad", "clear_gradient"


class GradientSlot(Value):
    """The traced state of one leaf's `.grad`. Reconstructing it updates the real leaf."""

    def __init__(self, t: Tracer, owner: Tensor) -> None:
        self.t, self.owner, self.before = t, owner, GradientState(0)
        if owner.source:
            self.before = stored_gradients.state_of(owner.real)
        self.changed = self.is_guarded = self.is_mark_guarded = False
        self.is_presence_guarded = False  # But not the mark, which `is_guarded` covers too.
        self.is_present = GradientState.PRESENT in self.before
        self.is_fake_empty = GradientState.FAKE_EMPTY in self.before
        self.is_old = self.is_present  # It is still the gradient from before the graph.
        self.has_read_old = self.has_released_old = False
        # An old gradient becomes an input only when it is needed, and so is zeroed only then.
        self.tensor: Tensor | None = None
        self.sparse: SparseGradient | None = None  # A new gradient, if it is not a `tensor`.
        self.owes_zeros = False
        self.zeroed: tuple[int, Origin] | None = None  # Its count of writes then, and where.
        self.leftover: bool | None = None  # The `stop_gradient` of a released new gradient.

    def require_state(self) -> None:
        """Guard on the real gradient's state before the graph, unless it has been replaced."""
        if self.owner.source and not self.is_guarded:
            guards, self.is_guarded = self.t.heap.guards, True
            label = Name(f"the state of {guards.name(self.owner.source).text}.grad")
            state = Call(stored_gradients.state_of, (self.owner.source,), label=label)
            guards.require(Is(state, self.before))

    def require_state_but_mark(self) -> None:
        """Like `require_state`, but a dense gradient may be fake-empty or not.

        So one optimizer step serves whichever parameters the backward pass has reached, as in a
        mixture of experts. Whatever then sets the mark must write it back.
        """
        source = self.owner.source
        if self.is_guarded or not source or self.before not in stored_gradients.DENSE:
            self.require_state()
        elif not self.is_presence_guarded:
            self.is_presence_guarded = True
            test = Call(stored_gradients.has_dense_gradient, (source,))
            self.t.heap.guards.require(Claim(source, "has a dense gradient and no hooks", test))

    def require_state_for_backward(self) -> None:
        """Guard on what a backward pass needs to know of the leaf's existing gradient.

        After `clear_gradient()`, Paddle replaces the gradient without reading it. It is then enough
        to guard that the leaf is still marked as cleared (fake-empty) and has no hooks.
        """
        source = self.owner.source
        if self.is_guarded or not source or self.before not in _CLEARED:
            self.require_state()
        elif not self.is_mark_guarded:
            guards, self.is_mark_guarded = self.t.heap.guards, True
            fields = Call(gather, (source, leaf_state.node_fields))
            test = Call(operator.eq, (fields, leaf_state.MARKED))
            guards.require(Is(Attribute(source, "is_leaf"), True))
            guards.require(Claim(source, "has a cleared gradient and no hooks", test))

    def read(self) -> Tensor | None:
        if self.is_old and not self.tensor:
            assert self.owner.source
            found = self.t.heap.wrap(Attribute(self.owner.source, "grad"), self.owner.real.grad)
            assert isinstance(found, Tensor)
            self.tensor, self.has_read_old, found.is_made_by_source = found, True, True
            if self.owes_zeros:
                self.owes_zeros = False
                self._write(Constant(0.0))
        return self.tensor

    def add(self, gradient: Tensor, stop_gradient: bool) -> None:
        """Accumulate a gradient as a backward pass does, or replace an absent or cleared one."""
        if self.is_present and not self.is_fake_empty:
            self._require_like(gradient)
            self._write(self.t.recorder.run_untracked(c_ops.add, self._present(), gradient))
        else:
            self._replace(gradient, stop_gradient)
        self.unmark()

    def add_sparse(self, parts: list[SparseRows]) -> None:
        """Like `add`, for a sparse gradient."""
        gradient = SparseGradient(self.t, parts, self.t.origin())
        if self.sparse:
            gradient.parts, self.sparse.is_current = self.sparse.parts + parts, False
        elif self.is_present and not self.is_fake_empty:
            raise gradient.needed
        self._change()
        self.sparse, self.tensor, self.zeroed, self.is_guarded = gradient, None, None, True
        self.is_present, self.is_old, self.owes_zeros = True, False, False
        self.unmark()

    @property
    def is_old_and_sparse(self) -> bool:
        return self.is_old and GradientState.SPARSE in self.before

    def assign(self, value: Tensor) -> None:
        self.require_state()
        if self.is_present:
            self._require_like(value)
            self._write(value)
        else:
            self._replace(self.t.recorder.run_untracked(c_ops.assign, value), self._leftover_flag())

    def clear(self) -> None:
        """Trace `clear_gradient()`, which zeroes the gradient and marks it fake-empty."""
        if not self.is_present:
            return
        if self.sparse or self.is_old_and_sparse:
            self.release()
            return
        if self.tensor or self._is_held():
            self._write(Constant(0.0))
            self.zeroed = self._writes(), self.t.origin()
        else:
            self.owes_zeros = True
        self._change()
        self.is_fake_empty = GradientState.NO_LEAF not in self.before
        self.is_guarded = True

    def release(self) -> None:
        """Trace `clear_gradient(False)`, which frees the gradient's memory."""
        self.require_state()
        if not self.is_present:
            return
        if tensor := self.tensor:
            self._forbid_later_use(tensor)
            if not self.is_old:
                self.leftover = _stops_gradient(tensor)
        if self.sparse:
            self.sparse.is_current = False
            self.sparse, self.leftover = None, False
        self.has_released_old |= self.is_old
        self._change()
        self.is_present = self.is_old = self.owes_zeros = False
        self.tensor = self.zeroed = None

    def unmark(self) -> None:
        if self.is_fake_empty or (self.is_presence_guarded and not self.is_guarded):
            self._change()
            self.is_fake_empty, self.is_guarded = False, True

    def _replace(self, tensor: Tensor, stop_gradient: bool) -> None:
        self._change()
        tensor.is_gradient = not stop_gradient
        self.tensor, self.zeroed, self.is_guarded = tensor, None, True
        self.is_present, self.is_old, self.owes_zeros = True, False, False

    def _change(self) -> None:
        self.t.gradient_changes += 1
        if not self.changed:
            self.owner.record("{}", self)
        self.changed = True

    def _present(self) -> Tensor:
        if self.sparse:
            raise self.sparse.needed
        tensor = self.read()
        assert tensor
        return tensor

    def _require_like(self, tensor: Tensor) -> None:
        old, new = self._present().var.meta, tensor.var.meta
        if old.dtype != new.dtype or not self.t.heap.shapes.same(old.shape, new.shape):
            raise Break(
                graph_breaks.AUTOGRAD, "a gradient whose shape or dtype is not its tensor's"
            )

    def _write(self, value: Value) -> None:
        """Overwrite the gradient in place, so that other references to it see the change."""
        with self.t.recorder.grad_mode(False):
            self.t.recorder.record(write_over, (self._present(), value), {})

    def _writes(self) -> int:
        return len(self.t.heap.builder.alias_sets[self._present().var].writes)

    def _is_held(self) -> bool:
        """Whether the program has another reference to the old gradient, which may then be an
        input.

        Only the answer False needs a guard, as writing to the gradient is right either way.
        """
        source, real = self.owner.source, self.owner.real
        assert source
        # An earlier attempt at this trace may hold it by now, so the first answer stands.
        answers: dict[Any, Any] = self.t.heap.builder.observed
        if answers.setdefault(("held", id(real)), stored_gradients.is_held(real)):
            return True
        test = Call(stored_gradients.is_held, (source,))
        unheld = Claim(source, "has a gradient that is held", test, False, counts_references=True)
        self.t.heap.guards.require(unheld)
        return False

    def _leftover_flag(self) -> bool:
        """Return the `stop_gradient` that a gradient gets when it is assigned to an empty slot.

        Paddle refills the released tensor, whose flag stays. The graph breaks if that may be
        referenced.
        """
        source, real = self.owner.source, self.owner.real
        if self.leftover is not None or not source:
            return self.leftover is not False
        flag = None
        if not (self.has_read_old or (self.has_released_old and self._is_held())):
            read = stored_gradients.flag_for_assignment
            label = Name(f"the stop_gradient of {self.t.heap.guards.name(source).text}.grad")
            self.t.heap.guards.require(Is(Call(read, (source,), label=label), flag := read(real)))
        if flag is None:
            raise Break(graph_breaks.AUTOGRAD, "assigning to a released gradient that may be held")
        return flag

    def _forbid_later_use(self, tensor: Tensor) -> None:
        """Break if a released gradient is used later or returned, as eager frees its data."""
        builder, origin = self.t.heap.builder, self.t.origin()
        alias_set, first = builder.alias_sets[tensor.var], len(builder.nodes)

        def check(outputs: list[Var]) -> None:
            later = self.t.recorder.history.last_uses
            if any(var in outputs or later.get(var, -1) >= first for var in alias_set.tensors):
                raise Break(
                    graph_breaks.AUTOGRAD, "releasing a gradient that is still in use", origin
                )

        self.t.recorder.history.checks.append(check)

    def _require_unheld(self, origin: Origin, outputs: list[Var]) -> None:
        """Break if a cleared gradient is an output, as it would not share memory with the slot's
        zeros.
        """
        if (
            not self.t.heap.builder.alias_sets[self._present().var]
            .tensors.keys()
            .isdisjoint(outputs)
        ):
            raise Break(graph_breaks.AUTOGRAD, "clearing a gradient that is kept", origin)

    def reconstruct(self, out: Emitter) -> str:
        owner, tensor = self.owner, self.tensor
        if self.has_released_old:
            out.run("{}.clear_gradient(False)", owner)
        if self.owes_zeros:
            out.run("{}.clear_gradient()", owner)
        if self.sparse:
            parts = [tensor for rows in self.sparse.parts for tensor in rows[:2]]
            out.run(
                f"{{}}({{}}{', {}' * len(parts)})", stored_gradients.store_sparse, owner, *parts
            )
        elif self.is_old or not self.is_present:
            if not self.is_present and self.leftover is not None:
                leftover = (stored_gradients.released(self.leftover),)
                out.run("{}({}, {}[0])", share_gradient, owner, leftover)
            out.run("{}({}, {})", leaf_state.set_fake_empty, owner, self.is_fake_empty)
        elif tensor and self.zeroed and self.zeroed[0] == self._writes() and self.is_fake_empty:
            self.t.recorder.history.checks.append(
                functools.partial(self._require_unheld, self.zeroed[1])
            )
            store = stored_gradients.zeros_storer(tensor.var.meta, _stops_gradient(tensor))
            out.run("{}({})", store, owner)
        else:
            out.run("{}({}, {}, {})", stored_gradients.store, owner, tensor, self.is_fake_empty)
        return "None"


def _stops_gradient(tensor: Tensor) -> bool:
    return tensor.var.meta.stop_gradient and not tensor.is_gradient


def require_training_capture(t: Tracer, name: str) -> None:
    """Break unless the backend and this Paddle allow training code to be captured."""
    if not (t.options.captures_training and leaf_state.is_readable()):
        raise Break(graph_breaks.AUTOGRAD, name)
    if t.recorder.history.delivery:  # The gradients are not known until the graph has ended.
        raise t.recorder.history.delivery
    t.heap.forbid_summaries()


def slot_of(t: Tracer, tensor: Tensor, name: str) -> GradientSlot:
    """Return the tensor's gradient slot, with the guards that the operation `name` needs."""
    require_training_capture(t, name)
    if tensor.gradient is None:
        tensor.gradient = GradientSlot(t, tensor)
        t.recorder.history.with_slots.update(() if tensor.source else [tensor.var])
    if name == "backward":
        tensor.gradient.require_state_for_backward()
    elif name in _IGNORE_THE_MARK:
        tensor.gradient.require_state_but_mark()
    else:
        tensor.gradient.require_state()
    if tensor.gradient.is_old_and_sparse and name != "clear_gradient":
        raise Break(graph_breaks.AUTOGRAD, f"{name} with a sparse gradient")
    return tensor.gradient


def require_leaf(t: Tracer, tensor: Tensor, name: str) -> None:
    """Break unless an input has no history, and guard on that. It may have hooks."""
    assert tensor.source
    t.heap.guards.require(Is(Attribute(tensor.source, "is_leaf"), tensor.real.is_leaf))
    if tensor.has_history or not tensor.real.is_leaf:
        raise Break(graph_breaks.OUTSIDE_HISTORY, name)


def require_plain_leaf(t: Tracer, tensor: Tensor, name: str, needs_slot: bool) -> None:
    """Break unless the tensor is a leaf with no hooks, and guard on that.

    With `needs_slot`, the guard on its gradient slot serves for this too.
    """
    if tensor.has_history or tensor.is_gradient:
        raise Break(graph_breaks.OUTSIDE_HISTORY, name)
    if tensor.source and not tensor.is_plain_leaf:
        tensor.is_plain_leaf = is_plain = stored_gradients.is_plain_leaf(tensor.real)
        if needs_slot:
            slot_of(t, tensor, name)
        else:
            test = Call(stored_gradients.is_plain_leaf, (tensor.source,))
            t.heap.guards.require(Claim(tensor.source, "is a leaf with no hooks", test, is_plain))
        if not is_plain and tensor.real.is_leaf:
            raise Break(graph_breaks.HOOKED_LEAF, name)
        if not is_plain:
            raise Break(graph_breaks.OUTSIDE_HISTORY, name)


def _slot_of_leaf(t: Tracer, tensor: Tensor, name: str) -> GradientSlot:
    slot = slot_of(t, tensor, name)
    if tensor.has_history:  # It has a gradient only after `retain_grads`, which needs CPython.
        raise Break(graph_breaks.AUTOGRAD, "the gradient of a tensor that is no leaf")
    return slot


@rule(MEMBERS["grad"], stored_gradient)
def grad(t: Tracer, tensor: Tensor, value: Value | None = None) -> Value | None:
    slot = _slot_of_leaf(t, tensor, "grad")
    if value is None:
        return slot.sparse or slot.read() or NONE
    if GradientState.NO_LEAF in slot.before:
        raise Break(graph_breaks.AUTOGRAD, "grad")
    if is_none(value) and versions.GRAD_TAKES_NONE:
        slot.release()
    elif isinstance(value, Tensor) and value.var.meta[:2] == tensor.var.meta[:2]:
        if tensor.var.meta.stop_gradient:
            raise Break(graph_breaks.AUTOGRAD, "grad")
        slot.assign(value)
    else:
        raise Break(graph_breaks.AUTOGRAD, "grad")
    return NONE


@rule(traced.shared_gradient)
def shared_grad(t: Tracer, tensor: Tensor, value: Value | None = None) -> Value | None:
    return grad(t, tensor) if value is None else None


@rule(MEMBERS["clear_gradient"])
def clear_gradient(t: Tracer, tensor: Tensor, to_zero: Value = TRUE, /) -> Value | None:
    slot = _slot_of_leaf(t, tensor, "clear_gradient")
    if to_zero.cls is not bool:
        raise Break(graph_breaks.AUTOGRAD, "clear_gradient")
    if operators.truth(t, to_zero):
        slot.clear()
    else:
        slot.release()
    return NONE


@rule(traced.unset_fake_empty)
def unset_fake_empty(t: Tracer, tensor: Tensor) -> Value:
    _slot_of_leaf(t, tensor, "grad").unmark()
    return NONE
