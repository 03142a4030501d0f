"""Makes a graph of as many of a program's calls as it can, from a given one on."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from sotjit import config
from sotjit.graph import result_inference, sizes
from sotjit.graph.assumptions import Assumptions
from sotjit.graph.builder import GraphBuilder
from sotjit.graph.calls import CallContext
from sotjit.graph.eager_probe import meta_of
from sotjit.graph.ir import Graph, Meta, Node, Var, leaves
from sotjit.graph.ops.quantization import whole_weight
from sotjit.graph.result_inference import TensorHandle
from sotjit.graph.sizes import Sym
from sotjit.paddle_compat.ops import c_ops
from sotjit.saved.program import Decomposition, OpCall, OpCaller, Slot, Spec

_CPU = paddle.CPUPlace()


class TraceInput(NamedTuple):
    """An input tensor of a trace. Each None in `shape` or `contents` becomes a new symbol."""

    slot: Slot
    shape: tuple[int | None, ...]
    contents: tuple[int | None, ...] | None  # Its elements, if they may decide a size.


class Trace(NamedTuple):
    """A graph for the first `length` op calls, valid for sizes that meet the `conditions`."""

    length: int
    graph: Graph
    inputs: list[Slot]
    outputs: list[Slot]
    symbols: int  # How many the operands have.
    conditions: str  # A Python expression in the symbols.
    obstacle: result_inference.NotCapturable | None  # What the next call ran into.


def symbol_name(position: int) -> str:
    return f"s{position}"


def symbol_position(symbol: Sym) -> int:
    return int(symbol.text.removeprefix("s"))


class TraceSetting(NamedTuple):
    """`values` has the tensor of each slot, and the slots in `weights` are frozen.

    The graph rounds those in `whole`, which changes nothing, but shows passes that they are
    quantized. If it `opens_sizes`, an op that no shape rule covers ends the trace. Otherwise such
    an op fixes the sizes of its operands, and so nearly all symbols.
    """

    values: Sequence[Any]
    weights: Collection[Slot]
    whole: Collection[Slot]
    filename: str
    opens_sizes: bool = False


def conditions_of(outcomes: Mapping[Sym, bool | float]) -> str:
    return " and ".join(f"{each} == {outcome!r}" for each, outcome in outcomes.items()) or "True"


def _serves_any_size(node: Node) -> bool:
    """Whether a node may be run at other sizes. An `x[i]` is checked only as it is translated."""
    is_subscript = node.name == "slice" and (node.params or {}).get("decrease_axis")
    return not (node.op.ranked_by_sizes or is_subscript)


class ProgramTracer:
    """Records op calls in a graph. Indexing it by a slot's number gives that tensor's handle."""

    def __init__(self, setting: TraceSetting, assumptions: Assumptions | None = None) -> None:
        self.assumptions = assumptions or Assumptions(least_size=1)
        self.builder = GraphBuilder(self.assumptions, checks=config.switch("SOTJIT_SELF_CHECK"))
        self.builder.prefers_unknown = _serves_any_size if setting.opens_sizes else None
        self.setting, self.values, self.symbols = setting, setting.values, 0
        self.context = CallContext(grad_enabled=False, filename=setting.filename)
        self.handles: dict[int, TensorHandle] = {}
        self.inputs: dict[Var, Slot] = {}
        self.made: dict[Slot, TensorHandle] = {}  # The results that are still needed.

    def trace_calls(self, calls: Sequence[OpCall], operands: Sequence[TraceInput]) -> Trace:
        """Trace op calls into a graph, up to the first that cannot be captured."""
        for operand in operands:
            self.enter(operand)
        count, obstacle = 0, None
        for call in calls:
            try:
                results = self.call(call)
            except result_inference.NotCapturable as error:
                obstacle = error
                break
            count += 1
            # The calls after it do better with the real sizes as symbols of their own.
            if any(None in handle.var.meta.shape for handle in results):
                obstacle = result_inference.NeedsSize() if count < len(calls) else None
                break
        made = self.outputs()
        fixed = {var for var, slot in self.inputs.items() if slot in self.setting.weights}
        graph = self.builder.finish(list(made.values()), False, fixed)
        inputs = [self.inputs[var] for var in graph.inputs]
        conditions = conditions_of(self.assumptions.outcomes)
        return Trace(count, graph, inputs, list(made), self.symbols, conditions, obstacle)

    def __getitem__(self, number: int) -> TensorHandle:
        if number not in self.handles:
            self.enter(TraceInput(Slot(number), tuple(self.values[number].shape), None))
        return self.handles[number]

    def enter(self, operand: TraceInput) -> None:
        tensor, meta = self.values[operand.slot.number], self.meta_for(operand)
        if operand.contents is None:
            handle = self.builder.input(meta, tensor)
            self.inputs[handle.var] = operand.slot
            if operand.slot in self.setting.whole:
                handle = self.emit(whole_weight, handle)
        else:
            numbers = self._filled(operand.contents, tensor.numpy().ravel().tolist(), low=0)
            data = np.array(numbers, object).reshape(tensor.shape).tolist()
            handle = self.builder.call(paddle.to_tensor, (data, meta.dtype, _CPU), {}, self.context)
        self.handles[operand.slot.number] = handle

    def meta_for(self, operand: TraceInput) -> Meta:
        """An operand's meta, with new symbols for its open sizes."""
        tensor = self.values[operand.slot.number]
        shape = self._filled(operand.shape, tensor.shape, low=1)
        return meta_of(tensor)._replace(shape=shape, stop_gradient=True)

    def _filled(self, pattern: Sequence[int | None], real: Sequence[int], low: int) -> tuple:
        numbers: list[int | Sym] = []
        for wanted, number in zip(pattern, real):
            if wanted is None:
                numbers.append(sizes.symbol(symbol_name(self.symbols), number, low))
                self.symbols += 1
            else:
                numbers.append(number)
        return tuple(numbers)

    def call(self, call: OpCall) -> list[TensorHandle]:
        found = self.emit(call.target, *call.arguments(self))
        results = {slot: each for slot, each in zip(call.results, leaves(found)) if slot}
        if not all(isinstance(results.get(slot), TensorHandle) for slot in call.results if slot):
            self.builder.nodes.pop()
            raise result_inference.NotCapturable
        for slot in call.dead:
            if self.made.pop(slot, None):  # A dry run need no longer keep its data.
                del self.handles[slot.number]
        self.made |= results
        self.handles.update((slot.number, handle) for slot, handle in results.items())
        return list(results.values())

    def emit(self, target: Callable[..., Any], *args: Any) -> Any:
        if isinstance(target, Decomposition):
            emitter = OpCaller(self.emit, lambda x: Spec(x.var.meta.dtype, x.var.meta.shape))
            return target.function(emitter, *args)
        return self.builder.call(target, args, {}, self.context)

    def outputs(self) -> dict[Slot, Var]:
        """The graph's outputs by slot.

        Views are copied, as only a copy can be computed natively.
        """
        for slot, handle in self.made.items():
            if self.builder.alias_sets[handle.var].views and None not in handle.var.meta.shape:
                self.made[slot] = self.builder.call(c_ops.assign, (handle,), {}, self.context)
        return {slot: handle.var for slot, handle in self.made.items()}
