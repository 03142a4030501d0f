"""A saved model as a source for export. It is traced as its engine would trace it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sotjit.exporting import size_tensors
from sotjit.exporting.sources import Traced, Untraceable, pins_a_size
from sotjit.graph.assumptions import Assumptions
from sotjit.graph.ir import Node
from sotjit.graph.result_inference import Fails, NeedsData, TensorHandle
from sotjit.runtime.compile_service import InputError
from sotjit.saved import files, quantized_weights
from sotjit.saved.donation import InPlaceTracer
from sotjit.saved.fragments import MOST_NUMBERS, ProgramSite
from sotjit.saved.model import Model
from sotjit.saved.program import OpCall, Ops, Slot, Spec, calls_in
from sotjit.saved.tracing import ProgramTracer, TraceInput, TraceSetting
from sotjit.saved.translation import check_subscripts


class SavedSource:
    """It implements `Source`. `specs` take the place of what the model declares of its inputs."""

    def __init__(self, model: Model, specs: Mapping[str, Spec]) -> None:
        self.engine = engine = model.engine
        self.name, self.options, self.program = model.name, engine.options, model.program
        self.weights, self.unused_inputs = engine.start, model.unused_inputs
        self.has_integer_weights = quantized_weights.is_quantized(self.program)
        # A saved op has no line, so its position among all ops stands in for one.
        self.positions = {call: k for k, call in enumerate(calls_in(self.program.body), 1)}
        for name, spec in specs.items():
            self.program.specs[self.program.inputs[name].number] = spec

    def trace(
        self, ops: Ops, site: ProgramSite, operands: Sequence[TraceInput], values: Sequence[Any]
    ) -> Traced:
        setting = TraceSetting(values, self.engine.frozen, self.engine.whole, self.name)
        tracer = _Tracer(setting, self.positions)
        plain = tracer.trace_calls(site.calls, operands)
        for node in plain.graph.nodes:
            try:
                check_subscripts(node)
            except InputError as wrapper:
                reason = f"{self.describe(node)} fails: {wrapper.error}"
                raise Untraceable(reason, plain.conditions, True) from None
        if isinstance(obstacle := plain.obstacle, Fails):
            assert isinstance(obstacle.__cause__, Exception)
            place = self._describe_call(site.calls[plain.length])
            reason = f"{place} fails: {files.gist(obstacle.__cause__)}"
            raise Untraceable(reason, plain.conditions, True)
        if not plain.length:
            why = (
                f"takes {obstacle} from a tensor's data" if isinstance(obstacle, NeedsData) else ""
            )
            reason = f"{self._describe_call(site.calls[0])} {why or 'cannot be part of a graph'}"
            raise Untraceable(reason, plain.conditions, False)
        pinned_by = self._describe_call(tracer.pinned_by) if tracer.pinned_by else None
        traced = Traced(plain, tracer.contents(self.program.sizing), None, pinned_by)
        if ops in self.engine.in_loops:
            donor = InPlaceTracer(setting, plain, self.engine.growing)
            if (trace := donor.trace(site.calls, operands)) and trace.graph.nodes:
                return traced._replace(in_place=(trace, donor.plan()))
        return traced

    def describe(self, node: Node) -> str:
        return f"the op {node.name} (number {node.lineno} in {self.name})"

    def _describe_call(self, call: OpCall) -> str:
        return f"the op {call.name} (number {self.positions[call]} in {self.name})"


class _OpenSizes(Assumptions):
    """Where no formula gives a tensor of sizes, the JIT compiles for each value of its symbols.

    This ends the fragment there instead, and the next one reads that tensor.
    """

    def keeps_changing(self, where: object, value: object) -> bool:
        return isinstance(where, tuple) and where[0] == "contents"


class _Tracer(ProgramTracer):
    """It gives each node its op's position as its line, and notes the first op that pins a size."""

    def __init__(self, setting: TraceSetting, positions: Mapping[OpCall, int]) -> None:
        super().__init__(setting, _OpenSizes(least_size=1))
        self.builder.allows_unknown_sizes = True
        self.positions = positions
        self.pinned_by: OpCall | None = None

    def call(self, call: OpCall) -> list[TensorHandle]:
        self.context = self.context._replace(lineno=self.positions[call])
        results = super().call(call)
        if not self.pinned_by and pins_a_size(self.assumptions):
            self.pinned_by = call
        return results

    def contents(self, sizing: set[Slot]) -> dict[Slot, size_tensors.Elements]:
        """How to compute each small result that is a constant."""
        found = {}
        for slot, handle in self.made.items():
            if not (constant := self.builder.constant(handle)):
                continue
            if constant.formula is not None:
                found[slot] = size_tensors.by_formula(constant.formula)
            elif slot in sizing and handle.var.meta.traced_bytes <= 8 * MOST_NUMBERS:
                found[slot] = size_tensors.by_replay(self.builder.nodes, handle.var)
        return found
