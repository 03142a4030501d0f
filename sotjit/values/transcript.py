"""What a call does while it is traced, noted for `interpreter/memo/summaries.py`.

All that the tracer learns of an existing object comes through a few `reader` methods, as it needs a
guard. A rule that keeps other state must make the transcript `incomplete`.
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
    """Each open call's part is the end of these lists."""

    reads: list[LoggedRead] = field(default_factory=list)
    ops: list[Any] = field(default_factory=list)
    replayed: list[Any] = field(default_factory=list)  # The summaries of inner calls.
    keys: list[Any] = field(default_factory=list)  # The values whose identity mattered.
    gaps: int = 0

    def incomplete(self) -> None:
        """No open call can be summarised."""
        self.gaps += 1


def reader(method: Method) -> Method:
    """For a method of a value that has a `heap`. The reads inside it count as part of it."""

    @functools.wraps(method)
    def noted(owner: Any, *args: Any) -> Any:
        heap = owner.heap
        if (transcript := heap.transcript) is None:
            return method(owner, *args)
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
