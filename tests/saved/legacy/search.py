"""Tries ever new old programs: `python -m saved.legacy.search MINUTES [OP ...]`, from `tests/`.

Each batch runs in a child process, as Paddle itself crashes on a few programs.
"""

import itertools
import mmap
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import paddle
from saved.legacy import trial
from saved.legacy.samples import SAMPLES

BATCH = 10
IN_PADDLE, COMPARED, REFUSED, FAILED, CRASHED = range(5)  # The places in the shared counts.


def try_batch(name, first, counts, backend="auto"):
    if (child := os.fork()) == 0:
        signal.alarm(300)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SOTJIT_CACHE_DIR"] = folder
            for seed in range(first, first + BATCH):
                try:
                    note = lambda is_on: counts.put(IN_PADDLE, is_on)
                    compared = trial.trial(name, seed, Path(folder), backend, note)
                    counts[COMPARED if compared else REFUSED] += 1
                except Exception as error:
                    print(name, seed, " ".join(repr(error).split())[:300], flush=True)
                    counts[FAILED] += 1
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        where = "Paddle" if counts[IN_PADDLE] else "sotjit"
        print(f"{name} crashed or hung in {where} after seed {first}", flush=True)
        counts[CRASHED if counts[IN_PADDLE] else FAILED] += 1


def new_counts():
    return np.frombuffer(mmap.mmap(-1, 8 * 5), "int64")


def main(minutes, *names):
    os.environ.update(SOTJIT_STRICT="1", SOTJIT_SELF_CHECK="1", SOTJIT_NUM_THREADS="1")
    warnings.simplefilter("ignore")
    paddle.disable_signal_handler()
    end, counts = time.monotonic() + 60 * float(minutes), new_counts()
    chosen = names or [*SAMPLES, *[trial.NETWORK] * 5]
    for name in itertools.cycle(random.sample(chosen, len(chosen))):
        if time.monotonic() > end:
            break
        try_batch(name, random.randrange(10**6), counts)
    print(
        f"{counts[COMPARED]} programs were compiled and equal, and {counts[FAILED]} failed. "
        f"Paddle refused {counts[REFUSED]}, and crashed on {counts[CRASHED]}."
    )
    return bool(counts[FAILED])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
