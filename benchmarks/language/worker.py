"""Runs a language model on one engine. Each line of its input names a method, with arguments."""

import gc
import json
import os
import sys
import time

import numpy as np
import psutil

from benchmarks.language.engines import OnLlamaCpp, OnPaddle, english


def resident_megabytes() -> float:
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


class Service:
    def __init__(self, engine: str, weights: str, threads: int) -> None:
        self.text = english()
        if engine == "llama.cpp":
            self.engine = OnLlamaCpp(weights, threads)
        else:
            self.engine = OnPaddle(weights if engine == "sotjit" else None)
        self.unloaded = resident_megabytes()
        self.engine.load()

    def request(self, length: int, count: int, samples: bool = False, batch: int = 1) -> dict:
        """Generates tokens, and times the prompt (to the first token) and the decoding apart."""
        prompts = [self.text[row : row + length] for row in range(batch)]
        times = [time.perf_counter()]
        tokens = self.engine.generate(
            prompts, count, samples, lambda: times.append(time.perf_counter())
        )
        start, first, last = times[0], times[-count], times[-1]
        return {"prompt": first - start, "decode": last - first, "tokens": tokens}

    def memory(self) -> float:
        """The growth of the process's memory since before the model was loaded."""
        self.engine.drop_originals()
        self.request(18, 4)
        return resident_megabytes() - self.unloaded

    def perplexity(self, length: int) -> float:
        logits = self.engine.logits(self.text[:length]).astype("float64")
        right = logits[np.arange(length), self.text[1 : length + 1]]
        return float(np.exp(np.mean(np.logaddexp.reduce(logits, 1) - right)))


def main(engine: str, weights: str, threads: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(threads)])
    service = Service(engine, weights, int(threads))
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(service, method)(*arguments)), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
