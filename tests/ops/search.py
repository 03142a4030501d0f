"""Tries ever new seeds of the samples: `python -m ops.search MINUTES [OP ...]`, from `tests/`.

Each batch runs in a child process, as eager itself crashes or hangs on a few calls.
"""

import itertools
import mmap
import os
import random
import signal
import sys
import time
import traceback
import warnings

import paddle
from ops import trial
from ops.samples import SAMPLES

from sotjit.prims.lowerings.registry import COMPLEX_RULES, RULES

BATCH = 10


def try_batch(name, first):
    """Gives how many of the seeds failed."""
    in_eager, observe = mmap.mmap(-1, 1), trial.observe
    if (child := os.fork()) == 0:

        def noting(version, *call):
            in_eager[0] = version is trial.describing
            return observe(version, *call)

        trial.observe, failures = noting, 0
        signal.alarm(120)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        for seed in range(first, first + BATCH):
            try:
                trial.trial(name, seed, "native" if name in RULES | COMPLEX_RULES else "eager")
            except Exception as error:
                print(*traceback.format_exception_only(error), flush=True)
                failures += 1
        os._exit(failures)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code < 0:
        print(
            f"{name} crashed or hung in {'eager' if in_eager[0] else 'sotjit'} after seed {first}",
            flush=True,
        )
    return code if code >= 0 else 1 - in_eager[0]


def main(minutes, *names):
    os.environ.update(SOTJIT_STRICT="1", SOTJIT_SELF_CHECK="1")
    warnings.simplefilter("ignore")
    paddle.disable_signal_handler()
    end, failures, seeds = time.monotonic() + 60 * float(minutes), 0, 0
    chosen = names or list(SAMPLES)
    for name in itertools.cycle(random.sample(chosen, len(chosen))):
        if time.monotonic() > end:
            break
        failures, seeds = failures + try_batch(name, random.randrange(10**6)), seeds + BATCH
    print(f"{failures} of {seeds} seeds failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
