"""Which of the running frames `--auto` looks at."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import CodeType, FrameType

from sotjit.cpython.resume_functions import is_resume_function
from sotjit.directives import markers

ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """The frame and its callers."""
    while frame:
        yield frame
        frame = frame.f_back


def watchable(frame: FrameType) -> list[FrameType]:
    return [each for each in stack(frame) if is_watchable(each.f_code)]


def is_watchable(code: CodeType) -> bool:
    return markers.may_have_regions(code) and not (
        code.co_flags & ASYNC or is_resume_function(code)
    )


def is_left_alone(frame: FrameType) -> bool:
    """Whether the frame runs for a disabled function, or for a data loader."""
    codes = (each.f_code for each in stack(frame))
    return any(markers.is_data_loader(code) or code in markers.DISABLED for code in codes)
