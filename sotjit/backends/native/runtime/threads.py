"""How many threads the runner's parallel loops may use."""

from __future__ import annotations

import functools
import os
from array import array

from sotjit import config
from sotjit.backends.native.runtime import _runner
from sotjit.host import cores, system

MOST = _runner.MOST_THREADS

_chosen: int | None = None
_is_forked = _works_alone = False
_compiled_for: set[int] = set()  # The process's counts that programs in memory may have.


def _after_fork() -> None:
    """Make a forked child use one thread: it has no workers, and siblings need the cores."""
    global _is_forked, _works_alone
    _is_forked = _works_alone = True
    _runner.work_alone()


os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def _calm_openmp() -> None:
    """Make Paddle's OpenMP threads sleep soon after an op, not spin for 200 ms on our cores."""
    if "KMP_BLOCKTIME" not in os.environ and (openmp := system.loaded_library("libiomp5.so")):
        openmp.kmp_set_defaults(b"KMP_BLOCKTIME=1")


def _allow_workers() -> None:
    _calm_openmp()
    _runner.share_cores(cores.usable(), array("i", system.unpinned_cpus()).tobytes())


def count(own: int | None = None) -> int:
    """The number of threads to compile for. `own`, a predictor's setting, takes precedence."""
    return 1 if _works_alone else min(own or _chosen or config.num_threads(), MOST)


def available(own: int | None = None) -> int:
    """The `count` of threads for a program about to be compiled or loaded, with workers allowed."""
    if (threads := count(own)) > 1:
        _allow_workers()
    if own is None:
        _compiled_for.add(threads)
    return threads


def choose(threads: int) -> bool:
    """Set the process's thread count. Returns whether compiled programs must now be dropped."""
    global _chosen, _works_alone
    _chosen, _works_alone = threads, _is_forked and threads == 1
    if _works_alone:  # What it has inherited runs on one thread as it is.
        _runner.work_alone()
        return False
    if threads > 1:
        _allow_workers()
    if is_stale := bool(_compiled_for - {threads}):
        _compiled_for.clear()
    return is_stale
