"""`--auto` with its switch forced: all code is watched, and regions start wherever they can.

Regions need no tensor work here, so that the cases try them on all kinds of statements.
"""

import contextlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import partial
from types import FrameType
from typing import NamedTuple

from sotjit.config import Options
from sotjit.host._signals import call_held
from sotjit.runtime import _hook
from sotjit.runtime.auto.frames import ASYNC, is_left_alone, is_watchable
from sotjit.runtime.auto.lines import Line
from sotjit.runtime.auto.region_sites import Region
from sotjit.runtime.auto.tiering_policy import CostPolicy
from sotjit.runtime.auto.watcher import Watcher

_CPYTHON_TESTS = os.path.join(sysconfig.get_path("stdlib"), "test", "test_")


class Switch(NamedTuple):
    """Each line is traced from its run number `turn` on, but of every `spacing` lines only one."""

    turn: int = 1
    spacing: int = 1


SWITCHES = [Switch(turn, spacing) for spacing in (1, 3) for turn in (1, 2, 3)]


class ForcedPolicy(CostPolicy):
    def __init__(self, watcher: Watcher, switch: Switch) -> None:
        super().__init__(watcher.profiles)
        self.turn, self.spacing = switch

    def review_line(self, line: Line, frame: FrameType) -> bool:
        is_due = line.site.traces > 0 or line.misses >= self.turn
        is_chosen = (frame.f_lineno + self.turn) % self.spacing == 0
        return is_due and is_chosen and not is_left_alone(frame)

    def review_region(self, line: Line, region: Region, frame: FrameType) -> bool:
        return True


def _watch_callee(watcher: Watcher, frame: FrameType, event: str, argument: object) -> None:
    code = frame.f_code
    if event != "call" or id(code) in watcher.profiles or code.co_flags & ASYNC:
        return
    if is_watchable(code) or code.co_filename.startswith(_CPYTHON_TESTS):
        watcher.watch(code)
        _hook.watch_thread()


@contextlib.contextmanager
def forced(switch: Switch, backend: str = "auto") -> Iterator[None]:
    """Force the switch in all code that this thread calls during the block."""
    watcher = Watcher(Options(backend), now=True)
    watcher.policy, watcher.memory.needs_tensors = ForcedPolicy(watcher, switch), False
    sys.setprofile(
        partial(call_held, _watch_callee, watcher)
    )  # No signal handler may run in there.
    try:
        yield
    finally:
        sys.setprofile(None)
        watcher.stop()
