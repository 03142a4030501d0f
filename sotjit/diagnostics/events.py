"""What each translation produced: the data behind `stats`, the reports and the logs."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sotjit import config, errors
from sotjit.backends import fallbacks
from sotjit.backends.call_times import CallTimes
from sotjit.diagnostics import recompile_reasons
from sotjit.directives import user_code
from sotjit.directives.graph_breaks import BreakInfo, SourceLine
from sotjit.graph.ir import Compiled, Graph, Node
from sotjit.guards.failed_checks import FailedChecks
from sotjit.guards.statements import GuardStatement

Run = Callable[[list[Any]], Any]  # A fragment, which takes a state.


@dataclass(frozen=True)
class Recompile:
    """The guard whose failure caused a new translation, with the `old` and the `new` value.

    `old` is None for a guard that expects no single value, such as a range.
    """

    function: str
    filename: str
    lineno: int
    guard: str
    old: str | None
    new: str
    subject: str  # What the guard is about, whichever value it expects.
    hint: str

    @property
    def cause(self) -> str:
        was = "" if self.old is None else f"was {self.old}, "
        return f"`{self.guard}` failed: {was}now {self.new}"

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}: {self.function} was recompiled, as {self.cause}"


@dataclass(eq=False)
class FragmentInfo:
    """What one translation produced and cost.

    `function`, `filename` and `lineno` locate its site.
    """

    function: str
    filename: str
    lineno: int
    caller: SourceLine | None = None  # The user's line that leads into a package. For reports.
    guards: Sequence[GuardStatement] = ()
    lines: Collection[tuple[str, int]] = ()  # The user's lines that were traced. For reports.
    graph: Graph | None = None
    # What the user calls the graph's inputs and symbols. For reports.
    names: Mapping[str, str] = field(default_factory=dict)
    groups: Sequence[Sequence[Node]] = ()  # For each kernel, the nodes whose work it does.
    reasons: Mapping[Node, str] = field(default_factory=dict)  # Why each other node is eager.
    eager_times: CallTimes = field(default_factory=CallTimes)
    failed_checks: FailedChecks | None = None
    broke: BreakInfo | None = None
    fell_back: BreakInfo | None = None
    is_transient: bool = False  # It runs once, as later calls should not meet its break.
    is_from_disk: bool = False  # A saved model's fragment that was loaded, and not translated.
    recompile: Recompile | None = None
    seconds: float = 0.0  # To trace and compile.
    watchers: int = 0  # Its calls are counted and timed only while some report is watching.
    calls: int = 0
    run_seconds: float = 0.0
    first_seconds: float = 0.0  # The part of that for the first call, which packs frozen weights.

    @property
    def name(self) -> str:
        return f"{self.function} ({os.path.basename(self.filename)}:{self.lineno})"

    def kernels(self) -> dict[Node, int]:
        """The number, from 1, of the kernel that runs each native node."""
        return {node: number for number, group in enumerate(self.groups, 1) for node in group}

    def count_call(self, seconds: float) -> None:
        if not self.calls:
            self.first_seconds = seconds
        self.eager_times.end_run()
        self.calls += 1
        self.run_seconds += seconds


class HotLine(NamedTuple):
    """A line whose tensor work `--auto` has seen run in eager."""

    function: str
    seconds: float  # As estimated from the shapes.
    reason: str
    is_closed: bool  # No region will start there.


@dataclass(eq=False)
class Recording:
    fragments: list[FragmentInfo] = field(default_factory=list)
    hot_lines: dict[SourceLine, HotLine] = field(default_factory=dict)


COUNTS: Counter[str] = Counter()
_recordings: dict[int, Recording] = {}  # By their ids.


@contextlib.contextmanager
def recorded(recording: Recording) -> Iterator[None]:
    """Record each fragment that any thread makes during the block, and time its calls.

    Recording must not change what is compiled or cached. It may only add details to the infos.
    """
    _recordings[id(recording)] = recording
    try:
        yield
    finally:
        del _recordings[id(recording)]
        for info in recording.fragments:
            info.watchers -= 1


def is_recording() -> bool:
    return bool(_recordings)


def add_to_reports(info: FragmentInfo) -> None:
    for recording in tuple(_recordings.values()):
        info.caller = info.caller or user_code.caller_of(info.filename)
        info.watchers += 1
        recording.fragments.append(info)


def note_eager_time(line: SourceLine, latest: HotLine) -> None:
    for recording in tuple(_recordings.values()):
        before = recording.hot_lines.get(line, latest._replace(seconds=0.0))
        recording.hot_lines[line] = latest._replace(seconds=before.seconds + latest.seconds)


def timed(run: Run, info: FragmentInfo, unwrap: Callable[[Run, Run], None]) -> Run:
    """Wrap a fragment so that its calls are timed, until no report is watching any more.

    Then `unwrap` gets the wrapper and the fragment, to put the second in the place of the first.
    """

    def timed(state: Any) -> Any:
        if not info.watchers:
            unwrap(timed, run)
            info.eager_times.stop()
            return run(state)
        started = time.perf_counter()
        if outcome := run(state):
            info.count_call(time.perf_counter() - started)
        return outcome

    if info.watchers:
        return timed
    info.eager_times.stop()
    return run


def shows_breaks() -> bool:
    """Whether a report or the log shows graph breaks, so that the user's line is worth finding."""
    return is_recording() or config.logger("breaks").isEnabledFor(logging.INFO)


