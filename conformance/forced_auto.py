"""`--auto` with its switch forced: all code is watched, and regions start wherever they can.

Regions need no tensor work here, so that the cases try them on all kinds of statements.
"""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from sotjit.config import Options
from sotjit.runtime import _hook
from sotjit.runtime.auto.frames import is_left_alone, is_watchable
from sotjit.runtime.auto.lines import CachedRegion, Line
from sotjit.runtime.auto.watcher import Watcher


class Switch(NamedTuple):
    """Each line is traced from its run number `turn` on, but of every `spacing` lines only one."""

    turn: int = 1
    spacing: int = 1


SWITCHES = [Switch(turn, spacing) for spacing in (1, 3) for turn in (1, 2, 3)]


class ForcedWatcher(Watcher):
    def __init__(self, switch: Switch, backend: str) -> None:
        super().__init__(Options(backend), is_long=True)
        (self.turn, self.spacing), self.rules.needs_tensors = switch, False

    def should_trace(self, line: Line, frame: FrameType) -> bool:
        is_due = line.traces > 0 or line.misses >= self.turn
        is_chosen = (line.where[2] + self.turn) % self.spacing == 0
        return is_due and is_chosen and not is_left_alone(frame)

    def should_compile(self, line: Line, region: CachedRegion, frame: FrameType) -> bool:
        return True

    def on_event(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "call" and id(frame.f_code) not in self.accounts and is_watchable(frame.f_code):
            self.account(frame.f_code).watch(self)
            _hook.watch_thread()


@contextlib.contextmanager
def forced(switch: Switch, backend: str = "auto") -> Iterator[None]:
    """Force the switch in all code that this thread calls during the block."""
    watcher = ForcedWatcher(switch, backend)
    sys.setprofile(watcher.on_event)
    try:
        yield
    finally:
        sys.setprofile(None)
        watcher.stop()
