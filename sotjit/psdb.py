"""Markers for debugging the tracer from inside decorated code. In plain code they do nothing."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from typing import Any, TypeVar

from sotjit.directives import markers

F = TypeVar("F", bound=Callable[..., Any])


def breakgraph() -> None:
    """Break the graph here."""


def fallback(recursive: bool = False) -> None:
    """Run the rest of this frame in CPython; if `recursive`, also all that it calls."""


def in_sot() -> bool:
    """Whether this line is being traced."""
    return False


def assert_true(condition: object) -> None:
    if not condition:
        raise AssertionError("psdb.assert_true failed")


def print(*args: Any, **kwargs: Any) -> None:
    """Print without a break. In traced code, the values are those at the end of the graph."""
    builtins.print(*args, **kwargs)


def check_no_breakgraph(fn: F) -> F:
    """Raise `GraphBreakError` if the graph breaks inside `fn`."""
    markers.NO_BREAK.add(getattr(fn, "_target", fn))
    return fn


def check_no_fallback(fn: F) -> F:
    """Raise `GraphBreakError` if `fn` or one of its callees is left to CPython."""
    markers.NO_FALLBACK.add(getattr(fn, "_target", fn))
    return fn
