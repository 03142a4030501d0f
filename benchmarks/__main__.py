"""Time sotjit beside Paddle eager, Paddle's SOT, Paddle Inference, PyTorch and torch.compile."""

import argparse
import functools
import json
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import arguments, catalog, pages
from benchmarks.harness.measure import measure
from benchmarks.workloads import report


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    arguments.add_names(parser, "-e", "--engines", valid=catalog.ENGINES)
    arguments.add_names(parser, "-w", "--workloads", valid=catalog.REFERENCE + catalog.OTHER)
    parser.add_argument("--threads", type=arguments.positive, default=1)
    parser.add_argument(
        "--rounds", type=arguments.positive, default=5, help="timed turns of each engine"
    )
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that has torch")
    parser.add_argument("--json", type=Path, help="write the measurements to this file")
    parser.add_argument("--chart", type=Path, help="write the SVG chart to this file")
    parser.add_argument(
        "--update-docs", action="store_true", help="rewrite the tables and the chart in docs/"
    )
    return parser.parse_args()


def main() -> str | None:
    options, start = parse_options(), time.monotonic()
    arguments.drop_torch_if_missing(options)

    plan = dict.fromkeys(options.workloads, options.engines)
    plan[catalog.MINIMAL] = [
        *dict.fromkeys([*map(catalog.eager_of, options.engines), *options.engines])
    ]

    def progress(workload: str, phase: str) -> None:
        count = f"{list(plan).index(workload) + 1}/{len(plan)}"
        print(f"[{count} {time.monotonic() - start:3.0f} s] {workload}: {phase}", file=sys.stderr)

    results = {}
    for workload, engines in plan.items():
        report_phase = functools.partial(progress, workload)
        results[workload] = measure(workload, engines, options, report_phase)
        report_phase(report.one_line(results[workload]))
    ours = [cell for row in results.values() for e, cell in row.items() if catalog.is_ours(e)]
    minimal = results.pop(catalog.MINIMAL)
    # The workers' peak memory would start from this process's, so Paddle stays out of it.
    command = [
        sys.executable,
        "-m",
        "benchmarks.workloads.peak",
        *(w for w in results if w in catalog.HEAVY),
    ]
    machine = json.loads(subprocess.check_output(command, cwd=pages.ROOT).splitlines()[-1])
    tables = report.markdown(results, minimal, machine, options.threads)
    chart = report.chart(results)
    print(tables)
    if options.json:
        data = {"machine": machine, "results": results, "minimal": minimal}
        options.json.write_text(json.dumps(data, indent=1))
    if options.chart:
        options.chart.write_text(chart)
    if options.update_docs:
        pages.write_section(pages.DOCS / "performance.md", "results", tables)
        (pages.DOCS / "benchmark.svg").write_text(chart)
    return "sotjit failed or gave a wrong result" if str in map(type, ours) else None


if __name__ == "__main__":
    sys.exit(main())
