"""Time sotjit beside Paddle eager, Paddle's SOT, Paddle Inference, PyTorch and torch.compile."""

import argparse
import functools
import json
import subprocess
import sys
import time
from collections.abc import Collection
from pathlib import Path

from benchmarks import catalog, report
from benchmarks.measure import ROOT, measure

DOCS = ROOT / "docs"
BEGIN, END = "<!-- results -->\n", "<!-- end of results -->\n"


def names(valid: Collection[str], text: str) -> list[str]:
    if unknown := [name for name in text.split(",") if name not in valid]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(valid)}")
    return text.split(",")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is none of 1, 2, 3...")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    for flags, valid in (
        (("-e", "--engines"), tuple(catalog.ENGINES)),
        (("-w", "--workloads"), catalog.REFERENCE + catalog.OTHER),
    ):
        kind, text = functools.partial(names, valid), f"comma-separated, of: {', '.join(valid)}"
        parser.add_argument(*flags, type=kind, default=valid, help=text)
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument("--rounds", type=positive, default=5, help="timed turns of each engine")
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that has torch")
    parser.add_argument("--json", type=Path, help="write the measurements to this file")
    parser.add_argument("--chart", type=Path, help="write the SVG chart to this file")
    parser.add_argument(
        "--update-docs", action="store_true", help="rewrite the tables and the chart in docs/"
    )
    return parser.parse_args()


def has_torch(python: str) -> bool:
    probe = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"
    try:
        return subprocess.run([python, "-c", probe]).returncode == 0
    except OSError:
        return False


def update_docs(tables: str, chart: str) -> None:
    page = DOCS / "performance.md"
    before, _, rest = page.read_text().partition(BEGIN)
    page.write_text(before + BEGIN + tables + END + rest.partition(END)[2])
    (DOCS / "benchmark.svg").write_text(chart)


def main() -> str | None:
    options, start = parse_options(), time.monotonic()
    if any(map(catalog.is_torch, options.engines)) and not has_torch(options.torch_python):
        print(f"{options.torch_python} has no torch; see --torch-python", file=sys.stderr)
        options.engines = [engine for engine in options.engines if not catalog.is_torch(engine)]

    def progress(workload: str, phase: str) -> None:
        count = f"{options.workloads.index(workload) + 1}/{len(options.workloads)}"
        print(f"[{count} {time.monotonic() - start:3.0f} s] {workload}: {phase}", file=sys.stderr)

    results = {}
    for workload in options.workloads:
        results[workload] = measure(workload, options, functools.partial(progress, workload))
        progress(workload, report.one_line(results[workload]))
    # The workers' peak memory would start from this process's, so Paddle stays out of it.
    command = [sys.executable, "-m", "benchmarks.peak", *(w for w in results if w in catalog.HEAVY)]
    machine = json.loads(subprocess.check_output(command, cwd=ROOT).splitlines()[-1])
    tables, chart = report.markdown(results, machine, options.threads), report.chart(results)
    print(tables)
    if options.json:
        options.json.write_text(json.dumps({"machine": machine, "results": results}, indent=1))
    if options.chart:
        options.chart.write_text(chart)
    if options.update_docs:
        update_docs(tables, chart)
    ours = (cell for row in results.values() for e, cell in row.items() if e.startswith("sotjit"))
    return "sotjit failed or gave a wrong result" if str in map(type, ours) else None


if __name__ == "__main__":
    sys.exit(main())
