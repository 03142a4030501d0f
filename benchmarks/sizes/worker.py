"""The worker process of `benchmarks.sizes`: one engine, which meets each size twice in a row."""

import itertools
import json
import random
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import paddle
from paddle.vision import models

import sotjit
from benchmarks.harness.measure import agrees
from benchmarks.sizes.timings import CHECKED, WARM_UP, WIDTHS, Timings
from benchmarks.workloads import paddle_workloads, sotjit_worker
from sotjit.graph.ir import leaves

ENGINES = {"eager": lambda function: function, **sotjit_worker.ENGINES}

Arguments = Iterator[tuple[object, ...]]  # Of one call after another, each at another size.
Workload = tuple[Callable[..., object], Arguments]


def mobilenet_widths(count: int) -> Workload:
    """MobileNet on images of height 64 and of random widths, as a text recogniser gets them."""
    model = models.mobilenet_v3_small()
    model.eval()
    widths = random.Random(0).sample(WIDTHS, count)
    return model, ((paddle.randn([1, 3, 64, width]),) for width in widths)


def decode_lengths(count: int) -> Workload:
    """The model of `decode`, with a cache that is one token longer each time."""
    next_token, token, prompt = paddle_workloads.decoder()

    def arguments() -> Arguments:
        caches = prompt
        for _ in range(count):
            yield token, caches
            row = paddle.randn([1, 4, 1, 64])
            caches = [tuple(paddle.concat([half, row], 2) for half in cache) for cache in caches]

    return next_token, arguments()


def seconds(function: Callable[..., object], args: tuple[object, ...]) -> float:
    """The CPU time of one call, including freeing its result. Other processes add nothing."""
    start = time.process_time()
    function(*args)
    return time.process_time() - start


def check(
    compiled: Callable[..., object], plain: Callable[..., object], arguments: Arguments
) -> None:
    for args in arguments:
        got, want = ([x.numpy() for x in leaves(fn(*args))] for fn in (compiled, plain))
        if not all(agrees([ours], [eagers]) for ours, eagers in zip(got, want, strict=True)):
            raise SystemExit("The result differs from eager's.")


@paddle.no_grad()
def measure(engine: str, make: Callable[[int], Workload], count: int) -> Timings:
    plain, arguments = make(WARM_UP + count + CHECKED)
    compiled = ENGINES[engine](plain)
    for _ in range(WARM_UP):
        compiled(*next(arguments))
    before = sotjit.stats().translations
    timed = itertools.islice(arguments, count)
    new, repeated = zip(*((seconds(compiled, args), seconds(compiled, args)) for args in timed))
    timings = Timings(list(new), list(repeated), sotjit.stats().translations - before)
    # Afterwards, as eager calls between the pairs would empty the CPU's caches for the new size.
    check(compiled, plain, arguments)
    return timings


if __name__ == "__main__":
    engine, workload, count, result = sys.argv[1:]
    paddle.seed(0)
    Path(result).write_text(json.dumps(measure(engine, globals()[workload], int(count))))
