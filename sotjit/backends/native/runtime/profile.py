"""A profiler that times each launch of the native programs that run."""

from __future__ import annotations

import collections
import contextlib
from array import array
from collections.abc import Iterator, Sequence

from sotjit.backends.native.runtime import _runner


@contextlib.contextmanager
def profile() -> Iterator[dict[str, list[float]]]:
    """Time the launches in a `with` block. It yields each run's seconds, by the launch's label.

    A launch inside a loop has one entry for each call from Python: the sum over its turns.
    """
    times = collections.defaultdict[str, list[float]](list)

    def hear(labels: Sequence[str], seconds: bytes) -> None:
        for label, each in zip(labels, array("d", seconds)):
            times[label].append(each)

    _runner.set_profiler(hear)
    try:
        yield times
    finally:
        _runner.set_profiler(None)
