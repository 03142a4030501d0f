"""Runs the worker for one engine, and turns its timings into the figures of a row."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import pages
from benchmarks.harness.measure import environment

WORKLOADS = ("mobilenet_widths", "decode_lengths")
# Eager prepares nothing for a size, so its ratio is what the allocator and the CPU's caches cause.
ENGINES = ("eager", "sotjit", "sotjit_frozen")
WARM_UP = 3  # Sizes that are not timed: one specialises, the next makes symbols, and one is spare.
CHECKED = 5  # Further new sizes, at which the result is compared with eager's.
WIDTHS = range(200, 701)


class Timings(NamedTuple):
    """The CPU seconds of the first and the second call at each size."""

    new: list[float]
    repeated: list[float]
    translations: int  # During the timed calls.


def measure(workload: str, engine: str, count: int) -> Timings:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "timings.json")
        command = [sys.executable, "-m", "benchmarks.sizes.worker", engine, workload, str(count)]
        done = subprocess.run(
            [*command, result],
            cwd=pages.ROOT,
            env=environment(threads=1, caches=Path(folder)),
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise SystemExit(f"{workload} failed under {engine}:\n{done.stderr[-2000:]}")
        return Timings(*json.loads(result.read_text()))


def figures(timings: Timings) -> list[str]:
    """The cells of a table row. The median ratio is taken pair by pair, which cancels drift."""
    new, repeated, translations = timings
    return [
        f"{statistics.median(new) * 1e3:.2f}",
        f"{statistics.median(repeated) * 1e3:.2f}",
        f"{statistics.median(a / b for a, b in zip(new, repeated)):.2f}x",
        f"{sum(new) / sum(repeated):.2f}x",
        str(translations),
    ]
