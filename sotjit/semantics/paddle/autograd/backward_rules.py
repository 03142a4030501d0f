"""Traces `backward` and `paddle.grad` as `gradients` nodes, or breaks the graph.

Every `Break` here leads to the graph-break route of `docs/gradients.md`.
"""

from __future__ import annotations

from collections.abc import Sequence as Listed
from typing import Any

import paddle

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.graph import tapes
from sotjit.graph.ir import Node, Var
from sotjit.graph.result_inference import TensorHandle
from sotjit.paddle_compat.autograd import engine
from sotjit.semantics.paddle.autograd import reducer_rules, saved_hooks
from sotjit.semantics.paddle.autograd.gradient_slots import (
    require_leaf,
    require_plain_leaf,
    require_training_capture,
    slot_of,
)
from sotjit.semantics.paddle.autograd.history import PyLayerCall
from sotjit.semantics.paddle.autograd.pylayer_rules import is_tracked
from sotjit.semantics.paddle.autograd.sparse_gradients import rows_of
from sotjit.semantics.python.constant_folding import read_now
from sotjit.semantics.tracer import Tracer, rule
from sotjit.values.base import NONE, Value, is_none
from sotjit.values.containers import Sequence
from sotjit.values.tensors import Tensor

Roots = list[tuple[Tensor, Tensor | None]]  # Where a backward pass starts, and with which seed.


def _tensors(value: Any, name: str) -> list[Any]:
    items = value.forced() if isinstance(value, Sequence) else [value]
    if not all(isinstance(item, Tensor) or is_none(item) for item in items):
        raise Break(graph_breaks.AUTOGRAD, name)
    return [item if isinstance(item, Tensor) else None for item in items]


def _roots(t: Tracer, outputs: Value, seeds: Value, name: str) -> Roots:
    require_training_capture(t, name)
    saved_hooks.require_no_hooks(t)
    tensors = _tensors(outputs, name)
    roots = list(zip(tensors, _tensors(seeds, name) or [None] * len(tensors)))
    unusual = len(set(tensors)) < len(tensors) or any(
        y.is_gradient or y.var.meta.stop_gradient or (seed and seed.var.meta[:2] != y.var.meta[:2])
        for y, seed in roots
    )
    if unusual:
        raise Break(graph_breaks.AUTOGRAD, name)
    return roots


