"""Shows each graph's run by name in `paddle.profiler`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle.profiler import RecordEvent, TracerEventType

from sotjit.codegen.function_writer import FunctionWriter
from sotjit.paddle_compat.framework import PROFILER_SWITCH


def profiled(writer: FunctionWriter, run: Callable[..., Any], name: str) -> str:
    """A Python expression that gives `run`, wrapped in a profiler event while profiling is on."""

    def with_event(*arguments: Any) -> Any:
        with RecordEvent(f"sotjit: {name}", TracerEventType.Forward):
            return run(*arguments)

    hold, (namespace, key) = writer.hold, PROFILER_SWITCH
    return f"({hold(with_event)} if {hold(namespace)}[{key!r}] else {hold(run)})"
