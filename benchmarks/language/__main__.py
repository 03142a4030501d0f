"""Generate text with SmolLM2-135M in each format of weights, beside llama.cpp and Paddle eager."""

import argparse
import collections
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import arguments, pages
from benchmarks.harness.measure import environment
from benchmarks.language.engines import GGUF_TYPES

ENGINES = {"eager": "Paddle eager", "llama.cpp": "llama.cpp", "sotjit": "sotjit"}
TOKENS, LONG_PROMPT = 24, 1000
SPEEDS = {"prompt": "Prompt", "decode": "Decoding", "long": "After 1,000 tokens", "top_p": "Top-p"}
Ask = Callable[..., Any]  # Calls a method of the worker's `Service`.
Figures = dict[str, float]


@contextlib.contextmanager
def started(engine: str, weights: str, threads: int) -> Iterator[Ask]:
    command = [sys.executable, "-m", "benchmarks.language.worker", engine, weights, str(threads)]
    with (
        tempfile.TemporaryDirectory() as folder,
        (log := Path(folder, "log")).open("w") as errors,
        subprocess.Popen(
            command,
            cwd=pages.ROOT,
            env=environment(threads, Path(folder, "cache")),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            bufsize=0,
        ) as worker,
    ):

        def ask(*call: object) -> Any:
            worker.stdin.write(f"{json.dumps(call)}\n".encode())
            if line := worker.stdout.readline():
                return json.loads(line)
            raise SystemExit(f"{engine} failed:\n{log.read_text()[-2000:]}")

        yield ask


def warm_up(engine: str, ask: Ask) -> Figures:
    first = ask("request", 16, TOKENS)
    ask("request", 20, 4)
    figures = {"first": first["prompt"] + first["decode"], "memory": ask("memory")}
    for length in (21, 22) if engine != "llama.cpp" else ():
        ask("request", length, 4, True)
    return figures


def one_round(engine: str, ask: Ask, turn: int) -> Iterator[tuple[str, float]]:
    """Yields each figure's name and tokens a second, at lengths that no earlier round had."""
    length = 64 + 32 * turn
    seconds = ask("request", length, TOKENS + 1)
    yield "prompt", length / seconds["prompt"]
    yield "decode", TOKENS / seconds["decode"]
    if engine != "llama.cpp":
        yield "top_p", TOKENS / ask("request", length + 1, TOKENS + 1, True)["decode"]
    if engine != "eager":  # It would take a minute.
        yield "long", TOKENS / ask("request", LONG_PROMPT + 30 * turn, TOKENS + 1)["decode"]


def check_tokens(eager: Ask, ours: Ask) -> None:
    for samples, batch in ((False, 1), (True, 1), (False, 4), (True, 4)):
        want, got = (ask("request", 12, 16, samples, batch)["tokens"] for ask in (eager, ours))
        if got != want:
            raise SystemExit(f"sotjit's tokens {got} are not eager's {want}")


def measure(weights: str, engines: list[str], options: argparse.Namespace) -> dict[str, Figures]:
    """Times one weight format. The engines take turns, so the machine's drift affects all."""
    with contextlib.ExitStack() as stack:
        workers, results, speeds = {}, {}, collections.defaultdict(list)
        for engine in engines:
            workers[engine] = stack.enter_context(started(engine, weights, options.threads))
            results[engine] = warm_up(engine, workers[engine])
        for turn in range(options.rounds):
            for engine, ask in workers.items():
                for name, speed in one_round(engine, ask, turn):
                    speeds[engine, name].append(speed)
        for (engine, name), each in speeds.items():
            results[engine][name] = statistics.median(each)
        for engine, ask in workers.items():
            results[engine]["perplexity"] = ask("perplexity", 256)
        if {"eager", "sotjit"} <= workers.keys():
            check_tokens(workers["eager"], workers["sotjit"])
    return results


def table(results: dict[str, dict[str, Figures]]) -> str:
    rows = [
        [
            weights,
            ENGINES[engine],
            *(f"{figures[name]:.1f}" if name in figures else "" for name in SPEEDS),
            f"{figures['first']:.1f}",
            f"{figures['memory']:.0f}",
            f"{figures['perplexity']:.2f}",
        ]
        for weights, engines in results.items()
        for engine, figures in engines.items()
    ]
    others = "First request (s)", "Memory (MB)", "Perplexity"
    return pages.table(["Weights", "Engine", *SPEEDS.values(), *others], rows, labels=2)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.language", description=__doc__)
    arguments.add_names(parser, "-e", "--engines", valid=ENGINES)
    arguments.add_names(parser, "-w", "--weights", valid=GGUF_TYPES)
    parser.add_argument("--threads", type=int, choices=(1, 2), default=1)
    parser.add_argument("--rounds", type=int, choices=range(1, 8), default=3)
    parser.add_argument("--update-docs", action="store_true", help="rewrite the table in docs/")
    options = parser.parse_args()
    results = {}
    for weights in options.weights:
        engines = [each for each in options.engines if each != "eager" or weights == "fp32"]
        results[weights] = measure(weights, engines, options)
    print(text := table(results))
    if options.update_docs:
        section = "one thread" if options.threads == 1 else "two threads"
        pages.write_section(pages.DOCS / "language-models.md", section, text)


if __name__ == "__main__":
    main()