class _BackwardPass:
    """Traces one backward pass. The `backward` of each `PyLayer` on its way adds further roots."""

    def __init__(self, t: Tracer, roots: Roots, blocked: Listed[Tensor], name: str) -> None:
        self.t, self.roots, self.blocked, self.name = t, roots, blocked, name
        self.history, self.nodes = t.recorder.history, t.heap.builder.nodes
        self.pylayer_calls: list[PyLayerCall] = []  # Those whose gradients are among the roots.
        # For each input of those, its gradient's `stop_gradient`, and the results of the PyLayer.
        self.returned: dict[Var | None, tuple[bool, list[Var]]] = {}
        self.delivers, self.reduced = False, set[Tensor]()  # See reducer_rules.py.

    def tape(self) -> list[Node]:
        outputs = [y.var for y, _ in self.roots]
        return tapes.history_of(self.nodes, outputs, {x.var for x in self.blocked})

    def leaves(self, wrt: list[Tensor] | None = None) -> list[Tensor]:
        """Return the leaves of the pass's tape. Break at a hook or at older history.

        A pass for only `wrt` calls no hook of another leaf, and goes into older history only if
        that could lead to one of them.
        """
        found = []
        blocked = {x.var for x in self.blocked}
        for var in tapes.leaves_of(self.tape(), [y.var for y, _ in self.roots]):
            if var in blocked:
                continue
            tensor = self.history.leaves.get(var) or self.t.heap.inputs.get(var)
            if tensor is None or tensor.var is not var:
                raise Break(graph_breaks.OUTSIDE_HISTORY, self.name)
            if self.delivers and reducer_rules.is_reduced(self.t, tensor):
                self.reduced.add(tensor)
            elif wrt is not None and tensor.source and tensor not in wrt:
                if any(x.source for x in wrt):
                    require_leaf(self.t, tensor, self.name)
            else:
                require_plain_leaf(self.t, tensor, self.name, needs_slot=self.name == "backward")
            found.append(tensor)
        return found

    def trace_pylayers(self) -> None:
        """Trace the `backward` of each `PyLayer` that is reached, from the latest call back."""
        for call in reversed(self.history.pylayer_calls):
            if reached := [leaf for leaf in call.leaves if leaf in self.leaves()]:
                if not self.history.can_differentiate(call, self.tape()):
                    raise Break(graph_breaks.AUTOGRAD, f"{self.name} through this PyLayer")
                found = dict(zip(reached, self.run(reached, retain=True, create=False)))
                self.roots = self.roots + self._back_through(call, found)
                self.pylayer_calls.append(call)
                call.is_used = True

    def _back_through(self, call: PyLayerCall, found: dict[Tensor, Tensor | None]) -> Roots:
        journal = self.t.heap.journal
        first, effects = len(self.nodes), len(journal)
        roots = call.backward(found)
        shows = len(journal) > effects or any(node.random for node in self.nodes[first:])
        if shows and len(self.history.pylayer_calls) > 1:  # Paddle may take them in another order.
            raise Break(graph_breaks.AUTOGRAD, f"{self.name} through PyLayers with side effects")
        for x, gradient in roots:
            self.returned[x.var] = not (gradient and is_tracked(gradient)), call.results
        return roots

    def stops_gradient(self, leaf: Tensor) -> bool:
        """Return the `stop_gradient` that eager gives the leaf's `.grad`.

        It is that of the first gradient to arrive, and only one from a `PyLayer` can have it set.
        """
        if not any(flag for flag, _ in self.returned.values()):
            return False
        users = (node for node in self.tape() if leaf.var in tapes.differentiable_inputs(node))
        terms = [self.returned.get(x.outputs[0]) or (False, x.outputs) for x in users]
        flag, last = terms[-1] if terms else (False, ())
        for results in (results for other, results in terms if other != flag):
            dependents = {*results}
            for node in self.nodes:
                dependents.update(() if dependents.isdisjoint(node.inputs) else node.outputs)
            if dependents.isdisjoint(filter(None, last)):  # Paddle's queue decides which is first.
                raise Break(graph_breaks.AUTOGRAD, f"{self.name} through a PyLayer and around it")
        return flag

    def sparse_lookups(self, leaves: list[Tensor]) -> dict[Tensor, list[Node]]:
        """Return the leaves that only sparse `embedding` nodes use, each with those nodes."""
        tape = self.tape()
        if not any(node.op.sparse_gradient for node in tape):
            return {}
        freeing = map(tapes.gradient_args, filter(tapes.frees_its_tape, self.nodes))
        freed = {var for args in freeing for var in args.wrt}

        def is_plain(node: Node) -> bool:
            result = node.outputs[0]
            if not (result and node.op.sparse_gradient and node.rule_applies) or result in freed:
                return False
            is_written = self.t.heap.builder.alias_sets[result].writes
            return not is_written and self.history.is_intact([node])

        found = {}
        for leaf in leaves:
            users = [node for node in tape if leaf.var in tapes.differentiable_inputs(node)]
            if all(leaf is not y for y, _ in self.roots) and all(map(is_plain, users)):
                found[leaf] = users
        return found

    def run(self, wrt: list[Tensor], retain: bool, create: bool) -> list[Tensor | None]:
        """Record a `gradients` node from the roots to `wrt`, and return its results."""
        # Were one of them also another input, its gradient would have further terms.
        self.t.heap.unaliased.update((x, None) for x in (*wrt, *self.blocked) if x.source)
        tape = tapes.reaching(self.tape(), [x.var for x in wrt])
        if sparse := next((node for node in tape if node.op.sparse_gradient), None):
            raise Break(graph_breaks.SPARSE_GRADIENT, f"{self.name} through {sparse.name}")
        if not self.history.is_intact(tape):
            raise Break(
                graph_breaks.AUTOGRAD, f"{self.name} through history that was freed or changed"
            )
        if self.history.has_recomputed(tape) and self.name != "backward":
            raise Break(graph_breaks.AUTOGRAD, f"{self.name} through recompute")
        self.history.require_same_reruns(tape)
        return self.t.recorder.gradients(self.roots, wrt, self.blocked, retain, create, self.name)


