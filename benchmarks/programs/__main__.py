"""Time small programs from many fields with `step` decorated, beside Paddle eager and PyTorch.

A program in scripts/ has `batch(number)` and `step(*batch)`, and prints its steps' results when it
is run. Its twin in torch_scripts/ does the same work. The solvers have no twin, and need the
packages of tests/zoo/requirements.txt.
"""

import argparse
import importlib.util
import statistics
import sys
from pathlib import Path

import numpy as np

from benchmarks.harness import arguments, catalog, pages
from benchmarks.harness.measure import Cell, environment, figure, measure, run_script, speed_up
from benchmarks.programs.worker import COMPARED_STEPS

ENGINES = ("eager", "torch_eager", "torch_compile", "sotjit")
SCRIPTS = Path(__file__).with_name("scripts")
PROGRAMS = sorted(path.stem for path in SCRIPTS.with_name("torch_scripts").glob("*.py"))
# These were written after the compiler had been tuned on the others, and it was tuned on none.
HELD_OUT = "diffusion fcos forecast moco nerf pointnet rotate schnet tagger wgan".split()
PROGRAMS.sort(key=HELD_OUT.__contains__)
SOLVERS = {"deepxde_burgers": "deepxde", "ppsci_cavity": "ppsci"}  # With the package of each.
Results = dict[str, dict[str, Cell]]


def time_table(results: Results, engines: list[str]) -> str:
    rows, ratios = [], {name: speed_up(cells) for name, cells in results.items()}
    for name, cells in results.items():
        times = (figure(cells.get(engine), "step", 1e3, ".3g") for engine in engines)
        warm_up = figure(cells.get("sotjit"), "first_call", 1, ".1f")
        rows.append([name, *times, f"{ratios[name]:.2f}x" if ratios[name] else "", warm_up])
    for label, is_held_out in ("geometric mean", False), ("geometric mean, held out", True):
        found = [ratios[x] for x in ratios if x in PROGRAMS and (x in HELD_OUT) == is_held_out]
        if found and all(found):
            rows.append(
                [label, *[""] * len(engines), f"{statistics.geometric_mean(found):.2f}x", ""]
            )
    names = [catalog.ENGINES[engine] for engine in engines]
    return pages.table(["A step (ms)", *names, "Over the fastest other", "Warm-up (s)"], rows)


def memory_table(results: Results, engines: list[str], minimal: dict[str, Cell]) -> str:
    """`minimal` has eager's and sotjit's figures for next to no work."""
    rows = []
    for name, cells in results.items():
        peaks = (figure(cells.get(engine), "memory", 1, ".0f") for engine in engines)
        parts = cells.get("sotjit"), minimal.get("sotjit"), minimal.get("eager")
        known = [cell["memory"] for cell in parts if isinstance(cell, dict)]
        net = f"{known[0] - known[1] + known[2]:.0f}" if len(known) == len(parts) else ""
        rows.append([name, *peaks, net])
    names = [catalog.ENGINES[engine] for engine in engines]
    return pages.table(["Peak memory (MB)", *names, "sotjit, less its fixed share"], rows)


def warm_steps(options: argparse.Namespace) -> tuple[str, bool]:
    """The tables of time and memory, and whether sotjit ran each program correctly."""
    results = {}
    for name in options.programs:
        engines = [e for e in options.engines if name in PROGRAMS or catalog.is_paddles(e)]
        progress = lambda phase, name=name: print(f"{name}: {phase}", file=sys.stderr)
        results[name] = measure(name, engines, options, progress, "benchmarks.programs.worker")
    minimal = measure(catalog.MINIMAL, ["eager", "sotjit"], options, lambda _: None)
    tables = time_table(results, options.engines), memory_table(results, options.engines, minimal)
    return "\n\n".join(tables), not any(type(x.get("sotjit")) is str for x in results.values())


def follows(found: np.ndarray, expected: np.ndarray) -> bool:
    """Whether two runs start alike, and end close together beside the way that they have come."""
    starts_alike = np.allclose(found[:COMPARED_STEPS], expected[:COMPARED_STEPS], 2e-3, 1e-6)
    ours, eagers = (np.mean(results[-len(results) // 4 :]) for results in (found, expected))
    return bool(starts_alike and abs(ours - eagers) <= 0.05 * (np.ptp(expected) or abs(eagers)))


def whole_runs(options: argparse.Namespace) -> tuple[str, bool]:
    """The table of times from start to exit, and whether each run under `--auto` follows eager."""
    rows, gains = [], []
    variables = lambda caches: environment(options.threads, caches)
    for name in options.programs:
        script = [SCRIPTS / f"{name}.py", *([str(options.steps)] if options.steps else [])]
        eager, expected = run_script(script, variables)
        ours, found = run_script(["-m", "sotjit", "run", "--auto", *script], variables)
        gains += [eager / ours] if (is_right := follows(found, expected)) else []
        rows.append(
            [name, f"{eager:.1f}", f"{ours:.1f}", f"{gains[-1]:.2f}x" if is_right else "wrong"]
        )
    if all_right := len(gains) == len(rows):
        rows.append(["geometric mean", "", "", f"{statistics.geometric_mean(gains):.2f}x"])
    return pages.table(["A whole run (s)", "Paddle eager", "`--auto`", "Speed-up"], rows), all_right


def main() -> str | None:
    parser = argparse.ArgumentParser("python -m benchmarks.programs", description=__doc__)
    arguments.add_names(parser, "-e", "--engines", valid=ENGINES)
    arguments.add_names(parser, "-w", "--programs", valid=[*PROGRAMS, *SOLVERS])
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that has torch")
    parser.add_argument("--rounds", type=arguments.positive, default=5)
    parser.add_argument("--threads", type=arguments.positive, default=1)
    parser.add_argument("--steps", type=arguments.positive, help="the length of a whole run")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--whole", action="store_true", help="time start to exit, under --auto")
    either.add_argument("--update-docs", action="store_true", help="rewrite the tables in docs/")
    options = parser.parse_args()
    arguments.drop_torch_if_missing(options)
    for name, package in SOLVERS.items():
        if name in options.programs and not importlib.util.find_spec(package):
            print(f"{name} is left out, as {package} is not installed", file=sys.stderr)
            options.programs.remove(name)
    if not options.programs:
        return "no program is left to run"
    text, is_right = whole_runs(options) if options.whole else warm_steps(options)
    print(text)
    if options.update_docs:
        pages.write_section(pages.DOCS / "programs.md", "programs", text)
    return None if is_right else "sotjit failed or gave a wrong result"


if __name__ == "__main__":
    sys.exit(main())
