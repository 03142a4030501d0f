"""Keeps a saved model's fragments in the disk cache, so that a later process need not trace.

An entry also holds the traced graph, which only a report reads. That part is pickled apart and
unpickled only while a report is recorded, so the same entries serve with and without one.
"""

from __future__ import annotations

import dataclasses
import time
from collections import Counter
from typing import NamedTuple

from sotjit.backends.native import cache
from sotjit.diagnostics import events
from sotjit.diagnostics.events import FragmentInfo
from sotjit.saved.fragments import ProgramFragment


class _Entry(NamedTuple):
    fragment: ProgramFragment
    counts: Counter[str]  # What it adds to `stats`.
    for_reports: bytes


def store(key: str, fragment: ProgramFragment, info: FragmentInfo) -> None:
    for_reports = cache.dumps((info.graph, info.groups, info.reasons, info.broke))
    cache.save(key, _Entry(fragment, events.counts_of(info), for_reports))


def load(key: str, info: FragmentInfo) -> ProgramFragment | None:
    """The stored fragment, if any. It is counted in `stats`, and reported through `info`."""
    started = time.perf_counter()
    if not (entry := cache.load(key)):
        return None
    events.COUNTS.update(entry.counts)
    if events.is_recording():
        info.seconds, info.is_from_disk = time.perf_counter() - started, True
        info.graph, info.groups, info.reasons, broke = cache.loads(entry.for_reports)
        # The entry may have been stored for a copy of the model at another path.
        info.broke = broke and dataclasses.replace(broke, filename=info.filename)
        for node in info.graph.nodes if info.graph else ():
            node.filename = info.filename
        events.add_to_reports(info)
    return entry.fragment
