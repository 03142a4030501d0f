"""Handles a cache miss in the same way for both front ends: Python bytecode and saved models.

A front end describes its miss as a `Request`, and `serve` always gives it something to run:

    the site is at its limit of fragments  ->  a warning, and an eager fragment
    the translation succeeds               ->  the compiled fragment
    sotjit itself fails                    ->  a warning, and an eager fragment

Each outcome is timed, counted in `stats`, logged and reported here.
"""

from __future__ import annotations

import time
import warnings
from typing import Protocol, TypeVar

from sotjit import config, disk_cache, errors
from sotjit.backends import selection
from sotjit.config import Options
from sotjit.diagnostics import events
from sotjit.diagnostics.events import FragmentInfo
from sotjit.diagnostics.verify import verified
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import BreakInfo, GraphBreakError
from sotjit.graph.ir import Compiled, Graph
from sotjit.host import system
from sotjit.host.interrupts import reraise_if_signalled
from sotjit.runtime import progress

F_co = TypeVar("F_co", covariant=True)


class Request(Protocol[F_co]):
    """One cache miss of a front end whose fragments have the type `F_co`."""

    info: FragmentInfo  # Says where the miss is. The translation fills in the rest.
    options: Options

    def is_full(self, limit: int) -> tuple[str, str] | None:
        """A reason and a hint for the user if the site has `limit` fragments, and else None."""

    def translate(self) -> F_co:
        """Trace and compile a fragment for the values that missed."""

    def eager_fragment(self) -> F_co:
        """A fragment that accepts any values, and runs the site's code without compiling it."""


class InputError(Exception):
    """Wraps an error that the user's inputs caused in a translation, so that `serve` raises it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def serve(request: Request[F_co]) -> F_co:
    """The new fragment for a cache miss. The caller holds `locks.COMPILE`."""
    info, started = request.info, time.perf_counter()
    try:
        fragment = _translate_within_limit(request)
    except GraphBreakError as error:
        raise error.with_traceback(None) from None
    except InputError as wrapper:
        raise wrapper.error from None
    except RecursionError:
        fragment = _fall_back(request, "tracing needs more of Python's stack", "Nest less deeply.")
    except Exception as error:
        reraise_if_signalled(error)
        errors.report_internal(error, f"{info.function} ({info.filename}:{info.lineno})")
        fragment = _fall_back(request, f"sotjit failed: {error!r}", "Please report this.")
    info.seconds = time.perf_counter() - started
    events.announce(info)
    return fragment


def _translate_within_limit(request: Request[F_co]) -> F_co:
    info = request.info
    if full := request.is_full(graph_breaks.MAX_FRAGMENTS):
        reason, hint = full
        if request.options.full_graph:
            raise GraphBreakError(BreakInfo(reason, info.filename, info.lineno, hint))
        message = f"{reason}. From now on it runs eagerly for new values. {hint}"
        warnings.warn_explicit(message, errors.SotjitWarning, info.filename, info.lineno)
        return _fall_back(request, reason, hint)
    with progress.shown(info.function):
        fragment = request.translate()
    if complaint := disk_cache.warning():
        errors.warn_once(complaint)
    if info.graph:  # What the compiler has freed would stay beside our arenas.
        system.trim_heap()
    return fragment


def _fall_back(request: Request[F_co], reason: str, hint: str) -> F_co:
    info = request.info
    info.graph, info.groups, info.reasons, info.broke = None, (), {}, None
    info.fell_back = BreakInfo(reason, info.filename, info.lineno, hint)
    return request.eager_fragment()


def compile_graph(graph: Graph, options: Options) -> Compiled:
    """Compile with the chosen backend. Under SOTJIT_VERIFY, each run is compared with eager."""
    if options.is_native:  # What eager calls have freed would stay beside the compiler's memory.
        system.trim_heap()
    compiled = selection.compile_graph(graph, options)
    return verified(compiled, graph, options) if config.switch("SOTJIT_VERIFY") else compiled


def is_storable(options: Options) -> bool:
    """Whether graphs that are compiled with these options can be kept in the disk cache whole."""
    return options.is_native and not config.switch("SOTJIT_VERIFY")
