"""A worker process, which times one workload on one engine whenever standard input asks."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TextIO

import numpy as np

from benchmarks.harness import catalog

ROUND_SECONDS = 0.1


def peak_megabytes() -> float:
    """This process's own. `getrusage` would give its parent's, if that was larger."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def take_standard_output() -> TextIO:
    """Standard output, for replies alone. What libraries print there goes to standard error."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    return replies


def seconds_per_step(step: Callable[[], object], count: int | None) -> float:
    """The mean time of `count` steps. With no count, of as many as fit in `ROUND_SECONDS`."""
    steps, elapsed, start = 0, 0.0, time.perf_counter()
    while steps < count if count else elapsed < ROUND_SECONDS:
        step()
        steps, elapsed = steps + 1, time.perf_counter() - start
    return elapsed / steps


def serve(engines: dict[str, Callable], *suites: ModuleType) -> None:
    """A worker's main loop. Each line of input gets a timing: the warm-up's, then a round's."""
    engine, workload, result_file = sys.argv[1:]
    replies = take_standard_output()
    suite = next(suite for suite in suites if hasattr(suite, workload))
    step = getattr(suite, workload)(engines[engine])
    print("{}", file=replies)

    sys.stdin.readline()
    start = time.perf_counter()
    step()
    step()  # An engine may compile again once it has seen a size change.
    first_call = time.perf_counter() - start
    print(json.dumps({"first_call": first_call}), file=replies)

    for _ in sys.stdin:
        seconds = seconds_per_step(step, catalog.STEPS_PER_ROUND.get(workload))
        print(json.dumps({"step": seconds, "memory": peak_megabytes()}), file=replies)

    result = step()
    if hasattr(step, "losses"):
        return np.savez(result_file, np.array(list(map(float, step.losses))))
    tensors = result if isinstance(result, list) else [result]
    np.savez(result_file, *(tensor.detach().numpy() for tensor in tensors))
