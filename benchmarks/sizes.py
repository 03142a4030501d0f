"""Time a call at a size that was never seen against the same call made again at once."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks import arguments, catalog, pages
from benchmarks.measure import environment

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
        command = [sys.executable, "-m", "benchmarks.sizes_worker", engine, workload, str(count)]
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
    """A pair's two calls are neighbours in time, so their ratio is free of the machine's drift."""
    new, repeated, translations = timings
    return [
        f"{statistics.median(new) * 1e3:.2f}",
        f"{statistics.median(repeated) * 1e3:.2f}",
        f"{statistics.median(a / b for a, b in zip(new, repeated)):.2f}x",
        f"{sum(new) / sum(repeated):.2f}x",
        str(translations),
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sizes", description=__doc__)
    arguments.add_names(parser, "-e", "--engines", valid=ENGINES)
    arguments.add_names(parser, "-w", "--workloads", valid=WORKLOADS)
    parser.add_argument("--sizes", type=arguments.positive, default=200, help="how many to time")
    parser.add_argument("--update-docs", action="store_true", help="rewrite the table in docs/")
    options = parser.parse_args()
    if options.sizes > (most := len(WIDTHS) - WARM_UP - CHECKED):
        parser.error(f"--sizes is at most {most}")

    header = ["Workload", "Engine", "New (ms)", "Repeated (ms)"]
    header += ["Ratio, median", "Ratio of the totals", "Translations"]
    rows = [
        [workload, catalog.ENGINES[engine], *figures(measure(workload, engine, options.sizes))]
        for workload in options.workloads
        for engine in options.engines
    ]
    table = pages.table(header, rows, labels=2)
    print(table)
    if options.update_docs:
        pages.write_section(pages.DOCS / "performance.md", "new sizes", table)


if __name__ == "__main__":
    main()
