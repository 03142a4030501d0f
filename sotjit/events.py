"""What each translation produced: the data behind `stats`, the reports and the logs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sotjit.breaks import BreakInfo
from sotjit.graph.ir import Graph, Node


@dataclass(frozen=True)
class Recompile:
    """Why no cached fragment fitted: the guard that failed, and what it found instead."""

    function: str
    filename: str
    lineno: int
    guard: str
    found: str


@dataclass(eq=False)
class FragmentInfo:
    """One translation. It starts at `filename` and `lineno`, in `function`."""

    function: str
    filename: str
    lineno: int
    guards: Sequence[str] = ()
    graph: Graph | None = None
    groups: Sequence[Sequence[Node]] = ()  # The nodes that run natively, by kernel.
    broke: BreakInfo | None = None
    fell_back: BreakInfo | None = None
    recompile: Recompile | None = None
    seconds: float = 0.0  # To trace and compile.


COUNTS: Counter[str] = Counter()
LISTENERS: list[Callable[[FragmentInfo], None]] = []


def announce(info: FragmentInfo) -> None:
    native = sum(map(len, info.groups))
    COUNTS.update(
        translations=1,
        graphs=int(info.graph is not None),
        breaks=int(info.broke is not None),
        fallbacks=int(info.fell_back is not None),
        native_ops=native,
        eager_ops=len(info.graph.nodes) - native if info.graph else 0,
    )
    for listener in tuple(LISTENERS):
        listener(info)
