"""Times one workload on several engines. They take turns, so the machine's drift affects all."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.harness import catalog
from benchmarks.harness.pages import ROOT

# Seconds for "step" and "first_call", and megabytes for "memory"; or else "failed" or "wrong".
Cell = dict[str, float] | str


def environment(threads: int, caches: Path) -> dict[str, str]:
    """The environment variables of a timed process: its thread count and its cache folder."""
    counts = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "SOTJIT_NUM_THREADS")
    return {
        **os.environ,
        **dict.fromkeys(counts, str(threads)),
        **dict.fromkeys(("SOTJIT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), str(caches)),
        "SOTJIT_STRICT": "1",  # An internal error must not pass for a slow step.
    }


def figure(cell: Cell | None, key: str, scale: float, digits: str) -> str:
    """One of a cell's measurements, for a table."""
    return format(cell[key] * scale, digits) if isinstance(cell, dict) else cell or ""


def speed_up(cells: dict[str, Cell]) -> float | None:
    """sotjit's speed over the fastest other engine's, or None if either is missing."""
    times = {engine: cell["step"] for engine, cell in cells.items() if isinstance(cell, dict)}
    ours = times.pop("sotjit", None)
    return min(times.values()) / ours if ours and times else None


def run_script(
    command: Sequence[str | Path], variables: Callable[[Path], dict[str, str]]
) -> tuple[float, np.ndarray]:
    """Runs Python from start to exit. Returns its seconds, and the list that it printed last.

    `variables` gives the environment, for an empty cache folder.
    """
    with tempfile.TemporaryDirectory() as caches:
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *command], env=variables(Path(caches)), capture_output=True, text=True
        )
        seconds = time.perf_counter() - start
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    return seconds, np.array(json.loads(done.stdout.splitlines()[-1]))


def _workloads_worker(engine: str) -> str:
    if catalog.is_torch(engine):
        return "benchmarks.workloads.torch_worker"
    if engine == "jax":
        return "benchmarks.training.jax_worker"
    return f"benchmarks.workloads.{'sotjit' if catalog.is_ours(engine) else 'paddle'}_worker"


class Worker:
    def __init__(
        self, module: str, engine: str, workload: str, options: Namespace, folder: Path
    ) -> None:
        python = sys.executable if catalog.is_paddles(engine) else options.torch_python
        self.result, self.log = folder / f"{engine}.npz", folder / f"{engine}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [python, "-m", module, engine, workload, self.result],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                cwd=ROOT,
                env=environment(options.threads, folder / engine),
            )
        self.replies: list[dict[str, float]] = []

    def listen(self) -> None:
        if line := self.process.stdout.readline():
            self.replies.append(json.loads(line))

    def take_turn(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(b"\n")
        self.listen()

    def finish(self) -> Cell:
        self.process.wait()
        self.process.stdout.close()
        if self.process.returncode:
            print(self.log.read_text()[-1000:], file=sys.stderr)
            return "failed"
        _, warm_up, *rounds = self.replies
        step = statistics.median(reply["step"] for reply in rounds)
        return {**warm_up, "step": step, "memory": rounds[-1]["memory"]}


def agrees(got: list[np.ndarray], want: list[np.ndarray]) -> bool:
    """Whether two results are close. Gradients may differ more, as rounding flips a few ReLUs."""
    tolerance, noise = 1e-3 if len(want) == 1 else 3e-2, 1e-6 * max(map(np.linalg.norm, want))
    return [a.shape for a in got] == [b.shape for b in want] and all(
        np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b) + noise for a, b in zip(got, want)
    )


def _wrong_engines(workers: dict[str, Worker]) -> list[str]:
    """The Paddle engines whose result differs from eager's. The others have other weights."""
    results = {
        engine: list(np.load(worker.result).values())
        for engine, worker in workers.items()
        if worker.result.exists() and catalog.is_paddles(engine)
    }
    want = results.get("eager")
    return [engine for engine, got in results.items() if want and not agrees(got, want)]


def measure(
    workload: str,
    engines: Iterable[str],
    options: Namespace,
    progress: Callable[[str], None],
    module: str | None = None,
) -> dict[str, Cell]:
    """A cell for each engine. `module` is the worker of a workload that is not in the catalog."""
    engines = [engine for engine in engines if module or catalog.runs(engine, workload)]
    with tempfile.TemporaryDirectory() as folder:
        progress("starting")
        workers = {
            e: Worker(module or _workloads_worker(e), e, workload, options, Path(folder))
            for e in engines
        }
        for worker in workers.values():
            worker.listen()
        for engine, worker in workers.items():
            progress(f"warming up {engine}")
            worker.take_turn()
        progress("timing")
        for _ in range(options.rounds):
            for worker in workers.values():
                worker.take_turn()
        for worker in workers.values():  # All may wind down at once.
            worker.process.stdin.close()
        cells = {engine: worker.finish() for engine, worker in workers.items()}
        return cells | dict.fromkeys(_wrong_engines(workers), "wrong")
