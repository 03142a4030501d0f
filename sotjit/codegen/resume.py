"""Plans what CPython runs at a graph break, by chaining a resume function for each suspended frame.

    def inner(x):                    def outer(x):
        y = x + 1                        return inner(x) * 2
        print(y)
        return y

The graph breaks at `print`, with both frames suspended. The `Resume` for that break is:

    resume function of outer     restores its locals, and calls
    resume function of inner     which restores its own, calls print(y), and returns an *exit*

The exit names the site after `print`, where the next fragment takes up both frames. So `print` sees
the same call stack as in eager, and only one instruction runs uncompiled. A scalar break needs no
resume function: its `Resume` just holds the exits. cpython/resume_functions.py emits the bytecode.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from sotjit.cpython import resume_functions
from sotjit.cpython.resume_functions import Position
from sotjit.directives.graph_breaks import Resumption

Positions = tuple[Position, ...]


class Landing(NamedTuple):
    """Where a running frame goes on after a region. regions.c reads these fields by position."""

    unit: int  # The instruction's offset, in code units.
    changes_block: bool  # It has another exception handler than the region's start.


class Resume(NamedTuple):
    """What the trampoline runs after a fragment that ends in a graph break or a fallback.

    The trampoline is in C, and reads these fields by position.
    """

    # None makes the original call. A pair holds the results for a false and a true top of stack.
    # After a region it is a `Landing`, or None if the frame stays where it is.
    run: resume_functions.Runner | tuple[Any, ...] | None
    scope: Any  # Where the hook sends the frames that are called meanwhile; None for no hook.
    final: bool  # It gives the call's result, not an exit.
    raising: Callable[[], Resume] | None = None  # Makes a `Resume` that raises in these frames.

    def interrupt(self, state: list[Any], error: BaseException) -> tuple[Resume, list[Any]] | None:
        """The `Resume` and state that raise a signal handler's `error` in the suspended frames.

        The result is None if there are no frames to raise it in.
        """
        return (self.raising(), [*state, error]) if self.raising else None


def make_resume(
    positions: Positions, site_at: Callable[[Positions], object], scope: Any, how: Resumption
) -> Resume:
    """Build the `Resume` for the frames suspended at `positions`, outermost first.

    `site_at` gives the site for the positions at which tracing goes on. With no positions, the
    original call runs in CPython.
    """
    if not positions:
        return Resume(None, scope, True)
    starts = [0, *itertools.accumulate(position.size for position in positions)]

    def exits(depth: int) -> resume_functions.Exits:
        return lambda position, kept: (kept, site_at((*positions[:depth], position)))

    def raising() -> Resume:
        return make_resume(positions, site_at, None, Resumption.RAISE)

    top, whole = len(positions) - 1, how is Resumption.REST
    if how is Resumption.DIRECT:
        onward = (exits(top)(positions[top], starts[-1]),)
        return Resume((onward, onward), None, False, raising)
    if how is Resumption.FORK:
        listing, at, filled = positions[top]
        jump = listing.instructions[at]
        ways = (jump.target or 0 if truth is jump.arg else at + 1 for truth in (False, True))
        forks = ((exits(top)(Position(listing, to, filled[:-1]), starts[-1] - 1),) for to in ways)
        return Resume(tuple(forks), None, False, raising)
    if whole:
        run = resume_functions.run_rest(positions[top], starts[top])
    else:
        make = (
            resume_functions.run_raise
            if how is Resumption.RAISE
            else resume_functions.run_instruction
        )
        run = make(positions[top], starts[top], exits(top))
    for depth in reversed(range(top)):
        returns = whole and depth == top - 1
        run = resume_functions.run_call(positions[depth], starts[depth], exits(depth), run, returns)
    return Resume(run, scope, whole and top == 0, raising if how is not Resumption.RAISE else None)
