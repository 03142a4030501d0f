"""Time whole training steps, with the optimizer, beside Paddle eager, PyTorch and JAX."""

import argparse
import statistics
import sys

from benchmarks.harness import arguments, catalog, pages
from benchmarks.harness.measure import Cell, figure, measure, speed_up

ENGINES = ("eager", "torch_eager", "torch_compile", "jax", "sotjit")
NAMES = catalog.ENGINES | {"jax": "JAX"}


def tables(results: dict[str, dict[str, Cell]], engines: list[str]) -> str:
    rows, ratios = [], []
    for workload, cells in results.items():
        ratio = speed_up(cells)
        ratios += [ratio] if ratio and workload in catalog.STEPS else []
        figures = (figure(cells.get(engine), "step", 1e3, ".4g") for engine in engines)
        rows.append([workload, *figures, f"{ratio:.2f}x" if ratio else ""])
    if ratios:
        mean = f"{statistics.geometric_mean(ratios):.2f}x"
        rows.append(["geometric mean, without `minilm_step`", *[""] * len(engines), mean])
    memory = [
        [workload, *(figure(cells.get(engine), "memory", 1, ".0f") for engine in engines)]
        for workload, cells in results.items()
    ]
    names = [NAMES[engine] for engine in engines]
    times_table = pages.table(["A step (ms)", *names, "Over the fastest other"], rows)
    return f"{times_table}\n\n{pages.table(['Peak memory (MB)', *names], memory)}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
    arguments.add_names(parser, "-e", "--engines", valid=ENGINES)
    arguments.add_names(parser, "-w", "--workloads", valid=(*catalog.STEPS, "minilm_step"))
    parser.add_argument("--torch-python", default=sys.executable, help="has torch, jax and optax")
    parser.add_argument("--rounds", type=arguments.positive, default=9)
    parser.add_argument("--threads", type=arguments.positive, default=1)
    parser.add_argument("--update-docs", action="store_true", help="rewrite the tables in docs/")
    options = parser.parse_args()
    results = {
        workload: measure(workload, options.engines, options, lambda _: None)
        for workload in options.workloads
    }
    print(text := tables(results, options.engines))
    if options.update_docs:
        pages.write_section(pages.DOCS / "training.md", "steps", text)


if __name__ == "__main__":
    main()
