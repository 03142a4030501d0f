"""One rank, which times programs' steps in eager and compiled, and writes `times.json`."""

import functools
import json
import runpy
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import paddle
from paddle import distributed

import sotjit

SCRIPTS = Path(__file__).parents[1] / "programs" / "scripts"
WARM_STEPS, ROUNDS, ROUND_STEPS = 30, 7, 10


def step_times(name: str, wrap: Callable[[Callable], Callable]) -> Iterator[float]:
    """Yield the median seconds of a step, for one round after another."""
    program = runpy.run_path(str(SCRIPTS / f"{name}.py"))["step"].__globals__
    if distributed.get_world_size() > 1:
        program["model"] = paddle.DataParallel(program["model"])
    step, count = wrap(program["step"]), WARM_STEPS
    while True:
        yield statistics.median(seconds(step, *program["batch"](n)) for n in range(count))
        count = ROUND_STEPS


def exchange_times(name: str) -> Iterator[float]:
    """The same for one `all_reduce` of as many numbers as the model has weights."""
    weights = runpy.run_path(str(SCRIPTS / f"{name}.py"))["model"].parameters()
    flat = paddle.zeros([sum(x.size for x in weights if not x.stop_gradient)])
    exchange = functools.partial(distributed.all_reduce, flat)
    while True:
        yield statistics.median(seconds(exchange) for _ in range(ROUND_STEPS))


def seconds(function: Callable, *args: object) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def main() -> None:
    results, is_parallel = {}, distributed.get_world_size() > 1
    if is_parallel:
        distributed.init_parallel_env()
    for name in sys.argv[1:]:
        series = {
            "eager": step_times(name, lambda step: step),
            "sotjit": step_times(name, sotjit.symbolic_translate),
        } | ({"exchange": exchange_times(name)} if is_parallel else {})
        _, *rounds = ([*map(next, series.values())] for _ in range(1 + ROUNDS))
        results[name] = dict(zip(series, map(min, zip(*rounds))))
    if distributed.get_rank() == 0:
        Path("times.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
