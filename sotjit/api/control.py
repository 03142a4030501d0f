"""The functions that steer or inspect the JIT as a whole."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from sotjit.api import auto
from sotjit.backends import native, quantizable
from sotjit.diagnostics import events
from sotjit.directives import markers
from sotjit.runtime import _hook, code_cache
from sotjit.runtime.wrappers import undecorated
from sotjit.saved import engine

F = TypeVar("F", bound=Callable[..., Any])


def add_break_graph_function(fn: F) -> F:
    """Make each call of `fn` break the graph."""
    markers.BREAKING.add(fn)
    _drop_fragments()
    return fn


def disable(fn: F) -> F:
    """Make `fn` and all that it calls run in CPython."""
    markers.DISABLED.add(undecorated(fn))
    _drop_fragments()
    return fn


def _drop_fragments() -> None:
    code_cache.clear()
    auto.restart()


@dataclass(frozen=True)
class Stats:
    """Process-wide counts. All but `cache_hits` count at translation, not at each call."""

    translations: int
    cache_hits: int
    graphs: int
    breaks: int
    fallbacks: int
    native_ops: int
    eager_ops: int


def stats() -> Stats:
    counts = {field.name: events.COUNTS[field.name] for field in fields(Stats)}
    counts["cache_hits"] += _hook.cache_hits()
    return Stats(**counts)


def reset() -> None:
    """Drop all compiled fragments, give back their memory, and zero the counters."""
    _drop_fragments()
    engine.reset()
    native.release()
    quantizable.forget_all()
    events.COUNTS.clear()
    events.COUNTS["cache_hits"] = -_hook.cache_hits()
