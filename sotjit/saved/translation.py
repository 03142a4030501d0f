"""Makes a site's fragment for the tensors of one call, and reports on it."""

from __future__ import annotations

import time
from collections.abc import Sequence, Set
from typing import Any

from sotjit import config, errors
from sotjit.backends import native
from sotjit.backends.selection import compile_graph
from sotjit.config import Options
from sotjit.diagnostics import events
from sotjit.diagnostics.events import FragmentInfo
from sotjit.diagnostics.verify import verified
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import BreakInfo, GraphBreakError
from sotjit.graph import builder
from sotjit.saved import tracing
from sotjit.saved.fragments import ProgramFragment, ProgramSite, run_eagerly
from sotjit.saved.program import OpCall, Slot
from sotjit.saved.tracing import Trace, TraceInput

_HINT = "Nothing is lost but some speed. To avoid it, export the model with fixed shapes there."
_LIMIT_HINT = "Pad or resize the inputs to fewer distinct sizes."


def is_storable(options: Options) -> bool:
    """Whether fragments are plain data."""
    return options.backend in ("auto", "native") and not config.switch("SOTJIT_VERIFY")


class Translator:
    def __init__(self, frozen: Set[Slot], options: Options, filename: str) -> None:
        self.weights, self.options, self.filename = frozen, options, filename

    def translate(
        self, site: ProgramSite, operands: Sequence[TraceInput], values: list[Any]
    ) -> ProgramFragment:
        info, start = FragmentInfo("the model", self.filename, 0), time.perf_counter()
        try:
            trace = tracing.trace(site.calls, operands, values, self.weights, self.filename)
        except Exception as error:
            return self._after_fault(site, error)
        if isinstance(trace.obstacle, builder.Fails):  # If the inputs are to blame, this raises.
            run_eagerly(site.calls[: trace.length + 1], list(values))
        if trace.obstacle:
            reason = _reason(trace.obstacle, site.calls, trace.length)
            info.broke = BreakInfo(reason, self.filename, 0, _HINT)
            if self.options.full_graph:
                raise GraphBreakError(info.broke)
        fragment = ProgramFragment(1, trace.conditions)
        if trace.length:
            try:
                fragment = self._compile(site, trace, info)
            except Exception as error:
                return self._after_fault(site, error)
        info.seconds = time.perf_counter() - start
        fragment.info, fragment.counts = info, events.counts_of(info)
        events.announce(info)
        return fragment

    def give_up(self, site: ProgramSite) -> ProgramFragment:
        """For all further sizes, once the site is full."""
        reason = f"it has been compiled {graph_breaks.MAX_FRAGMENTS} times for different sizes"
        return self._fall_back(site, BreakInfo(reason, self.filename, 0, _LIMIT_HINT))

    def without_code(self, site: ProgramSite) -> ProgramFragment:
        """For all further sizes, once no new code may run. `full_graph` allows this fallback."""
        reason, hint = native.DENIAL
        errors.warn_once(f"{reason}. {hint}")
        return self._eager(site, BreakInfo(reason, self.filename, 0, hint))

    def _compile(self, site: ProgramSite, trace: Trace, info: FragmentInfo) -> ProgramFragment:
        graph = info.graph = trace.graph
        code: Any
        if is_storable(self.options):
            code, info.groups = native.compile_unlinked(graph, self.options)
        else:
            compiled = compile_graph(graph, self.options)
            if config.switch("SOTJIT_VERIFY"):
                compiled = verified(compiled, graph, self.options)
            code, info.groups = compiled.run, compiled.groups
        dead = {slot for call in site.calls[: trace.length] for slot in call.dead}
        return ProgramFragment(
            trace.length,
            trace.conditions,
            code,
            [slot.number for slot in trace.inputs],
            [tracing.symbol_position(symbol) for symbol in graph.symbols],
            [slot.number for slot in trace.outputs],
            [slot.number for slot, *_ in site.operands if slot in dead],
        )

    def _after_fault(self, site: ProgramSite, error: Exception) -> ProgramFragment:
        errors.report_internal(error, self.filename)
        reason = f"sotjit failed with {type(error).__name__}"
        return self._fall_back(site, BreakInfo(reason, self.filename, 0, "Please report it."))

    def _fall_back(self, site: ProgramSite, why: BreakInfo) -> ProgramFragment:
        if self.options.full_graph:
            raise GraphBreakError(why)
        return self._eager(site, why)

    def _eager(self, site: ProgramSite, why: BreakInfo) -> ProgramFragment:
        info = FragmentInfo("the model", self.filename, 0, fell_back=why)
        events.announce(info)
        return ProgramFragment(len(site.calls), counts=events.counts_of(info), info=info)


def _reason(obstacle: builder.NotCapturable, calls: Sequence[OpCall], at: int) -> str:
    if isinstance(obstacle, builder.NeedsData):
        return f"a tensor's data decides {obstacle}"
    if isinstance(obstacle, builder.NeedsSize):
        return f"the size that {calls[at - 1].name} gives is known only once it has run"
    return f"the op {calls[at].name} cannot be part of a graph"
