"""Time the published PP-OCRv4 models on several engines, at a new size in each call."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import arguments, pages
from benchmarks.harness.measure import environment
from benchmarks.ocr.worker import MODELS

ENGINES = {
    "paddle": "Paddle",
    "paddle_onednn": "Paddle, oneDNN",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "sotjit": "sotjit",
}


class Figures(NamedTuple):
    """One engine's times in seconds. The second process starts with the first one's cache."""

    first_start: float
    second_start: float
    call: float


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


def reply(worker: subprocess.Popen) -> float:
    if line := worker.stdout.readline():
        return float(line)
    log = worker.args[-1].with_suffix(".log").read_text()
    raise SystemExit(f"{worker.args[3]} failed:\n{log[-2000:]}")


def measure(model: str, engines: list[str], threads: int, calls: int) -> dict[str, Figures]:
    """Times a model on each engine in turn, and checks each result against the first engine's."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        starts, workers, times = {}, {}, {engine: [] for engine in engines}
        for engine in engines:
            with started(engine, model, threads, Path(folder)) as worker:
                first = reply(worker)
            workers[engine] = stack.enter_context(started(engine, model, threads, Path(folder)))
            starts[engine] = first, reply(workers[engine])
            got, want = (np.load(f"{folder}/{each}.npz").values() for each in (engine, engines[0]))
            if not all(np.allclose(a, b, rtol=0, atol=2e-3) for a, b in zip(got, want)):
                raise SystemExit(f"{engine} and {engines[0]} disagree on the {model}")
        for _ in range(calls):
            for engine, worker in workers.items():
                worker.stdin.write(b"\n")
                times[engine].append(reply(worker))
    return {engine: Figures(*starts[engine], statistics.mean(times[engine])) for engine in engines}


def tables(results: dict[str, dict[str, Figures]]) -> str:
    names = [ENGINES[engine] for engine in next(iter(results.values()))]
    calls, starts, ratios = [], [], []
    for model, row in results.items():
        *others, last = (each.call for each in row.values())
        ratios.append(min(others, default=last) / last)
        calls.append([model, *(f"{x * 1e3:.1f}" for x in (*others, last)), f"{ratios[-1]:.2f}x"])
        starts.append(
            [model, *(f"{x.first_start:.1f}, {x.second_start:.1f}" for x in row.values())]
        )
    calls.append(
        ["geometric mean", *[""] * len(names), f"{statistics.geometric_mean(ratios):.2f}x"]
    )
    return "\n\n".join(
        [
            pages.table(["A call (ms)", *names, "Over the fastest other"], calls),
            pages.table(["Start-up, first and second process (s)", *names], starts),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ocr", description=__doc__)
    arguments.add_names(parser, "-e", "--engines", valid=ENGINES)
    arguments.add_names(parser, "-m", "--models", valid=MODELS)
    parser.add_argument("--threads", type=int, choices=(1, 2), default=1)
    parser.add_argument("--calls", type=arguments.positive, default=16)
    parser.add_argument("--update-docs", action="store_true", help="rewrite the tables in docs/")
    options = parser.parse_args()
    settings = options.engines, options.threads, options.calls
    print(text := tables({model: measure(model, *settings) for model in options.models}))
    if options.update_docs:
        section = "one thread" if options.threads == 1 else "two threads"
        pages.write_section(pages.DOCS / "saved-models.md", section, text)


if __name__ == "__main__":
    main()
