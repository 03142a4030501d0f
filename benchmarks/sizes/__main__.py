"""Time a call at a size that was never seen against the same call made again at once."""

import argparse

from benchmarks.harness import arguments, catalog, pages
from benchmarks.sizes.timings import CHECKED, ENGINES, WARM_UP, WIDTHS, WORKLOADS, figures, measure


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sizes", description=__doc__)
    arguments.add_names(parser, "-e", "--engines", valid=ENGINES)
    arguments.add_names(parser, "-w", "--workloads", valid=WORKLOADS)
    parser.add_argument("--sizes", type=arguments.positive, default=200, help="how many to time")
    parser.add_argument("--update-docs", action="store_true", help="rewrite the table in docs/")
    options = parser.parse_args()
    if options.sizes > (most := len(WIDTHS) - WARM_UP - CHECKED):
        parser.error(f"--sizes is at most {most}")

    header = ["Workload", "Engine", "New (ms)", "Repeated (ms)"]
    header += ["Ratio, median", "Ratio of the totals", "Translations"]
    rows = [
        [workload, catalog.ENGINES[engine], *figures(measure(workload, engine, options.sizes))]
        for workload in options.workloads
        for engine in options.engines
    ]
    table = pages.table(header, rows, labels=2)
    print(table)
    if options.update_docs:
        pages.write_section(pages.DOCS / "performance.md", "new sizes", table)


if __name__ == "__main__":
    main()
