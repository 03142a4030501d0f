"""Times the zoo's models beside eager and Paddle's SOT: `python -m benchmarks.zoo`.

It needs the packages of tests/zoo/requirements.txt. Each engine has a process of its own, with an
empty kernel cache, and times its warm calls in turn with eager's.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle

import sotjit
from benchmarks.harness import pages
from benchmarks.harness.measure import environment

ZOO = runpy.run_path(str(Path(__file__).parents[2] / "tests" / "zoo" / "models.py"))
ENGINES: dict[str, Callable[..., Any]] = {
    "sotjit": sotjit.symbolic_translate,
    "paddle_sot": lambda fn: paddle.jit.to_static(fn, full_graph=False),
}
NEEDS_GRADIENTS = ("sci_pinn",)  # Its forward pass calls paddle.grad.
ROUNDS = 9


def measure(name: str, engine: str) -> dict[str, float]:
    _, call = ZOO["ready"](name)
    inputs, compiled = ZOO["MODELS"][name]()[1:], ENGINES[engine](call)

    def seconds(fn: Callable[..., Any]) -> float:
        start = time.perf_counter()
        fn(*inputs)
        return time.perf_counter() - start

    with contextlib.nullcontext() if name in NEEDS_GRADIENTS else paddle.no_grad():
        seconds(call)
        first = seconds(compiled)
        counts = vars(sotjit.stats())
        eager, warm = zip(*((seconds(call), seconds(compiled)) for _ in range(ROUNDS)))
    return {"first": first, "ratio": statistics.median(eager) / statistics.median(warm), **counts}


def in_a_process(name: str, engine: str) -> dict[str, float] | None:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, "-m", "benchmarks.zoo", name, "--worker", engine, str(result)]
        subprocess.run(command, env=environment(1, Path(folder)), capture_output=True)
        return json.loads(result.read_text()) if result.exists() else None


def _speed_up(ratio: float) -> str:
    return f"{ratio:.1f}x" if ratio >= 0.1 else "under 0.1x"


def row(name: str) -> list[object]:
    ours, theirs = (in_a_process(name, engine) for engine in ENGINES)
    if ours is None:
        raise SystemExit(f"{name} failed under sotjit; `tox -e zoo` shows why")
    native = ours["native_ops"] / (ours["native_ops"] + ours["eager_ops"])
    cells = [name, ours["graphs"], ours["breaks"], f"{native:.0%}"]
    cells += [f"{run['first']:.1f} s" if run else "fails" for run in (ours, theirs)]
    cells += [_speed_up(run["ratio"]) if run else "fails" for run in (ours, theirs)]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the zoo's models.")
    parser.add_argument("models", nargs="*", default=list(ZOO["MODELS"]))
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--update-docs", action="store_true", help="rewrite the table in docs/")
    options = parser.parse_args()
    if unknown := set(options.models) - ZOO["MODELS"].keys():
        parser.error(f"no model named {unknown.pop()}; there are {', '.join(ZOO['MODELS'])}")
    if options.worker:
        engine, path = options.worker
        Path(path).write_text(json.dumps(measure(options.models[0], engine)))
        return
    timed = "First call", "First call, Paddle SOT", "Speed-up", "Speed-up, Paddle SOT"
    header = ["Model", "Graphs", "Breaks", "Native", *timed]
    print(table := pages.table(header, map(row, options.models)))
    if options.update_docs:
        pages.write_section(pages.DOCS / "models.md", "zoo", table)


if __name__ == "__main__":
    main()
