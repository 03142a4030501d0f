"""Records the traced code's op calls as graph nodes, under the current gradient mode and marks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from collections.abc import Sequence as Listed
from typing import Any, NamedTuple

import paddle

from sotjit.backends import quantizable
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.graph import marks, result_inference, tapes
from sotjit.graph.builder import RecordedCall
from sotjit.graph.calls import CallContext
from sotjit.graph.dtypes import HALVES, UNDEFINED
from sotjit.graph.ir import Graph, Marks, Node, Var, leaves, map_leaves
from sotjit.graph.ops.no_schema import is_capturable
from sotjit.graph.ops.registry import name_of, schema_of
from sotjit.graph.result_inference import TensorHandle
from sotjit.graph.schema import Writes
from sotjit.guards.checks import Is
from sotjit.guards.sources import Attribute
from sotjit.host.interrupts import reraise_if_signalled
from sotjit.paddle_compat.framework import is_grad_enabled
from sotjit.paddle_compat.ops import c_ops
from sotjit.semantics.paddle.arguments import Arguments
from sotjit.semantics.paddle.autograd import saved_hooks, whole_slices
from sotjit.semantics.paddle.autograd.history import AutogradHistory
from sotjit.semantics.paddle.autograd.sparse_gradients import SparseGradient
from sotjit.semantics.paddle.graph_effects import Effects
from sotjit.semantics.paddle.tensor_members import set_stop_gradient
from sotjit.semantics.python.attributes import thread_namespace
from sotjit.semantics.python.constant_folding import read_now
from sotjit.semantics.tracer import Tracer
from sotjit.values.arrays import ExternalArray
from sotjit.values.base import FALSE, Constant, Opaque, Value
from sotjit.values.containers import Sequence, Slice
from sotjit.values.tensors import Tensor


@contextlib.contextmanager
def as_breaks(name: str) -> Iterator[None]:
    """A context that turns the graph builder's errors for the op `name` into graph breaks."""
    try:
        yield
    except result_inference.NeedsData as error:
        raise Break(graph_breaks.TENSOR_VALUE, str(error)) from None
    except result_inference.NeedsSize:
        raise Break(graph_breaks.DATA_SIZE) from None
    except result_inference.Fails as error:
        assert error.__cause__
        reraise_if_signalled(error.__cause__)
        raise Break(graph_breaks.RAISES, f"{name}'s {type(error.__cause__).__name__}") from None
    except result_inference.NotCapturable:
        raise Break(graph_breaks.CALL, f"the op {name}") from None


class Recorded(NamedTuple):
    """The transcript's entry for one op: its call, and its symbolic operands and results."""

    made: RecordedCall
    operands: list[Tensor]
    results: list[Tensor]
    depth: int  # Of the frame whose line the node has.


