"""Times the eager calls of a compiled graph while a report is watching it.

Generated code finds each call's function in a global. `CallTimes` swaps a timer in for that and
back out, so a graph that nobody watches pays nothing.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from sotjit.graph.ir import Node


class OpAtLine(NamedTuple):
    """Identifies an eager call across the rewrites of a graph, which copy its node."""

    name: str
    filename: str
    lineno: int

    @staticmethod
    def of(node: Node) -> OpAtLine:
        return OpAtLine(node.name, node.filename, node.lineno)


class CallTimes:
    """The seconds that one graph has spent in each of its eager calls.

    Once it has run twice, the first run no longer counts, as that may have compiled code.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._runs = 0
        self._first: dict[OpAtLine, float] = {}
        self.seconds = collections.defaultdict[OpAtLine, float](float)
        self._swapped: list[tuple[dict[str, Any], str, Callable[..., Any]]] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Time the eager calls that are written during the block, until `stop`."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def end_run(self) -> None:
        self._runs += 1
        if self._runs == 1:
            self._first = dict(self.seconds)
        elif self._runs == 2:
            for op, seconds in self._first.items():
                self.seconds[op] -= seconds

    def stop(self) -> None:
        for namespace, name, function in self._swapped:
            namespace[name] = function
        self._swapped = []

    def _swap(self, namespace: dict[str, Any], name: str, op: OpAtLine) -> None:
        function, seconds = namespace[name], self.seconds

        def timed(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            result = function(*args, **kwargs)
            seconds[op] += time.perf_counter() - started
            return result

        self._swapped.append((namespace, name, function))
        namespace[name] = timed


_current = contextvars.ContextVar[CallTimes | None]("call_times", default=None)


def note_call(namespace: dict[str, Any], name: str, node: Node) -> None:
    """Say that generated code makes the node's eager call through the global `name`."""
    if times := _current.get():
        times._swap(namespace, name, OpAtLine.of(node))
