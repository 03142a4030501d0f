"""Times some workloads in each precision, and measures their error and what training saves."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import paddle

import sotjit
from benchmarks.harness import arguments, pages
from benchmarks.workloads import paddle_workloads
from sotjit.paddle_compat.autograd import bridge

WORKLOADS = ("gelu_norm", "encoder_infer", "encoder_train", "resnet18_train")
MODES = ("fp32", "fp16", "bf16")
ROUNDS = 15


def first_step(step: Callable[[], Any]) -> tuple[paddle.Tensor, str]:
    """Runs a step. Returns its results as one vector, and the size of its residuals as text."""
    saved, attach = [], bridge.attach

    def measuring(bridges: Sequence[bridge.Bridge], tensors: list[Any], symbols: Any) -> Any:
        blocks = tensors[max(bridge.result for bridge in bridges) + 1 :]
        saved.extend(int(x.size) * x.element_size() for x in blocks)
        return attach(bridges, tensors, symbols)

    step()
    with mock.patch.object(bridge, "attach", measuring):
        results = paddle.concat([x.flatten() for x in paddle.utils.flatten(step())])
    return results, f"{sum(saved) / 2**20:.1f} MiB" if saved else ""


def row(workload: str) -> list[str]:
    steps, times = [], [[] for _ in MODES]
    for mode in MODES:
        paddle.seed(0)
        jit = functools.partial(sotjit.symbolic_translate, precision=mode)
        steps.append(getattr(paddle_workloads, workload)(jit))
    (exact, *halves), saved = zip(*map(first_step, steps))
    for _ in range(ROUNDS):
        for step, each in zip(steps, times):
            start = time.perf_counter()
            step()
            each.append(time.perf_counter() - start)
    errors = [f"{float((half - exact).norm() / exact.norm()):.0e}" for half in halves]
    medians = [f"{statistics.median(each) * 1e3:.1f} ms" for each in times]
    return [workload, *medians, *saved[:2], *errors]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.precision", description=__doc__)
    arguments.add_names(parser, "-w", "--workloads", valid=WORKLOADS)
    parser.add_argument("--update-docs", action="store_true", help="rewrite the table in docs/")
    options = parser.parse_args()
    sotjit.set_num_threads(1)
    header = ["Workload", *MODES, "Saved for backward, fp32", "fp16", "Error, fp16", "Error, bf16"]
    print(table := pages.table(header, map(row, options.workloads)))
    if options.update_docs:
        pages.write_section(pages.DOCS / "precision.md", "precision", table)


if __name__ == "__main__":
    main()