class Recorder:
    """Adds the traced code's ops to the graph, and tracks side effects and autograd history."""

    def __init__(self, t: Tracer) -> None:
        self.t, self.heap, self.nodes = t, t.heap, t.heap.builder.nodes
        self.effects = Effects(t.heap, in_order=t.options.captures_training)
        self.history = AutogradHistory(t.heap.builder)
        self.grad_override: bool | None = None
        self.region: int | None = None

    @property
    def grad_at_entry(self) -> bool:
        return read_now(self.t, is_grad_enabled).python()

    @property
    def grad_enabled(self) -> bool:
        return self.grad_at_entry if self.grad_override is None else self.grad_override

    @contextlib.contextmanager
    def grad_mode(self, enabled: bool) -> Iterator[None]:
        before, self.grad_override = self.grad_override, enabled
        try:
            yield
        finally:
            self.grad_override = before

    @contextlib.contextmanager
    def recomputing(self) -> Iterator[None]:
        """A context whose nodes are marked for the backward pass to compute again."""
        before = self.region
        self.region = len(self.nodes) if before is None and self.grad_enabled else before
        try:
            yield
        finally:
            self.region = before

    def record(self, target: Any, values: tuple[Value, ...], keywords: dict[str, Value]) -> Value:
        """Add a call of the op `target` to the graph, and return its symbolic result."""
        if sparse := next((x for x in values if isinstance(x, SparseGradient)), None):
            return sparse.record(target, values, keywords)
        name, count = name_of(target), len(self.nodes)
        if not is_capturable(name):
            raise Break(graph_breaks.CALL, f"the op {name}")
        if count >= graph_breaks.MAX_NODES:
            raise Break(graph_breaks.GRAPH_SIZE)
        arguments, origin = Arguments(self.heap.shapes), self.t.origin()
        args = [arguments.plain(value) for value in values]
        kwargs = {key: arguments.plain(value) for key, value in keywords.items()}
        setting = CallContext(self.grad_enabled, self._marks(), origin.filename, origin.lineno)
        operands = {x.handle: x for x in arguments.tensors.values()}
        if setting.grad_enabled and (gradients := [x for x in operands.values() if x.is_gradient]):
            for tensor in gradients:
                tensor.is_gradient = False
                self.record(set_stop_gradient, (tensor, FALSE), {})
                tensor.has_history = True  # So that no backward pass ends here.
            return self.record(target, values, keywords)
        if setting.grad_enabled and not all(var.meta.stop_gradient for var in arguments.tensors):
            saved_hooks.require_no_hooks(self.t)
        with as_breaks(name):
            try:
                result = self.heap.builder.call(target, args, kwargs, setting)
            except result_inference.Fails:
                may_widen = self.heap.widens_weights and not schema_of(name).writes
                if may_widen and (retried := self._in_float32(target, values, keywords)):
                    return retried
                raise
        value = self._value(result, operands)
        if len(self.nodes) == count:
            return value
        node = self.nodes[-1]
        if not (node.op.has_results or self.t.options.captures_training):
            raise Break(graph_breaks.CALL, f"the op {name}")
        self._note(arguments.tensors, _tensors_in(value), origin.depth)
        return value if node.op.has_results else self._unknown_results(name, node.op.returns)

    def _in_float32(
        self, target: Any, values: tuple[Value, ...], keywords: dict[str, Value]
    ) -> Value | None:
        """Record an op that eager refuses, with its half operands widened. None if it has none."""
        count = len(self.nodes)

        def widened(value: Value) -> Value:
            if isinstance(value, Sequence):
                return Sequence(self.heap, value.base, map(widened, value.forced()))
            is_half = isinstance(value, Tensor) and value.var.meta.dtype in HALVES
            cast = value, Constant(paddle.float32)
            return self.record(c_ops.cast, cast, {}) if is_half else value

        values = tuple(map(widened, values))
        keywords = {key: widened(value) for key, value in keywords.items()}
        return self.record(target, values, keywords) if len(self.nodes) > count else None

    def run(self, target: Any, *args: Any) -> Tensor:
        """Record an op that gives one tensor. Its arguments may be plain data, with symbols."""

        def value(arg: Any) -> Value:
            if isinstance(arg, list | tuple):
                return Sequence(self.heap, type(arg), map(value, arg))
            if isinstance(arg, slice):
                start, stop, step = map(value, (arg.start, arg.stop, arg.step))
                return Slice(self.heap, slice, start=start, stop=stop, step=step)
            return arg if isinstance(arg, Value) else self.heap.number(arg)

        simplified = map_leaves(self.heap.shapes.simplify, args)
        result = self.record(target, tuple(map(value, simplified)), {})
        assert isinstance(result, Tensor)
        return result

    def run_untracked(self, target: Any, *args: Any) -> Tensor:
        with self.grad_mode(False):
            return self.run(target, *args)

    def repeat(
        self, made: RecordedCall, tensors: list[Tensor], where: tuple[str, int], depth: int
    ) -> list[Tensor]:
        """Add a copy of an earlier op call to the graph, and return its result tensors.

        `tensors` are the new operands, which must match the old in shape and dtype.
        """
        operands = {x.handle: x for x in tensors}
        before = {handle.var: x for handle, x in operands.items()}
        handles = leaves(self.heap.builder.repeat(made, [*operands], where))
        results = [
            operands.get(x) or Tensor.result(self.heap, x)
            for x in handles
            if type(x) is TensorHandle
        ]
        self._note(before, results, depth)
        return results

    def _note(self, operands: dict[Var, Tensor], results: list[Tensor], depth: int) -> None:
        """Log the newest node's side effects, autograd history and transcript entry.

        `operands` is keyed by the variables that the tensors had before any in-place write of the
        node.
        """
        made = self.heap.builder.last
        assert made
        if made.node.grad_enabled and made.node.op.writes is not Writes.FLAG:
            self._require_no_leaves(made.node)
        self.effects.note(made.node, operands)
        self.history.note(made.node, results)
        if transcript := self.heap.transcript:
            tensors = [operands[x] for x in made.operands]
            transcript.ops.append(Recorded(made, tensors, results, depth))

    def _require_no_leaves(self, node: Node) -> None:
        """Break at a recorded write to an input that is a leaf. Eager makes it, and then raises."""
        for var in node.writes:
            if (tensor := self.heap.inputs.get(var)) and not var.meta.stop_gradient:
                assert tensor.source
                self.heap.forbid_summaries()
                self.heap.guards.require(
                    Is(Attribute(tensor.source, "is_leaf"), tensor.real.is_leaf)
                )
                if tensor.real.is_leaf:
                    raise Break(
                        graph_breaks.AUTOGRAD, f"{node.name} on a leaf that needs a gradient"
                    )

    def take_nodes(self, first: int) -> None:
        """Remove the nodes from position `first` on, which become the body of a loop."""
        self.heap.builder.truncate(first)
        self.effects.truncate(first)

    def _unknown_results(self, name: str, count: int) -> Value:
        """A tuple of opaque values for the results of an optimizer's op, which no code reads."""
        unknown = Opaque(
            paddle.Tensor, self.t.origin(), graph_breaks.UNSUPPORTED, f"a result of {name}"
        )
        return Sequence(self.heap, tuple, [unknown] * count)

    def gradients(
        self,
        roots: Listed[tuple[Tensor, Tensor | None]],
        wrt: Listed[Tensor],
        blocked: Listed[Tensor],
        retain: bool,
        create: bool,
        name: str,
    ) -> list[Tensor | None]:
        if any(x.var in self.heap.widened for x in wrt):
            raise Break(graph_breaks.AUTOGRAD, f"{name} for a half parameter")
        origin = self.t.origin()
        handles = [(y.handle, seed.handle if seed else None) for y, seed in roots]
        others = [x.handle for x in wrt], [x.handle for x in blocked]
        setting = CallContext(create, self._marks(), origin.filename, origin.lineno)
        with as_breaks(name):
            found = self.heap.builder.gradients(handles, *others, retain, create, setting)
        tensors = [Tensor.result(self.heap, handle) if handle else None for handle in found]
        self.history.note(self.nodes[-1], filter(None, tensors))
        return tensors

    def graph(self, outputs: list[Var]) -> Graph:
        whole_slices.require_views(self.history, self.effects.origins, outputs, self.heap.shapes)
        self.history.require_complete(outputs)
        self.effects.require_no_half_views(outputs)
        arrays = [x for x in self.heap.arrays if isinstance(x, ExternalArray)]
        if arrays and any(map(tapes.differentiable_inputs, self.nodes)):
            for array in arrays:
                array.copy_inputs()
        parameters = {var for var, tensor in self.heap.inputs.items() if tensor.is_weight}
        if self.t.options.rounds_weights:  # A table is not frozen, so it keeps its format.
            parameters = {
                x for x in parameters if not quantizable.is_table(self.heap.inputs[x].real)
            }
        return self.heap.builder.finish(outputs, self.grad_at_entry, parameters)

    def _value(self, result: Any, operands: dict[TensorHandle, Tensor]) -> Value:
        if isinstance(result, list | tuple):
            return Sequence(self.heap, type(result), (self._value(x, operands) for x in result))
        if isinstance(result, TensorHandle):
            return operands[result] if result in operands else Tensor.result(self.heap, result)
        if result is UNDEFINED:
            return Opaque(
                paddle.Tensor, self.t.origin(), graph_breaks.UNSUPPORTED, "an empty result"
            )
        return self.heap.made(result)

    def _marks(self) -> Marks:
        found = thread_namespace(self.t, self.heap.known(marks.active)).get("marks")
        value = found and found.force()
        items = (item.python() for item in value.forced()) if isinstance(value, Sequence) else ()
        return Marks(*items)._replace(recomputed=self.region)


def _tensors_in(value: Value) -> list[Tensor]:
    if isinstance(value, Sequence):
        return [tensor for item in value.forced() for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []
