"""One engine on one workload, in a process of its own that takes its turns from standard input."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from types import ModuleType

import numpy as np

ROUND_SECONDS = 0.1


def _peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def serve(engines: dict[str, Callable], workloads: ModuleType) -> None:
    """Answer each line of input: first with the cost of warming up, then with a step's time."""
    engine, workload, result_file = sys.argv[1:]
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Libraries print to standard output too.
    imports = _peak_megabytes()
    step = getattr(workloads, workload)(engines[engine])
    print("{}", file=replies)

    sys.stdin.readline()
    start = time.perf_counter()
    step()
    step()  # An engine may compile again once it has seen a size change.
    first_call = time.perf_counter() - start
    print(json.dumps({"first_call": first_call}), file=replies)

    for _ in sys.stdin:
        steps, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < ROUND_SECONDS:
            step()
            steps += 1
        reply = {"step": elapsed / steps, "memory": _peak_megabytes() - imports}
        print(json.dumps(reply), file=replies)

    result = step()
    tensors = result if isinstance(result, list) else [result]
    np.savez(result_file, *(tensor.detach().numpy() for tensor in tensors))
