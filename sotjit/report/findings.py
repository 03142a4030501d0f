"""Condenses many translations into what a reader should see once: the input of both renderers."""

from __future__ import annotations

import linecache
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sotjit.diagnostics import recompile_reasons
from sotjit.diagnostics.events import FragmentInfo
from sotjit.directives.graph_breaks import BreakInfo, SourceLine
from sotjit.directives.user_code import package_of
from sotjit.report.phrases import count, duration

_CHANGES_SHOWN = 3
STALL = 1.0  # Seconds. A recompile that costs this much comes before the breaks.
_WARM_UP = "To keep the wait out of real work, make such a call at start-up."
_CHEAP = "Nothing, unless it keeps happening."
_FAILED_CHECK = (
    "Nothing, if it is rare. Otherwise keep the shape fixed, by masking with paddle.where."
)


_NOTHING = """Nothing was translated.
  If the script decorates nothing, use `sotjit run --auto` or `sotjit.install(auto=True)`.
  If that was on, the calls were too rare or too small to pay for compiling them.
  To compile a Layer in any case, write `model = sotjit.symbolic_translate(model)`.
  Code that was compiled before the report began is left out; `sotjit.reset()` drops it."""


@dataclass(frozen=True)
class Finding:
    kind: str  # "break", "fallback" or "recompile".
    filename: str
    lineno: int
    text: str
    hint: str
    details: Sequence[str]
    seconds: float = 0.0  # Of compiling.
    times: int = 0  # That a call has met it.
    inside: Sequence[Finding] = ()  # If this is the user's line, those in the package it calls.

    @property
    def cost(self) -> str:
        if self.seconds:
            return f"Cost: {duration(self.seconds)} of compiling."
        return f"Met {self.times} times." if self.times > 1 else ""


def findings(fragments: Sequence[FragmentInfo]) -> list[Finding]:
    """A report's findings by importance: slow recompiles, breaks by frequency, other recompiles."""
    recompiles = [_of_recompiles(series) for series in recompiles_by_cause(fragments)]
    recompiles.sort(key=lambda finding: finding.seconds, reverse=True)
    stalls = sum(finding.seconds >= STALL for finding in recompiles)
    stops = sorted(
        [*_stops(fragments), *_failed_checks(fragments)],
        key=lambda finding: finding.times,
        reverse=True,
    )
    return [*recompiles[:stalls], *stops, *recompiles[stalls:]]


def graph_numbers(fragments: Sequence[FragmentInfo]) -> dict[FragmentInfo, int]:
    return {info: n for n, info in enumerate((info for info in fragments if info.graph), 1)}


def recompiles_by_cause(fragments: Sequence[FragmentInfo]) -> list[list[FragmentInfo]]:
    series: dict[tuple[str, str, str], list[FragmentInfo]] = {}
    for info in fragments:
        if again := info.recompile:
            series.setdefault((again.filename, again.function, again.subject), []).append(info)
    return list(series.values())


def _stops(fragments: Sequence[FragmentInfo]) -> Iterator[Finding]:
    by_line: dict[tuple[str, SourceLine, SourceLine | None], list[tuple[BreakInfo, int]]] = {}
    for info in fragments:
        for kind, stop in (("break", info.broke), ("fallback", info.fell_back)):
            if stop:
                caller = stop.caller or (info.caller if stop.filename == info.filename else None)
                key = kind, SourceLine(stop.filename, stop.lineno), caller
                by_line.setdefault(key, []).append((stop, max(info.calls, 1)))
    by_caller: dict[tuple[str, SourceLine, str], list[Finding]] = {}
    for (kind, _, caller), series in by_line.items():
        finding = _of_stops(kind, series)
        if caller:
            by_caller.setdefault((kind, caller, finding.hint), []).append(finding)
        else:
            yield finding
    for (_, caller, _), inside in by_caller.items():
        yield _at_caller(caller, sorted(inside, key=lambda each: each.times, reverse=True))


def _failed_checks(fragments: Sequence[FragmentInfo]) -> Iterator[Finding]:
    checked = (info.failed_checks.failures for info in fragments if info.failed_checks)
    text = "a size that depends on data was not as traced, so the call ran eagerly"
    for line, times in sum(checked, Counter[tuple[str, int]]()).items():
        yield Finding("fallback", *line, text, _FAILED_CHECK, _source(*line), 0, times)


def _of_stops(kind: str, series: list[tuple[BreakInfo, int]]) -> Finding:
    """One finding for all breaks or fallbacks at a source line, with the hint of the first."""
    first, (_, *others) = series[0][0], dict.fromkeys(stop.reason for stop, _ in series)
    details = [*_source(first.filename, first.lineno), *(f"(also: {reason})" for reason in others)]
    times = sum(calls for stop, calls in series if stop.reason == first.reason)
    return Finding(kind, first.filename, first.lineno, first.reason, first.hint, details, 0, times)


def _at_caller(caller: SourceLine, inside: list[Finding]) -> Finding:
    first = inside[0]
    what = first.text if len(inside) == 1 else f"{len(inside)} lines cause a {first.kind}"
    text = f"inside {package_of(first.filename)}, {what}"
    seconds, times = sum(x.seconds for x in inside), sum(x.times for x in inside)
    return Finding(first.kind, *caller, text, first.hint, _source(*caller), seconds, times, inside)


def _source(filename: str, lineno: int) -> list[str]:
    return [*filter(None, [linecache.getline(filename, lineno).strip()])]


def _of_recompiles(series: list[FragmentInfo]) -> Finding:
    recompiles, caller = [info.recompile for info in series if info.recompile], series[0].caller
    first, hint = recompiles[0], recompiles[-1].hint
    causes = list(dict.fromkeys(recompile.cause for recompile in recompiles))
    if len(causes) > _CHANGES_SHOWN:
        causes[_CHANGES_SHOWN:] = [f"and {len(causes) - _CHANGES_SHOWN} more"]
    text = (
        f"{first.subject} changed, which cost {count(len(series), 'recompile')} of {first.function}"
    )
    seconds = sum(info.seconds for info in series)
    if package := caller and package_of(first.filename):
        hint = recompile_reasons.hint_inside(package, hint)
    if len(series) == 1 and hint != recompile_reasons.LOOP_END:
        hint = f"{hint} {_WARM_UP}" if seconds >= STALL else f"{_CHEAP} {hint}"
    finding = Finding("recompile", first.filename, first.lineno, text, hint, causes, seconds)
    return _at_caller(caller, [finding]) if caller and package else finding


def inner_remark(outer: Finding, inner: Finding) -> str:
    """The text after the location of a finding inside a package, without what `outer` has said."""
    rest = f": {inner.text}" + f" ({inner.times} times)" * (inner.times > 1)
    return rest if len(outer.inside) > 1 else ":"


def headline(fragments: Sequence[FragmentInfo], backward: float) -> str:
    if not fragments:
        return _NOTHING
    totals = {
        "graph": sum(info.graph is not None for info in fragments),
        "break": sum(info.broke is not None for info in fragments),
        "fallback": sum(info.fell_back is not None for info in fragments),
        "recompile": sum(info.recompile is not None for info in fragments),
    }
    counts = ", ".join(count(number, noun) for noun, number in totals.items())
    return f"{counts}; compiled in {duration(backward + sum(x.seconds for x in fragments))}"
