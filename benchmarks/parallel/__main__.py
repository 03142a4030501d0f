"""Time training steps in one process, and under DataParallel on two ranks of one thread each."""

import argparse
import json
import os
import tempfile
from pathlib import Path

from benchmarks.harness import arguments, pages, ranks

PROGRAMS = "crnn", "fno", "gnn", "pinn", "unet3d"
HEADER = "Program", "Gain, one process", "Gain, two ranks", "Kept", "The most that could be kept"


def measure(count: int, names: list[str]) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as name:
        ranks.launch(Path(__file__).with_name("rank.py"), folder := Path(name), count, *names)
        if not (folder / "times.json").exists():
            raise SystemExit((folder / "output").read_text())
        return json.loads((folder / "times.json").read_text())


def row(name: str, one: dict[str, float], two: dict[str, float]) -> list[str]:
    """The limit is for a compiled step to which two ranks add nothing but one `all_reduce`."""
    alone, together = (times["eager"] / times["sotjit"] for times in (one, two))
    limit = (one["eager"] + two["exchange"]) / (one["sotjit"] + two["exchange"])
    shares = (f"{gain / alone:.2f}" for gain in (together, limit))
    return [name, f"{alone:.2f}x", f"{together:.2f}x", *shares]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.parallel", description=__doc__)
    arguments.add_names(parser, "-w", "--programs", valid=PROGRAMS)
    parser.add_argument("--update-docs", action="store_true", help="rewrite the table in docs/")
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", SOTJIT_NUM_THREADS="1")
    one, two = (measure(count, options.programs) for count in (1, 2))
    print(table := pages.table(HEADER, (row(name, one[name], two[name]) for name in one)))
    if options.update_docs:
        pages.write_section(pages.DOCS / "parallelism.md", "gains", table)


if __name__ == "__main__":
    main()
