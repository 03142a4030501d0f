"""The transcript: a log of what traced calls read and do, from which summaries are built.

The tracer learns about external objects through a few methods marked `reader`, which also add the
guards. A rule that depends on any other state must call `heap.forbid_summaries`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


# A method, its owner, its arguments and its result, and where the guards that it added start and
# end. There are too many for a class.
LoggedRead = tuple[Callable[..., Any], Any, tuple[Any, ...], Any, int, int]


@dataclass
class Transcript:
    """The log of reads and ops shared by all the calls that are being summarised.

    Each call remembers the lengths of the lists at its start, and owns what follows.
    """

    reads: list[LoggedRead] = field(default_factory=list)
    ops: list[Any] = field(default_factory=list)
    replayed: list[Any] = field(default_factory=list)  # The summaries of inner calls.
    keys: list[Any] = field(default_factory=list)  # The values whose identity mattered.
    gaps: int = 0

    def incomplete(self) -> None:
        """Record that something went unlogged, so no call in progress can be summarised."""
        self.gaps += 1


def reader(method: Method) -> Method:
    """Decorate a symbolic value's method so that its calls and results go into the transcript.

    Reads nested inside the method are not logged separately.
    """

    @functools.wraps(method)
    def noted(owner: Any, *args: Any) -> Any:
        heap = owner.heap
        if (transcript := heap.transcript) is None:
            if not args:  # CPython is much quicker at a call that unpacks nothing.
                return method(owner)
            return method(owner, args[0]) if len(args) == 1 else method(owner, *args)
        checks, heap.transcript = heap.guards.checks, None
        start = len(checks)
        try:
            result = method(owner, *args)
        except BaseException:
            transcript.incomplete()
            raise
        finally:
            heap.transcript = transcript
        transcript.reads.append((noted, owner, args, result, start, len(checks)))
        return result

    return cast(Method, noted)
