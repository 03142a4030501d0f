"""The ops that a compiling backend left eager: why, and how long they took."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sotjit.backends.call_times import OpAtLine
from sotjit.diagnostics.events import FragmentInfo
from sotjit.graph import data_sizes, tapes
from sotjit.report.phrases import duration, place

# The call by which a compiled backward pass gets an eager op's gradient. It is no node of a graph.
_PULLBACK = "pullback"


class EagerOps(NamedTuple):
    """All the calls of one op on one line that stayed eager for one reason."""

    text: str
    seconds: float  # In all, but for each graph's first run if it had more.
    per_run: float  # In a run of the graph that spent most on it.
    share: float  # Of that run's time.

    @property
    def cost(self) -> str:
        return f"{duration(self.per_run)}, {self.share:.0%}" if self.seconds else "not timed"


def by_cost(fragments: Sequence[FragmentInfo]) -> list[EagerOps]:
    alike: dict[str, list[EagerOps]] = {}
    for each in (each for info in fragments for each in _of_fragment(info)):
        alike.setdefault(each.text, []).append(each)
    merged = [
        max(series, key=_seconds)._replace(seconds=sum(map(_seconds, series)))
        for series in alike.values()
    ]
    return sorted(merged, key=_seconds, reverse=True)


def _seconds(ops: EagerOps) -> float:
    return ops.seconds


def _of_fragment(info: FragmentInfo) -> Iterator[EagerOps]:
    texts: dict[OpAtLine, str] = {}
    for node, reason in info.reasons.items():
        if not data_sizes.is_bookkeeping(node):
            name = "the backward pass" if tapes.is_gradients(node) else node.name
            where = place(node.filename, node.lineno)
            texts.setdefault(OpAtLine.of(node), f"{name} at {where}, as {reason}")
            pullback = OpAtLine.of(node)._replace(name=_PULLBACK)
            if pullback in info.eager_times.seconds and tapes.differentiable_inputs(node):
                texts.setdefault(pullback, f"the gradient of {name} at {where}, as that is eager")
    runs = max(info.calls - 1, 1)
    whole = info.run_seconds - info.first_seconds * (info.calls > 1)
    for op, text in texts.items():
        seconds = info.eager_times.seconds.get(op, 0.0)
        yield EagerOps(text, seconds, seconds / runs, seconds / whole if whole else 0.0)
