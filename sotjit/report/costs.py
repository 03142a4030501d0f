"""Where the time went. Each second that was measured belongs to exactly one cost."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sotjit.diagnostics.events import FragmentInfo
from sotjit.report import findings
from sotjit.report.phrases import count, later_call

NOTICEABLE = 0.1  # Seconds. Less in all is not worth a table.
_SHOWN = 6
_LEAST_SHARE = 0.02


class TimeSpent(NamedTuple):
    seconds: float
    text: str
    fragment: FragmentInfo | None = None  # The one that is most to blame.


def largest(fragments: Sequence[FragmentInfo], backward: float = 0.0) -> list[TimeSpent]:
    """The largest costs in time, in descending order, followed by one for the sum of the rest."""
    costs = [
        *_costs(fragments),
        *[TimeSpent(backward, "compiling backward passes")] * bool(backward),
    ]
    costs.sort(key=lambda cost: cost.seconds, reverse=True)
    total = sum(cost.seconds for cost in costs)
    if total < NOTICEABLE:
        return []
    shown = [cost for cost in costs[:_SHOWN] if cost.seconds >= total * _LEAST_SHARE] or costs[:1]
    if rest := costs[len(shown) :]:
        shown.append(TimeSpent(sum(cost.seconds for cost in rest), "all the rest"))
    return shown


def of_fragment(info: FragmentInfo) -> float:
    return info.seconds + info.run_seconds


def _costs(fragments: Sequence[FragmentInfo]) -> Iterator[TimeSpent]:
    numbers = findings.graph_numbers(fragments)
    for info in fragments:
        name = f"graph {numbers[info]}, {info.name}" if info.graph else info.name
        if not info.recompile:
            work = "loading" if info.is_from_disk else "compiling" if info.graph else "tracing"
            yield TimeSpent(info.seconds, f"{work} {name}", info)
        if info.calls:
            yield TimeSpent(info.first_seconds, f"the first call of {name}", info)
        if info.calls > 1:
            text = f"{count(info.calls - 1, 'later call')} of {name}, at {later_call(info)}"
            yield TimeSpent(info.run_seconds - info.first_seconds, text, info)
    for series in findings.recompiles_by_cause(fragments):
        worst, cause = max(series, key=lambda info: info.seconds), series[0].recompile
        assert cause
        text = f"{count(len(series), 'recompile')} of {cause.function}, as {cause.subject} changed"
        yield TimeSpent(sum(info.seconds for info in series), text, worst)