@rule(engine.run_backward)
def backward(
    t: Tracer, outputs: Value, seeds: Value, retain: Value, dump: Value = NONE
) -> Value | None:
    if retain.cls is not bool or not is_none(dump):
        return None
    delivers = reducer_rules.can_deliver(t)
    # Not all hooks of a distributed job can be seen, but a delivery runs them all.
    if not delivers and read_now(t, paddle.distributed.is_initialized).python():
        raise Break(graph_breaks.AUTOGRAD, "backward in a distributed job")
    backward_pass = _BackwardPass(t, _roots(t, outputs, seeds, "backward"), (), "backward")
    backward_pass.delivers, reduced = delivers, {}
    backward_pass.trace_pylayers()
    backward_pass.history.require_no_zero_seeds([y.var for y, _ in backward_pass.roots])
    own = {leaf for call in backward_pass.pylayer_calls for leaf in call.leaves}
    leaves = backward_pass.leaves()
    lookups = (
        {}
        if delivers
        else backward_pass.sparse_lookups([leaf for leaf in leaves if leaf not in own])
    )
    leaves = [leaf for leaf in leaves if leaf not in lookups]
    looked_up = [_tensor(t, node.outputs[0]) for nodes in lookups.values() for node in nodes]
    gradients = iter(backward_pass.run([*leaves, *looked_up], retain.python(), create=False))
    for leaf, gradient in zip(leaves, gradients):
        if gradient and leaf in backward_pass.reduced:
            reduced[leaf] = gradient
        elif gradient and leaf not in own:
            slot_of(t, leaf, "backward").add(gradient, backward_pass.stops_gradient(leaf))
    for leaf, nodes in lookups.items():
        if leaf.source:
            t.heap.unaliased[leaf] = None
        pairs = zip((_tensor(t, node.inputs[0]) for node in nodes), gradients)
        if parts := [rows_of(t, ids, gradient) for ids, gradient in pairs if gradient]:
            slot_of(t, leaf, "backward").add_sparse(parts)
    if delivers:
        reducer_rules.deliver(t, reduced)
    return NONE


def _tensor(t: Tracer, var: Var | None) -> Tensor:
    assert var
    return Tensor.result(t.heap, TensorHandle(var))


@rule(engine.run_partial_grad)
def partial_grad(
    t: Tracer,
    outputs: Value,
    inputs: Value,
    seeds: Value,
    retain: Value,
    create: Value,
    only_inputs: Value,
    allow_unused: Value,
    blocked: Value,
    dump: Value = NONE,
) -> Value | None:
    name = "paddle.grad"
    backward_pass = _BackwardPass(t, _roots(t, outputs, seeds, name), _tensors(blocked, name), name)
    wrt = _tensors(inputs, name)
    unusual = len(set(wrt)) < len(wrt) or not set(wrt).isdisjoint(backward_pass.blocked)
    if unusual or not is_none(dump) or any(x.var.meta.stop_gradient for x in wrt):
        raise Break(graph_breaks.AUTOGRAD, name)
    if any(
        leaf in call.leaves
        for leaf in backward_pass.leaves(wrt)
        for call in backward_pass.history.pylayer_calls
    ):
        raise Break(graph_breaks.AUTOGRAD, f"{name} through a PyLayer")
    found = backward_pass.run(
        wrt, retain=True, create=create.python()
    )  # Paddle frees only its own copy.
    if None in found and not allow_unused.python():
        raise t.error(ValueError)
    return Sequence(t.heap, list, [tensor or NONE for tensor in found])