def counts_of(info: FragmentInfo) -> Counter[str]:
    """What a fragment adds to `stats`, whether it is translated or comes from the disk."""
    native = len(info.kernels())
    return Counter(
        graphs=int(info.graph is not None),
        breaks=int(info.broke is not None),
        fallbacks=int(info.fell_back is not None),
        native_ops=native,
        eager_ops=len(info.graph.nodes) - native if info.graph else 0,
    )


def shows_guards() -> bool:
    return is_recording() or config.logger("guards").isEnabledFor(logging.INFO)


def announce(info: FragmentInfo) -> None:
    COUNTS.update(counts_of(info), translations=1)
    _publish(info)


def announce_compile(info: FragmentInfo, compiled: Compiled, seconds: float) -> None:
    """Note that a fragment's graph, which the eager backend has run so far, is now compiled."""
    COUNTS.subtract(counts_of(info))
    info.groups, info.reasons, info.seconds = (
        compiled.groups,
        compiled.reasons,
        info.seconds + seconds,
    )
    info.calls, info.run_seconds = 0, 0.0
    COUNTS.update(counts_of(info))


def announce_fallback(info: FragmentInfo) -> None:
    """Count, log and report a fallback that happened at run time, outside any translation."""
    COUNTS.update(fallbacks=1)
    _publish(info)


def _announce_eager_run(fallback: fallbacks.Fallback) -> None:
    node, reason, hint, warns = fallback
    if warns:
        errors.warn_once(f"{reason}. {hint}")
    stop = BreakInfo(reason, node.filename, node.lineno, hint)
    announce_fallback(FragmentInfo(node.name, node.filename, node.lineno, fell_back=stop))


fallbacks.set_handler(_announce_eager_run)


def _publish(info: FragmentInfo) -> None:
    _log(info)
    add_to_reports(info)


def _log(info: FragmentInfo) -> None:
    for kind, stop in (("break", info.broke), ("fallback", info.fell_back)):
        if stop:
            config.logger("breaks").info("%s at %s. Hint: %s", kind, stop, stop.hint)
    if info.recompile:
        config.logger("recompiles").info("%s", info.recompile)
    if info.graph:
        config.logger("graphs").info("%s: %s", info.name, info.graph)
    if (log := config.logger("guards")).isEnabledFor(logging.INFO):
        guards = recompile_reasons.sort_guards(info.guards)
        log.info("%s", "\n    ".join([f"{info.name}:", *guards.notable, f"({guards.summary()})"]))
        log.debug("%s", "\n    ".join(["the rest:", *guards.on_parameters, *guards.routine]))
