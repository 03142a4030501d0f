"""Tries ever new mixed programs: `python -m training.search MINUTES [FIRST SEED]`, from `tests/`.

Each batch runs in a child process, as eager itself crashes on a few programs.
"""

import collections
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
from training import mixed_programs

BATCH = 20
OUTCOMES = "equal", "equal up to eager's error", "no graph", "failed", "crashed in eager", "crashed"


def try_batch(first):
    """Gives the outcome of each seed, up to one that crashes."""
    outcomes, observe = mmap.mmap(-1, BATCH), mixed_programs.observe
    outcomes.write(b"\xff" * BATCH)
    if (child := os.fork()) == 0:

        def note(outcome):
            outcomes[seed - first] = OUTCOMES.index(outcome)

        def noting(source, jit):
            note("crashed in eager" if jit is mixed_programs.undecorated else "crashed")
            return observe(source, jit)

        mixed_programs.observe = noting
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        for seed in range(first, first + BATCH):
            signal.alarm(300)
            try:
                stats, has_ended = mixed_programs.trial(seed)
                note(OUTCOMES[not has_ended] if stats.graphs else "no graph")
            except Exception as error:
                print(*traceback.format_exception_only(error), flush=True)
                note("failed")
        os._exit(0)
    status, found = os.waitpid(child, 0)[1], [OUTCOMES[k] for k in outcomes[:] if k != 0xFF]
    if status:
        print(f"{found[-1]}: seed {first + len(found) - 1}", flush=True)
    return found


def main(minutes, first=None):
    os.environ.update(SOTJIT_STRICT="1", SOTJIT_SELF_CHECK="1")
    warnings.simplefilter("ignore")
    paddle.disable_signal_handler()
    end, counts = time.monotonic() + 60 * float(minutes), collections.Counter()
    for seed in itertools.count(int(first or random.randrange(10**9)), BATCH):
        if time.monotonic() > end:
            break
        counts.update(try_batch(seed))
    print(f"{counts.total()} programs: {dict(counts)}")
    return bool(counts["failed"] + counts["crashed"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
