"""Condenses many translations into what a reader should see once: the input of both renderers."""

from __future__ import annotations

import linecache
import os
from collections.abc import Sequence
from dataclasses import dataclass

from sotjit.diagnostics.events import FragmentInfo, Recompile
from sotjit.steering.breaks import BreakInfo

_CHANGES_SHOWN = 3


@dataclass(frozen=True)
class Finding:
    kind: str  # "break", "fallback" or "recompile".
    filename: str
    lineno: int
    text: str
    hint: str
    details: Sequence[str]


def findings(fragments: Sequence[FragmentInfo]) -> list[Finding]:
    stops: dict[tuple[str, str, int], list[BreakInfo]] = {}
    recompiles: dict[tuple[str, str], list[Recompile]] = {}
    for info in fragments:
        for kind, stop in (("break", info.broke), ("fallback", info.fell_back)):
            if stop:
                stops.setdefault((kind, stop.filename, stop.lineno), []).append(stop)
        if again := info.recompile:
            recompiles.setdefault((again.filename, again.subject), []).append(again)
    return [
        *(_of_stops(kind, series) for (kind, _, _), series in stops.items()),
        *map(_of_recompiles, sorted(recompiles.values(), key=len, reverse=True)),
    ]


def _of_stops(kind: str, series: list[BreakInfo]) -> Finding:
    """One line's. Those after the first mostly follow from it, so they get no hint."""
    first, (_, *others) = series[0], dict.fromkeys(stop.reason for stop in series)
    source = linecache.getline(first.filename, first.lineno).strip()
    details = [*filter(None, [source]), *(f"(also: {reason})" for reason in others)]
    return Finding(kind, first.filename, first.lineno, first.reason, first.hint, details)


def _of_recompiles(series: list[Recompile]) -> Finding:
    first = series[0]
    causes = list(dict.fromkeys(recompile.cause for recompile in series))
    if len(causes) > _CHANGES_SHOWN:
        causes[_CHANGES_SHOWN:] = [f"and {len(causes) - _CHANGES_SHOWN} more"]
    text = (
        f"{first.subject} changed, which cost {count(len(series), 'recompile')} of {first.function}"
    )
    hint = series[-1].hint if len(series) > 1 else f"Once is harmless. {first.hint}"
    return Finding("recompile", first.filename, first.lineno, text, hint, causes)


def headline(fragments: Sequence[FragmentInfo]) -> str:
    if not fragments:
        return (
            "Nothing was translated: no decorated code ran, or all of it was cached already "
            "(sotjit.reset() empties the cache)."
        )
    totals = {
        "graph": sum(info.graph is not None for info in fragments),
        "break": sum(info.broke is not None for info in fragments),
        "fallback": sum(info.fell_back is not None for info in fragments),
        "recompile": sum(info.recompile is not None for info in fragments),
    }
    counts = ", ".join(count(number, noun) for noun, number in totals.items())
    return f"{counts}; compiled in {duration(sum(info.seconds for info in fragments))}"


def fusion(info: FragmentInfo) -> str:
    """How many of a graph's ops run natively."""
    total, kernels = len(info.graph.nodes) if info.graph else 0, info.kernels()
    if not kernels:
        return f"{count(total, 'op')}, none fused"
    fused = f"{len(kernels)} fused into {count(max(kernels.values()), 'kernel')}"
    return f"{count(total, 'op')}, {fused}, {total - len(kernels)} eager"


def timing(info: FragmentInfo) -> str:
    compiled = f"compiled in {duration(info.seconds)}"
    if not info.calls:
        return compiled
    return f"{compiled}, {count(info.calls, 'call')} of {duration(info.run_seconds / info.calls)}"


def clipped(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def place(filename: str, lineno: int) -> str:
    return f"{short_path(filename)}:{lineno}"


def short_path(filename: str) -> str:
    inside = filename.rpartition(f"site-packages{os.sep}")[2]
    return inside.removeprefix(os.getcwd() + os.sep)
