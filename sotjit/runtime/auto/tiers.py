"""A region's graph is first replayed op by op, and is compiled once it has proved itself.

Tracing is cheap and compiling is not. A first trace often fixes a size or a counter that then
changes, and its guards fail at once. So only the traces whose guards keep holding are compiled, and
by then the graph tells what that will cost and save.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from sotjit import errors
from sotjit.config import Options
from sotjit.diagnostics import events
from sotjit.diagnostics.events import FragmentInfo
from sotjit.graph import tapes
from sotjit.graph.ir import Compiled, Graph
from sotjit.host import system
from sotjit.host.interrupts import reraise_if_signalled
from sotjit.runtime import gc_pause, progress
from sotjit.runtime.auto import cost_model
from sotjit.runtime.compile_service import compile_graph

UNPAID = "compiling it would take longer than it saves in the rest of the run"


class TieredGraph:
    """What a region's fragment calls in place of a compiled graph."""

    run: Callable[..., Sequence[Any]]
    cost = cost_model.Cost(0.0, 0.0, 0.0)

    def __init__(self, info: FragmentInfo) -> None:
        self.info = info
        self.waiting: tuple[Graph, Options] | None = None  # Until it is compiled.

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        return self.run(*arguments)

    def replay(self, graph: Graph, options: Options) -> Compiled:
        """Start with the eager backend. This is the compiler that `translate` is given."""
        if tapes.trains(graph.nodes):
            options = replace(options.unrounded(), freeze=False)
        self.cost, self.waiting = cost_model.of_graph(graph), (graph, options)
        self.run = compile_graph(graph, replace(options.unrounded(), backend="eager")).run
        return Compiled(self, reasons=dict.fromkeys(graph.nodes, UNPAID))

    def compile(self) -> None:
        """Go over to the user's backend. The caller holds `locks.COMPILE`."""
        assert self.waiting
        info, started = self.info, time.perf_counter()
        graph, options = self.waiting
        timing = info.eager_times.installed() if info.watchers else contextlib.nullcontext()
        try:
            info.eager_times.clear()
            with progress.shown(info.function), gc_pause.paused(), timing:
                compiled = compile_graph(graph, options)
        except Exception as error:
            reraise_if_signalled(error)
            self.waiting = None
            errors.report_internal(error, info.name)
            return
        self.run, self.waiting = compiled.run, None
        system.trim_heap()
        events.announce_compile(info, compiled, time.perf_counter() - started)
