"""Delivers a signal handler's exception, such as Ctrl-C's, to the code that a graph stands for.

Handlers wait while a fragment runs (host/_signals.c). If one then raises, the exception must
reach the function's own `except`, `finally` and `with`, in a state that eager could have left:

- A pure graph is thrown away. CPython runs the code again, and the exception is raised at the line
  that does the most work, where it would most likely have come.
- A graph that has written a tensor or drawn random numbers stands. runtime/partial_commit.py
  commits what the code does up to the end of the `try` block, and raises there. With no such block,
  the whole fragment is committed first.

A region of `--auto` lies within one `try` block, so the exception is raised at its start or end.
"""

from __future__ import annotations

import collections
import functools
import math
import sys
from collections.abc import Callable, Collection
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

from sotjit.codegen.resume import Resume
from sotjit.cpython.decode import exception_table
from sotjit.cpython.resume_functions import is_resume_function
from sotjit.directives import markers
from sotjit.graph import sizes
from sotjit.graph.ir import Graph, Var
from sotjit.host._signals import defer

Line = tuple[str, int]

_MOST_LINES = 100  # The most lines of the user's that run on the way to a handler.


def busiest_line(graph: Graph, half_weights: Collection[Var] = ()) -> Line:
    """The source line whose ops read and write the most tensor elements in a graph.

    Eager cannot run an op on `half_weights`, so the first such op's line comes before any other.
    """
    for node in graph.nodes if half_weights else ():
        if any(var in half_weights for var in node.inputs):
            return node.filename, node.lineno
    work = collections.Counter[Line]()
    size = functools.cache(lambda shape: math.prod(sizes.hint(n) or 1 for n in shape))
    for node in graph.nodes:
        shapes = [var.meta.shape for var in (*node.inputs, *node.outputs) if var]
        work[node.filename, node.lineno] += sum(map(size, shapes))
    return max(work, key=work.__getitem__, default=("", 0))


class Rerun(NamedTuple):
    """Delivers an interrupt that came during a pure graph, by running its code again in CPython.

    The exception is raised on reaching `line`, or after `lines` lines at the latest.
    """

    fallback: Callable[[], Resume]
    line: Line
    lines: int

    def __call__(self, state: list[Any], error: BaseException) -> tuple[Resume, list[Any]]:
        return _Injector(error, self._is_target, self.lines).around(self.fallback()), state

    def _is_target(self, frame: FrameType) -> bool:
        return (frame.f_code.co_filename, frame.f_lineno) == self.line


class Abandon(NamedTuple):
    """Delivers an interrupt that came during a region's pure graph, at the region's start."""

    fallback: Callable[[], Resume]

    def __call__(self, state: list[Any], error: BaseException) -> tuple[Resume, list[Any]]:
        defer(error)
        return self.fallback(), state


def raising_in_first_block(fallback: Resume, function: Any, error: BaseException) -> Resume | None:
    """A `Resume` that runs `function` in CPython, and raises `error` in its first `try` or `with`.

    It serves a call that was interrupted during translation. The result is None if the function has
    no such block, or is a library's.
    """
    function = function.__func__ if type(function) is MethodType else function
    if type(function) is not FunctionType or markers.is_library(code := function.__code__):
        return None
    if not (blocks := [range(x.start, x.end) for x in exception_table(code)]):
        return None

    def is_target(frame: FrameType) -> bool:
        return frame.f_code is code and any(frame.f_lasti in block for block in blocks)

    return _Injector(error, is_target, _MOST_LINES).around(fallback)


class _Injector:
    """Raises an exception at a chosen line of code that CPython runs, by `sys.settrace`."""

    def __init__(
        self, error: BaseException, is_target: Callable[[FrameType], bool], lines: int
    ) -> None:
        self.error: BaseException | None = error
        self.is_target, self.lines = is_target, lines

    def around(self, fallback: Resume) -> Resume:
        """Wrap a `Resume` so that it raises the error at the target line, or when lines run out."""
        return fallback._replace(run=functools.partial(self._run, fallback))

    def _run(self, fallback: Resume, state: list[Any]) -> Any:
        before = sys.gettrace()
        sys.settrace(self.enter)
        try:
            result = (
                fallback.run(state) if callable(fallback.run) else state[0](*state[1], **state[2])
            )
        except BaseException:
            self._leave(before, is_final=True)
            raise
        self._leave(before, fallback.final)
        return result

    def _leave(self, tracer: Any, is_final: bool) -> None:
        error, self.error = self.error, None
        sys.settrace(tracer)
        if error is not None and is_final:
            raise error
        if error is not None:  # The line is in a caller, which is still suspended.
            defer(error)

    def enter(self, frame: FrameType, event: str, argument: object) -> Any:
        if frame.f_code is self._leave.__code__:
            return None
        return self.prologue if is_resume_function(frame.f_code) else self.on_line

    def prologue(self, frame: FrameType, event: str, argument: object) -> Any:
        """Skip a resume function's first line event, as its handlers are not yet in force."""
        return self.on_line

    def on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "line" and self.error is not None:
            self.lines -= not markers.is_library(frame.f_code)
            if self.lines < 0 or self.is_target(frame):
                raise self._take()
        return self.on_line

    def _take(self) -> Any:
        error, self.error = self.error, None
        return error
