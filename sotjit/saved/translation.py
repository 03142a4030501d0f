"""Translates a run of a saved model's ops into a fragment, as a request to the compile service."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from sotjit import errors
from sotjit.backends import native
from sotjit.config import Options
from sotjit.diagnostics.events import FragmentInfo
from sotjit.directives.graph_breaks import BreakInfo, GraphBreakError
from sotjit.graph import result_inference, sizes
from sotjit.graph.ir import Node, leaves
from sotjit.host import system
from sotjit.runtime import compile_service
from sotjit.saved import tracing
from sotjit.saved.donation import InPlaceTracer
from sotjit.saved.fragments import ProgramFragment, ProgramSite, run_eagerly
from sotjit.saved.program import OpCall, Slot
from sotjit.saved.tracing import ProgramTracer, Trace, TraceInput, TraceSetting

_HINT = "Nothing is lost but some speed. To avoid it, export the model with fixed shapes there."
_LIMIT_HINT = "Pad or resize the inputs to fewer distinct sizes."


@dataclass
class ProgramRequest:
    """A cache miss at a site of a saved model. It implements `compile_service.Request`."""

    info: FragmentInfo
    options: Options
    site: ProgramSite
    operands: Sequence[TraceInput]
    values: list[Any]  # The tensor in each slot.
    frozen: Set[Slot]
    whole: Set[Slot]  # The weights that hold only whole numbers within int8.
    growing: Mapping[Slot, int] | None  # In a loop: the axis of each slot that grows.

    def is_full(self, limit: int) -> tuple[str, str] | None:
        if self.site.count < limit:
            return None
        return f"the model has been compiled {limit} times for different sizes", _LIMIT_HINT

    def translate(self) -> ProgramFragment:
        calls, info = self.site.calls, self.info
        if is_code_denied(self.options):  # `full_graph` allows this fallback.
            reason, hint = native.DENIAL
            errors.warn_once(f"{reason}. {hint}")
            info.fell_back = BreakInfo(reason, info.filename, 0, hint)
            return ProgramFragment(len(calls))
        may_break = not self.options.full_graph
        setting = TraceSetting(self.values, self.frozen, self.whole, info.filename, may_break)
        trace = ProgramTracer(setting).trace_calls(calls, self.operands)
        for node in trace.graph.nodes:
            check_subscripts(node)
        if isinstance(trace.obstacle, result_inference.Fails):
            try:
                run_eagerly(calls[: trace.length + 1], list(self.values))
            except Exception as error:
                raise compile_service.InputError(error) from None
        if trace.obstacle:
            reason = reason_for(trace.obstacle, calls, trace.length)
            info.broke = BreakInfo(reason, info.filename, 0, _HINT)
            if self.options.full_graph:
                raise GraphBreakError(info.broke)
        if not trace.length:
            return ProgramFragment(1, trace.conditions)
        return self._compile_in_place(trace, setting) or self._compile(trace)

    def eager_fragment(self) -> ProgramFragment:
        assert self.info.fell_back
        if self.options.full_graph:
            raise GraphBreakError(self.info.fell_back)
        return ProgramFragment(len(self.site.calls))

    def _compile_in_place(self, plain: Trace, setting: TraceSetting) -> ProgramFragment | None:
        """A fragment that updates a loop's state in place, if native code can."""
        if self.growing is None or not compile_service.is_storable(self.options):
            return None
        tracer = InPlaceTracer(setting, plain, self.growing)
        if not (trace := tracer.trace(self.site.calls, self.operands)) or not trace.graph.nodes:
            return None
        fragment = self._compile(trace)
        fragment.in_place = tracer.plan()
        return None if any(node.writes for node in self.info.reasons) else fragment

    def _compile(self, trace: Trace) -> ProgramFragment:
        graph = self.info.graph = trace.graph
        code: Any
        if compile_service.is_storable(self.options):
            code, self.info.groups, self.info.reasons = native.compile_unlinked(graph, self.options)
        else:
            compiled = compile_service.compile_graph(graph, self.options)
            code, self.info.groups, self.info.reasons = (
                compiled.run,
                compiled.groups,
                compiled.reasons,
            )
        return fragment_of(trace, self.site, code)


def fragment_of(trace: Trace, site: ProgramSite, code: Any) -> ProgramFragment:
    """The fragment in which `code` runs a trace's graph."""
    dead = {slot for call in site.calls[: trace.length] for slot in call.dead}
    return ProgramFragment(
        trace.length,
        trace.conditions,
        code,
        [slot.number for slot in trace.inputs],
        [tracing.symbol_position(symbol) for symbol in trace.graph.symbols],
        [slot.number for slot in trace.outputs],
        [slot.number for slot, *_ in site.operands if slot in dead],
    )


def is_code_denied(options: Options) -> bool:
    """Whether the options ask for native code, and the system forbids this process to load any."""
    return options.is_native and not system.may_make_executable()


def check_subscripts(node: Node) -> None:
    """Refuse `x[i]` beyond the end, as Paddle's predictor does. Eager would read other memory."""
    if node.name != "slice" or node.rule_applies or not (params := node.params):
        return
    axes, starts, dropped = ([*leaves(params[x])] for x in ("axes", "starts", "decrease_axis"))
    lengths = dict(enumerate(params["x"].meta.shape))
    for axis, start in zip(axes, map(sizes.hint, starts)):
        size = sizes.hint(lengths.get(axis))
        if axis in dropped and type(start) is type(size) is int and start >= size:
            error = IndexError(f"the index {start} is out of range for an axis of {size}")
            raise compile_service.InputError(error)


def reason_for(obstacle: result_inference.NotCapturable, calls: Sequence[OpCall], at: int) -> str:
    if isinstance(obstacle, result_inference.NeedsData):
        return f"a tensor's data decides {obstacle}"
    if isinstance(obstacle, result_inference.NeedsSize):
        return f"the size that {calls[at - 1].name} gives is known only once it has run"
    return f"the op {calls[at].name} cannot be part of a graph"
