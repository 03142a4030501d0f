"""Which of the running frames `--auto` looks at."""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType

from sotjit.cpython.resume_functions import is_resume_function
from sotjit.directives import markers
from sotjit.runtime._hook import frame_slot

_DEEPEST = 200  # Frames. Each sample walks the stack, which must not take longer than the ops.
# From 3.13 on, line events would make a debugger that starts in the frame stop one line late.
_DEBUGGING = {"breakpoint", "set_trace"} if sys.version_info >= (3, 13) else set()
ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """The frame and its callers."""
    while frame:
        yield frame
        frame = frame.f_back


def arguments(frame: FrameType) -> list[object]:
    """What a frame's positional parameters hold now."""
    return [frame_slot(frame, k) for k in range(frame.f_code.co_argcount)]


def watchable(frame: FrameType) -> list[FrameType]:
    return [each for each in stack(frame) if is_watchable(each.f_code)]


def is_watchable(code: CodeType) -> bool:
    if _DEBUGGING and not _DEBUGGING.isdisjoint(code.co_names):
        return False
    return markers.may_have_regions(code) and not (
        code.co_flags & ASYNC or is_resume_function(code)
    )


def is_left_alone(frame: FrameType) -> bool:
    """Whether the frame runs for a data loader or a disabled function, or in a deep recursion."""
    if next(itertools.islice(stack(frame), _DEEPEST, None), None):
        return True
    codes = (each.f_code for each in stack(frame))
    return any(markers.is_data_loader(code) or code in markers.DISABLED for code in codes)
