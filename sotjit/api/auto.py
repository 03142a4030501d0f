"""Switches `--auto` on and off. runtime/auto/watcher.py says what it does."""

from __future__ import annotations

from sotjit.config import Options
from sotjit.paddle_compat import patches
from sotjit.runtime.auto.watcher import Watcher

_watcher: Watcher | None = None


def start(options: Options, now: bool) -> None:
    global _watcher
    stop()
    _watcher = Watcher(options, now)
    _watcher.start()


def stop() -> None:
    global _watcher
    if _watcher:
        _watcher.stop()
    _watcher = None
    patches.restore(patches.PatchGroup.LBFGS)


def restart() -> None:
    """If it is on, drop all regions and all that is known of the script."""
    if _watcher:
        start(_watcher.options, _watcher.now)
