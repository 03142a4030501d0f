"""Runs ordinary scripts with `python` and with `sotjit run --auto`, from start to exit.

Each run gets one thread, one core and an empty cache. The scripts know nothing of sotjit, and print
their results last. The libraries and `generation` need the packages of tests/zoo/requirements.txt.
"""

import argparse
import functools
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.auto import inlining
from benchmarks.harness import arguments, pages
from benchmarks.harness.measure import environment, run_script
from benchmarks.programs import __main__ as programs

FOLDER = Path(__file__).with_name("scripts")
# Each script, with the share of its full run that takes a few seconds.
LIBRARIES = {
    "detection": 0.03,
    "segmentation": 0.03,
    "science": 0.03,
    "deepxde_model": 0.03,
    "trainer": 0.03,
}
SCRIPTS = {"images": 0.04, "fit": 0.04, "generation": 0.02, "pinn": 0.04}
SHORT = {**LIBRARIES, **SCRIPTS, "pure_python": 1, "python_after_paddle": 1}
LOOPS = "beam crnn fno gnn lbfgs moe pinn ppo recommend unet3d".split()
TOLERANCE = 0.15  # Training amplifies rounding, as in eager itself. Tokens must be equal.

Command = Sequence[str | Path]  # A script and its arguments.
Check = Callable[[np.ndarray, np.ndarray], bool]  # Whether a run's results agree with eager's.


@dataclass(frozen=True)
class Comparison:
    """A script under `--auto` beside eager. The seconds are medians."""

    eager: float
    auto: float
    difference: float

    @property
    def speed_up(self) -> float:
        return self.eager / self.auto


Outcome = Comparison | str  # Or else "failed" or "wrong".
Report = tuple[str, list[Outcome]]  # A table, and all that went into it.


def difference(found: np.ndarray, expected: np.ndarray) -> float:
    return float(abs(found - expected).max() / (abs(expected).max() or 1))


def is_close(found: np.ndarray, expected: np.ndarray) -> bool:
    return difference(found, expected) <= (TOLERANCE if expected.dtype == float else 0)


def timed(command: Command, *runner: str) -> tuple[float, np.ndarray]:
    run = run_script([*runner, *command], functools.partial(environment, 1))
    side = "--auto" if runner else "eager"
    print(f"{Path(command[0]).stem}, {side}: {run[0]:.2f} s", file=sys.stderr)
    return run


def compare(
    original: Command, variants: Sequence[Command], agrees: Check, repeats: int
) -> list[Outcome]:
    """Runs `original` in eager and each variant under `--auto`. They take turns, against drift."""
    eager, runs, faults = [], [[] for _ in variants], {}
    for _ in range(repeats):
        seconds, expected = timed(original)
        eager.append(seconds)
        for index, variant in enumerate(variants):
            try:
                seconds, found = timed(variant, "-m", "sotjit", "run", "--auto")
            except SystemExit as failure:  # The other figures of a long job are still wanted.
                print(failure, file=sys.stderr)
                faults[index] = "failed"
                continue
            if found.shape == expected.shape and agrees(found, expected):
                runs[index].append((seconds, difference(found, expected)))
            else:
                print(f"{variant[0]} gave {found}, and not {expected}", file=sys.stderr)
                faults[index] = "wrong"

    def summary(good_runs: list[tuple[float, float]]) -> Comparison:
        auto, differences = zip(*good_runs)
        return Comparison(statistics.median(eager), statistics.median(auto), max(differences))

    return [faults.get(index) or summary(each) for index, each in enumerate(runs)]


def compare_script(name: str, share: float, repeats: int) -> Outcome:
    command = [FOLDER / f"{name}.py", str(share)]
    return compare(command, [command], is_close, repeats)[0]


def cells(outcome: Outcome, *formats: str) -> list[str]:
    """A table's cells, from formats such as `{0.eager:.1f}`."""
    if isinstance(outcome, str):
        return [outcome] * len(formats)
    return [each.format(outcome) for each in formats]


def mean_speed_up(outcomes: Sequence[Outcome]) -> float | None:
    """The geometric mean, or None if a run went wrong."""
    if any(isinstance(outcome, str) for outcome in outcomes):
        return None
    return statistics.geometric_mean(outcome.speed_up for outcome in outcomes)


