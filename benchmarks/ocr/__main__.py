"""Time PaddleOCR's models on several engines, at a new size in each call."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from benchmarks.harness import arguments, pages
from benchmarks.harness.measure import environment
from benchmarks.ocr import models

ENGINES = {
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "openvino_int8": "OpenVINO, calibrated by NNCF",
    "sotjit": "sotjit",
    "sotjit_int8": "sotjit",
}
# By the marked section of the docs that gets the table: its page, models, engines and threads.
_FLOATS, _INTEGERS = ["onnxruntime", "openvino", "sotjit"], ["openvino_int8", "sotjit_int8"]
TABLES = {
    "current": ("saved-models.md", [*models.CURRENT], _FLOATS, 1),
    "held_out": ("saved-models.md", [*models.HELD_OUT], _FLOATS, 1),
    "published": ("saved-models.md", [*models.PUBLISHED], _FLOATS, 1),
    "two_threads": ("saved-models.md", [*models.CURRENT], _FLOATS, 2),
    "int8": ("int8.md", [*models.CURRENT][:3], _INTEGERS, 1),
}


class Figures(NamedTuple):
    """One engine's seconds to start with an empty cache and for a call, and its peak megabytes."""

    start: float
    call: float
    peak: float


@contextlib.contextmanager
def started(engine: str, model: str, threads: int, folder: Path) -> Iterator[subprocess.Popen]:
    log, result = folder / f"{engine}.log", folder / f"{engine}.npz"
    command = [sys.executable, "-m", "benchmarks.ocr.worker", engine, model, str(threads), result]
    with (
        log.open("w") as errors,
        subprocess.Popen(
            command,
            cwd=pages.ROOT,
            env=environment(threads, folder / engine),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            bufsize=0,
        ) as worker,
    ):
        yield worker


def reply(worker: subprocess.Popen) -> list[float]:
    if line := worker.stdout.readline():
        return json.loads(line)
    log = worker.args[-1].with_suffix(".log").read_text()
    raise SystemExit(f"{worker.args[3]} failed:\n{log[-2000:]}")


def require_paddles_result(engine: str, model: str, folder: Path) -> None:
    """In int8, results with random weights mean nothing. `benchmarks.int8` checks real ones."""
    found, expected = (np.load(folder / f"{each}.npz").values() for each in (engine, "paddle"))
    is_close = all(norm(a - b) <= 0.01 * norm(b) for a, b in zip(found, expected))
    if not (is_close or "int8" in engine):
        raise SystemExit(f"{engine} and Paddle disagree on {model}")


def measure(model: str, engines: list[str], threads: int, calls: int) -> list[Figures]:
    """Times a model on each engine in turn, after checking its result against Paddle's."""
    if not models.onnx_of(model).exists():
        command = [sys.executable, "-m", "benchmarks.ocr.exporting", model]
        subprocess.run(command, cwd=pages.ROOT, check=True, stdout=sys.stderr)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, workers, replies = Path(name), {}, {}
        with started("paddle", model, threads, folder) as reference:
            reply(reference)
        for engine in engines:
            workers[engine] = stack.enter_context(started(engine, model, threads, folder))
            replies[engine] = [reply(workers[engine])]
            require_paddles_result(engine, model, folder)
        for _ in range(calls):
            for engine, worker in workers.items():
                time.sleep(0.1 if threads > 1 else 0)  # The last engine's threads may still spin.
                worker.stdin.write(b"\n")
                replies[engine].append(reply(worker))
    return [
        Figures(start, statistics.mean(seconds for seconds, _ in later), later[-1][1])
        for (start, _), *later in replies.values()
    ]


def table(engines: list[str], results: dict[str, list[Figures]]) -> str:
    """The times of all engines, and the start-up and memory of the last two."""
    rows, ratios = [], []
    for model, figures in results.items():
        *others, ours = (each.call for each in figures)
        ratios.append(min(others) / ours)
        times = (f"{x * 1e3:,.1f}" for x in (*others, ours))
        starts = ", ".join(f"{x.start:.1f}" for x in figures[-2:])
        peaks = ", ".join(f"{x.peak:.0f}" for x in figures[-2:])
        rows.append([model, *times, f"{ratios[-1]:.2f}x", starts, peaks])
    mean = f"{statistics.geometric_mean(ratios):.2f}x"
    header = ["A call (ms)", *map(ENGINES.get, engines), "Speed-up", "Start-up (s)", "Memory (MB)"]
    return pages.table(header, [*rows, ["Geometric mean", *[""] * len(engines), mean, "", ""]])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ocr", description=__doc__)
    arguments.add_names(parser, "-t", "--tables", valid=TABLES)
    parser.add_argument("--calls", type=arguments.positive, default=16)
    parser.add_argument("--update-docs", action="store_true", help="rewrite the tables in docs/")
    options = parser.parse_args()
    for section in options.tables:
        page, names, engines, threads = TABLES[section]
        results = {name: measure(name, engines, threads, options.calls) for name in names}
        print(text := table(engines, results), end="\n\n")
        if options.update_docs:
            pages.write_section(pages.DOCS / page, section, text)


if __name__ == "__main__":
    main()
