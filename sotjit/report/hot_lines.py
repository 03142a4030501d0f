"""The lines that have taken the most time in eager under `--auto`, and why they stayed there."""

from __future__ import annotations

from typing import NamedTuple

from sotjit.diagnostics.events import Recording
from sotjit.report.phrases import duration, place

TITLE = "Hot code that was not compiled"
_SHOWN = 8
_LEAST_SHARE = 0.02  # Of the eager time of all lines.


class EagerLine(NamedTuple):
    cost: str
    text: str


def by_cost(recording: Recording) -> list[EagerLine]:
    """Lines that were traced in the end are left out: their eager time was the wait before that."""
    traced = {line for info in recording.fragments if info.graph for line in info.lines}
    least = _LEAST_SHARE * sum(hot.seconds for hot in recording.hot_lines.values())
    rows = [
        (hot.seconds, f"{place(*line)} in {hot.function}: {hot.reason}")
        for line, hot in recording.hot_lines.items()
        if hot.seconds >= least and (hot.is_closed or line not in traced)
    ]
    return [
        EagerLine(f"about {duration(x)}", text) for x, text in sorted(rows, reverse=True)[:_SHOWN]
    ]
