from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

class Entry:
    """Calling it runs `_target` through `_site`, unless `_is_debugging()`."""

    _target: Any
    _site: Any
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

def cache_hits() -> int:
    """How often a cached fragment has run in this process."""

def is_installed() -> bool:
    """Whether the interpreter now evaluates frames through our hook."""

def start_meter(tensor_class: type, on_sample: Callable[[Any, int], bool], /) -> None:
    """Count the tensors that are made, and pass some to `on_sample`, with the count since the last.

    The tensor is None if it has been freed. The answer says that the thread runs hot code.
    """

def stop_meter() -> None: ...
def tensors_made() -> int:
    """How many tensors this thread has made in eager, outside decorated calls."""

def set_lines(code: CodeType, table: list[Any] | None, /) -> None:
    """Watch a code object, with a `Line` or None for each code unit. None stops the watch."""

def events_seen() -> int:
    """What watching has cost this thread, as a number of calls and lines that it has slowed."""

def watch_thread() -> None:
    """Give line events to the frames that this thread is running already."""

def on_line(code: CodeType, lineno: int, /) -> Any:
    """The callback for `sys.monitoring`, from Python 3.12 on."""

def frame_slot(frame: FrameType, slot: int, /) -> Any:
    """A running frame's variable or stack item, or MISSING. The slot must be in use."""
