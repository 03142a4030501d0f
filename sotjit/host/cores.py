"""Chooses the default number of threads from the cores, the ranks and the environment."""

from __future__ import annotations

import multiprocessing
import os
import sys
from collections.abc import Mapping

from sotjit.host import system

_OMP = "OMP_NUM_THREADS"
_LOCAL_RANKS = (
    "PADDLE_LOCAL_SIZE",
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
)


def usable() -> int:
    """This rank's share of the physical cores that its affinity and its quota allow."""
    cores, quota = system.physical_cores(), system.cpu_quota()
    return max(int(min(cores, quota)) // _local_ranks(), 1)


def default_threads() -> int:
    """The threads to use when sotjit is given no number: OMP_NUM_THREADS, or the usable cores.

    A worker process gets one, unless it is a rank and so knows its share.
    """
    return _users_openmp_threads() or (1 if _is_worker() and _local_ranks() == 1 else usable())


def _positive(text: str) -> int | None:
    return (int(text) or None) if text.strip().isdecimal() else None


def _local_ranks() -> int:
    for name in _LOCAL_RANKS:
        if ranks := _positive(os.environ.get(name, "")):
            return ranks
    # `paddle.distributed.spawn` gives only these.
    own = os.environ.get("PADDLE_CURRENT_ENDPOINT")
    endpoints = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")
    hosts = [endpoint.rpartition(":")[0] for endpoint in endpoints]
    return max(hosts.count(own.rpartition(":")[0]), 1) if own else 1


def _is_worker() -> bool:
    """Whether this process was forked or spawned by `multiprocessing`, as workers are."""
    is_spawned = "--multiprocessing-fork" in sys.orig_argv  # Also while it imports the script.
    return is_spawned or multiprocessing.parent_process() is not None or system.is_forked()


def _users_openmp_threads() -> int | None:
    """The value of OMP_NUM_THREADS, where a 1 counts only if the job was started with it.

    Importing Paddle sets the variable to 1 if it is unset, and that is not the user's choice. A
    rank inherits that value from its launcher, so there the launcher's environment decides.
    """
    count = _first_count(os.environ)
    at_start = system.initial_variables(os.getppid() if _local_ranks() > 1 else None)
    return None if count == 1 and _first_count(at_start) != 1 else count


def _first_count(variables: Mapping[str, str]) -> int | None:
    return _positive(variables.get(_OMP, "").partition(",")[0])
