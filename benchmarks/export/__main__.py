"""Time the first answer of a fresh process: an export, ONNX Runtime, and the JIT with a warm cache.

It runs on one thread, and needs the packages of the tox environment `ocr`.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import arguments, pages
from benchmarks.harness.measure import environment
from benchmarks.ocr import models

ENGINES = {"onnxruntime": "ONNX Runtime", "jit": "JIT", "export": "Export"}
MODELS = "PP-OCRv4_det", "PP-OCRv4_rec"
_SIZES = 8


class Start(NamedTuple):
    seconds: float
    megabytes: float
    worker: subprocess.Popen


def start(engine: str, path: Path, folder: Path) -> Start:
    command = [sys.executable, "-W", "ignore", Path(__file__).with_name("worker.py")]
    began = time.perf_counter()
    worker = subprocess.Popen(
        [*command, engine, path, folder],
        env=environment(1, folder / "cache"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    )
    if not (line := worker.stdout.readline()):
        raise SystemExit(f"{engine} failed")
    return Start(time.perf_counter() - began, float(line), worker)


def call(worker: subprocess.Popen, number: int) -> float:
    worker.stdin.write(b"%d\n" % number)
    return float(worker.stdout.readline())


def rows(name: str, folder: Path, rounds: int) -> list[list[str]]:
    """Engines take turns, and each figure is the best of the rounds."""
    paths = dict(onnxruntime=models.onnx_of(name), jit=models.program_of(name))
    paths["export"] = folder / "exported"
    command = [sys.executable, "-m", "sotjit", "export", paths["jit"], "-o", paths["export"]]
    subprocess.run(command, env=environment(1, folder / "cache"), check=True, stdout=sys.stderr)
    for k, image in enumerate(itertools.islice(models.images(models.MODELS[name].sizes), _SIZES)):
        np.save(folder / f"{k}.npy", image)
    starts, calls = ({engine: [] for engine in ENGINES} for _ in range(2))
    for _ in range(rounds):
        for engine in ENGINES:
            starts[engine].append(start(engine, paths[engine], folder))
        for number, engine in itertools.product([*range(_SIZES)] * 2, ENGINES):
            calls[engine].append(call(starts[engine][-1].worker, number))
        for engine in ENGINES:
            starts[engine][-1].worker.communicate()
    expected, *others = (np.load(folder / f"{engine}.npy") for engine in ENGINES)
    if any(np.linalg.norm(x - expected) > 0.01 * np.linalg.norm(expected) for x in others):
        raise SystemExit(f"the engines disagree on {name}")
    return [
        [
            name,
            ENGINES[engine],
            f"{min(x.seconds for x in starts[engine]) * 1e3:,.0f}",
            f"{min(x.megabytes for x in starts[engine]):.0f}",
            f"{np.reshape(calls[engine], (-1, _SIZES)).min(0).mean() * 1e3:.1f}",
        ]
        for engine in ENGINES
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.export", description=__doc__)
    arguments.add_names(parser, "-m", "--models", valid=MODELS)
    parser.add_argument("--rounds", type=arguments.positive, default=5)
    parser.add_argument("--update-docs", action="store_true", help="rewrite the table in docs/")
    options, found = parser.parse_args(), []
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            found += rows(name, Path(folder), options.rounds)
    header = "Model", "Engine", "First answer (ms)", "Peak memory (MB)", "Warm call (ms)"
    print(table := pages.table(header, found, labels=2))
    if options.update_docs:
        pages.write_section(pages.DOCS / "deployment.md", "first-answer", table)


if __name__ == "__main__":
    main()
