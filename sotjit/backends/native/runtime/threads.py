"""How many threads the runner's parallel loops may use.

No executable depends on that number. The runner binds it in each call, as it does the sizes.
"""

from __future__ import annotations

import functools
import os
from array import array
from collections.abc import Callable

from sotjit import config
from sotjit.backends.native.runtime import _runner
from sotjit.host import cores, system

MOST = _runner.MOST_THREADS

_chosen: int | None = None
_is_forked = _works_alone = False


def _after_fork() -> None:
    """Make a forked child use one thread: it has no workers, and siblings need the cores."""
    global _is_forked, _works_alone
    _is_forked = _works_alone = True
    _runner.work_alone()
    _runner.set_process_threads(1)


system.register_at_fork(after_in_child=_after_fork)


@functools.cache
def _calm_openmp() -> None:
    """Make Paddle's OpenMP threads sleep soon after an op, not spin for 200 ms on our cores."""
    if "KMP_BLOCKTIME" not in os.environ and (openmp := system.loaded_library(system.OPENMP)):
        openmp.kmp_set_defaults(b"KMP_BLOCKTIME=1")


def _allow_workers() -> None:
    _calm_openmp()
    _runner.share_cores(cores.usable(), array("i", system.unpinned_cpus()).tobytes())


def count(own: int | None = None) -> int:
    """The most threads that a call uses. `own`, a predictor's setting, takes precedence."""
    return 1 if _works_alone else min(own or _chosen or config.num_threads(), MOST)


def prepare(own: int | None = None) -> None:
    """Tell the runner the process's `count`, and allow workers if it or `own` needs any."""
    _runner.set_process_threads(threads := count())
    if threads > 1 or (own and count(own) > 1):
        _allow_workers()


def choose(threads: int) -> None:
    """Set the process's thread count."""
    global _chosen, _works_alone
    _chosen, _works_alone = threads, _is_forked and threads == 1
    if _works_alone:
        _runner.work_alone()
    prepare()


def run_with(own: int, function: Callable[[], None]) -> None:
    """Call `function`, whose native calls use `own` threads in place of the process's count."""
    before = _runner.set_own_threads(count(own))
    try:
        function()
    finally:
        _runner.set_own_threads(before)
