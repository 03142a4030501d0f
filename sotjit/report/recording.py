"""`explain` and `record`, and the report that they fill."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sotjit.api import symbolic_translate
from sotjit.backends import lazy_compiles
from sotjit.diagnostics import events, recompile_reasons
from sotjit.diagnostics.events import Recompile
from sotjit.directives.graph_breaks import BreakInfo
from sotjit.graph.ir import Graph
from sotjit.report import hot_lines, page, text
from sotjit.runtime import code_cache
from sotjit.runtime.wrappers import is_decorated


class Report:
    """What was translated, in order. `result` is that of the call that `explain` made."""

    def __init__(self) -> None:
        self.result: Any = None
        self._recording = events.Recording()
        self.fragments = self._recording.fragments
        self._lazy_start = lazy_compiles.total_seconds()
        self._lazy_end: float | None = self._lazy_start  # None while it is being recorded.

    @property
    def backward_seconds(self) -> float:
        """The time spent compiling backward passes, which happens when they first run."""
        end = lazy_compiles.total_seconds() if self._lazy_end is None else self._lazy_end
        return end - self._lazy_start

    @property
    def graphs(self) -> list[Graph]:
        return [info.graph for info in self.fragments if info.graph]

    @property
    def breaks(self) -> list[BreakInfo]:
        return [info.broke for info in self.fragments if info.broke]

    @property
    def fallbacks(self) -> list[BreakInfo]:
        return [info.fell_back for info in self.fragments if info.fell_back]

    @property
    def recompiles(self) -> list[Recompile]:
        return [info.recompile for info in self.fragments if info.recompile]

    @property
    def guards(self) -> list[str]:
        """Each distinct guard, starting with those on the user's own values."""
        kinds = recompile_reasons.sort_guards(
            guard for info in self.fragments for guard in info.guards
        )
        return [guard for kind in kinds for guard in kind]

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one self-contained page."""
        html = page.render(
            self.fragments, self.backward_seconds, hot_lines.by_cost(self._recording)
        )
        Path(path).write_text(html, "utf-8", "backslashreplace")

    def _repr_html_(self) -> str:
        return page.embedded(
            self.fragments, self.backward_seconds, hot_lines.by_cost(self._recording)
        )

    def __repr__(self) -> str:
        return text.render(
            self.fragments, self.backward_seconds, hot_lines.by_cost(self._recording)
        )


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """Report on all that is translated inside the block, on any thread."""
    report = Report()
    report._lazy_end = None
    try:
        with events.recorded(report._recording):
            yield report
    finally:
        report._lazy_end = lazy_compiles.total_seconds()


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Call `fn` once with a fresh cache, and report on it. A decorated `fn` keeps its options."""
    if not callable(fn):
        raise TypeError(f"explain needs a callable, not {type(fn).__name__} {fn!r}")
    translated = fn if is_decorated(fn) else symbolic_translate(fn)
    with code_cache.fresh_cache(), record() as report:
        report.result = translated(*args, **kwargs)
    return report