def times(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else ""


def full_runs(names: list[str], options: argparse.Namespace) -> Report:
    outcomes = [compare_script(name, options.share, options.repeats or 1) for name in names]
    formats = "{0.eager:.1f} s", "{0.auto:.1f} s", "{0.speed_up:.2f}x", "{0.difference:.0e}"
    rows = [[name, *cells(outcome, *formats)] for name, outcome in zip(names, outcomes)]
    rows.append(["geometric mean", "", "", times(mean_speed_up(outcomes)), ""])
    return pages.table(["Script", "Eager", "`--auto`", "Speed-up", "Difference"], rows), outcomes


def short_runs(names: list[str], options: argparse.Namespace) -> Report:
    outcomes = [compare_script(x, SHORT[x] * options.share, options.repeats or 3) for x in names]
    rows = []
    for name, outcome in zip(names, outcomes):
        ratio = "" if isinstance(outcome, str) else times(1 / outcome.speed_up)
        rows.append([name, *cells(outcome, "{0.eager:.2f} s", "{0.auto:.2f} s"), ratio])
    return pages.table(["Short run", "Eager", "`--auto`", "Time over eager's"], rows), outcomes


def write_variants(name: str, forms: Iterable[str], folder: Path) -> list[Path]:
    return [inlining.write_variant(programs.SCRIPTS / f"{name}.py", x, folder) for x in forms]


def loops(names: list[str], options: argparse.Namespace) -> Report:
    steps, grid = [str(options.steps)] if options.steps else [], []
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            variants = write_variants(name, options.forms, Path(folder))
            commands = [[path, *steps] for path in (programs.SCRIPTS / f"{name}.py", *variants)]
            grid.append(compare(commands[0], commands, programs.follows, options.repeats or 1))
    rows = []
    for name, outcomes in zip(names, grid):
        speed_ups = (cells(outcome, "{0.speed_up:.2f}x")[0] for outcome in outcomes)
        rows.append([name, *cells(outcomes[0], "{0.eager:.1f} s"), *speed_ups])
    original, *inline = means = [mean_speed_up(column) for column in zip(*grid)]
    shares = (f"{mean / original:.2f}" if mean and original else "" for mean in inline)
    rows.append(["geometric mean", "", *map(times, means)])
    rows.append(["share of the original's", "", "", *shares])
    header = ["Speed-up", "Eager", "Original", *(f"Inline, {form}" for form in options.forms)]
    return pages.table(header, rows), [outcome for outcomes in grid for outcome in outcomes]


# Each part's scripts and how it measures them. Its name is also its section of docs/scripts.md.
PARTS = {
    "libraries": (LIBRARIES, full_runs),
    "scripts": (SCRIPTS, full_runs),
    "loops": (LOOPS, loops),
    "short": (SHORT, short_runs),
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.auto", description=__doc__)
    add = parser.add_argument
    arguments.add_names(parser, "-p", "--parts", valid=PARTS)
    arguments.add_names(parser, "-w", "--scripts", valid=dict.fromkeys([*SHORT, *LOOPS]))
    arguments.add_names(parser, "--forms", valid=inlining.FORMS)
    add("--repeats", type=arguments.positive, help="runs of each side (1; for `short`, 3)")
    add("--share", type=float, default=1, help="for a trial: scales the runs, except in `loops`")
    add("--steps", type=arguments.positive, help="for a trial: the length of a run in `loops`")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--write-loops", type=Path, metavar="FOLDER", help="only write the inline variants")
    either("--update-docs", action="store_true", help="rewrite the tables in docs/scripts.md")
    options = parser.parse_args()
    if not options.share > 0:
        parser.error("--share must be above 0")
    if options.update_docs and (options.share != 1 or options.steps):
        parser.error("--update-docs is for full runs, without --share or --steps")
    return options


def main() -> str | None:
    options, outcomes = parse_options(), []
    chosen = lambda names: [name for name in names if name in options.scripts]
    if options.write_loops:
        options.write_loops.mkdir(parents=True, exist_ok=True)
        for name in chosen(LOOPS):
            print(*write_variants(name, options.forms, options.write_loops), sep="\n")
        return None if chosen(LOOPS) else "none of these scripts is in `loops`"
    if hasattr(os, "sched_setaffinity"):  # The runs inherit it, so compiling gets no free core.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for part in options.parts:
        names, measure = PARTS[part]
        if chosen(names):
            table, found = measure(chosen(names), options)
            print(table, end="\n\n", flush=True)
            outcomes += found
            if options.update_docs:
                pages.write_section(pages.DOCS / "scripts.md", part, table)
    if not outcomes:
        return "none of these scripts is in these parts"
    return None if mean_speed_up(outcomes) else "sotjit failed or gave a wrong result"


if __name__ == "__main__":
    sys.exit(main())
