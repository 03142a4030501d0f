"""A worker process that times a program's `step` on one engine, as harness/worker.py does."""

import importlib
import itertools
import json
import sys
import time
from collections.abc import Callable

import numpy as np

from benchmarks.harness import catalog, worker

WARM_STEPS, ROUND_STEPS = 30, 10
COMPARED_STEPS = 2  # Training amplifies rounding, so only the start is compared.


def _compiler(engine: str) -> Callable[[Callable], Callable]:
    """Each engine imports only its own packages, as they count towards its memory."""
    if engine == "sotjit":
        return importlib.import_module("sotjit").symbolic_translate
    if engine == "torch_compile":
        return importlib.import_module("torch").compile
    return lambda step: step


def main() -> None:
    engine, name, result_file = sys.argv[1:]
    replies, numbers = worker.take_standard_output(), itertools.count()
    folder = "torch_scripts" if catalog.is_torch(engine) else "scripts"
    compiler = _compiler(engine)
    program = importlib.import_module(f"benchmarks.programs.{folder}.{name}")
    step = compiler(program.step)

    def run(count: int) -> tuple[float, list[float]]:
        batches = [program.batch(next(numbers)) for _ in range(count)]
        start = time.perf_counter()
        results = [float(step(*batch)) for batch in batches]
        return time.perf_counter() - start, results

    print("{}", file=replies)
    sys.stdin.readline()
    seconds, results = run(WARM_STEPS)
    if not np.isfinite(results).all():
        raise SystemExit(f"{name} gave {results}")
    print(json.dumps({"first_call": seconds}), file=replies)
    for _ in sys.stdin:
        seconds = run(ROUND_STEPS)[0] / ROUND_STEPS
        print(json.dumps({"step": seconds, "memory": worker.peak_megabytes()}), file=replies)
    np.savez(result_file, np.array(results[:COMPARED_STEPS]))


if __name__ == "__main__":
    main()
