"""Runs ordinary scripts with `python` and with `sotjit run --auto`, from start to exit.

The scripts in benchmarks/auto/scripts/ know nothing of sotjit, and print their results last. Two of
them need the packages of tests/zoo/requirements.txt.
"""

import argparse
import os
import statistics
from pathlib import Path

import numpy as np

from benchmarks.harness import arguments, pages
from benchmarks.harness.measure import run_script

# The share of a full run that takes a few seconds.
SHORT = {"images": 0.04, "fit": 0.04, "trainer": 0.03, "generation": 0.02, "pinn": 0.04}
TOLERANCE = 0.15  # Training amplifies rounding, as in eager itself. Tokens must be equal.


def timed(script: str, share: float, *runner: str) -> tuple[float, np.ndarray]:
    """Runs a script with the default thread count. Returns its seconds and printed results."""
    command = [*runner, Path(__file__).with_name("scripts") / f"{script}.py", str(share)]
    variables = lambda cache: os.environ | {"SOTJIT_CACHE_DIR": str(cache), "SOTJIT_STRICT": "1"}
    return run_script(command, variables)


def compare(script: str, share: float) -> tuple[float, float, float]:
    """Returns a script's seconds in eager and under `--auto`, and the relative difference."""
    eager, expected = timed(script, share)
    ours, found = timed(script, share, "-m", "sotjit", "run", "--auto")
    difference = float(abs(found - expected).max() / (abs(expected).max() or 1))
    if not difference <= (TOLERANCE if expected.dtype == float else 0):
        raise SystemExit(f"{script} gave {found}, and not {expected}")
    return eager, ours, difference


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.auto", description=__doc__)
    arguments.add_names(parser, "-w", "--scripts", valid=SHORT)
    parser.add_argument("--update-docs", action="store_true", help="rewrite the table in docs/")
    options = parser.parse_args()
    rows, gains = [], []
    for script in options.scripts:
        eager, ours, difference = compare(script, 1)
        short = [compare(script, SHORT[script]) for _ in range(3)]
        plain, auto, _ = map(statistics.median, zip(*short))
        gains.append(eager / ours)
        long = f"{eager:.1f} s", f"{ours:.1f} s", f"{eager / ours:.2f}x", f"{difference:.0e}"
        rows.append([script, *long, f"{plain:.1f} s", f"{auto:.1f} s"])
    rows.append(["geometric mean", "", "", f"{statistics.geometric_mean(gains):.2f}x", "", "", ""])
    header = ["Script", "Eager", "`--auto`", "Speed-up", "Difference"]
    print(table := pages.table([*header, "Short, eager", "Short, `--auto`"], rows))
    if options.update_docs:
        pages.write_section(pages.DOCS / "scripts.md", "scripts", table)


if __name__ == "__main__":
    main()
