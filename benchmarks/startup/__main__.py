"""Times how long a job waits for sotjit: `python -m benchmarks.startup`.

Each job runs twice, in two processes: first with an empty disk cache, and then with the cache that
the first run left. A call's stall is its time minus that of an immediate repeat of the call. The
OCR jobs need the packages of tests/zoo/requirements.txt.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import pages
from benchmarks.harness.arguments import add_names
from benchmarks.harness.measure import environment

JOBS = ("layers_10", "layers_100", "unrolled_lstm", "ocr_mobile_det", "ocr_mobile_rec")


def in_a_process(job: str, checkout: Path, folder: Path) -> dict[str, float]:
    result, variables = folder / "result.json", environment(1, folder / "cache")
    variables["PYTHONPATH"] = os.pathsep.join([str(checkout), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, Path(__file__).with_name("worker.py"), job, result]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{job} failed:\n{done.stderr[-2000:]}")
    return json.loads(result.read_text())


def row(job: str, checkout: Path) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        runs = [in_a_process(job, checkout, Path(folder)) for _ in range(2)]
    name = job if checkout == pages.ROOT else f"{job}, in {checkout.name}"
    times = [f"{run[figure]:.2f} s" for run in runs for figure in ("first", "stall")]
    return [name, runs[0]["calls"], *times, " and ".join(str(run["translations"]) for run in runs)]


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.startup", description=__doc__.splitlines()[0]
    )
    add_names(parser, "-w", "--jobs", valid=JOBS)
    parser.add_argument("--beside", type=Path, help="a built checkout of another version")
    parser.add_argument("--update-docs", action="store_true", help="rewrite the table in docs/")
    options = parser.parse_args()
    timed = "First call", "All stalls", "First call, second process", "All stalls, second process"
    checkouts = [each.resolve() for each in (pages.ROOT, options.beside) if each]
    rows = [row(job, checkout) for job in options.jobs for checkout in checkouts]
    print(table := pages.table(["Job", "Calls", *timed, "Translations"], rows))
    if options.update_docs:
        pages.write_section(pages.DOCS / "start-up.md", "start-up", table)


if __name__ == "__main__":
    main()
