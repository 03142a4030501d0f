"""The conformance suites: each one's title, and how its cases are loaded."""

import importlib
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.pages import ROOT
from conformance import api_examples, cpython_tests
from conformance.runner import Case


@dataclass(frozen=True)
class Suite:
    title: str  # Its name in the table.
    load: Callable[[Iterable[str]], dict[str, Case]]
    sources: Sequence[str]  # The files or modules that `load` takes.
    skips_invalid: bool  # Leave out the cases that fail in eager too.


def _cases_in_files(paths: Iterable[str]) -> dict[str, Case]:
    """Loads the files' `case_*` functions. A file may import its neighbours and tests/support."""
    found = {}
    sys.path.append(str(ROOT / "tests"))
    for path in map(Path, paths):
        sys.path.insert(0, str(path.resolve(strict=True).parent))
        names = vars(importlib.import_module(path.stem)).items()
        found |= {name.removeprefix("case_"): f for name, f in names if name.startswith("case_")}
    return found


def _of_file(path: str) -> Suite:
    return Suite(f"`{path}`", _cases_in_files, [str(ROOT / path)], skips_invalid=False)


SUITES = {
    "differential": _of_file("tests/cases/differential_cases.py"),
    "backend": _of_file("tests/cases/backend_cases.py"),
    "promise": _of_file("tests/cases/promise_cases.py"),
    "api": Suite(
        "The docstring examples of `paddle` and `paddle.nn.functional`",
        api_examples.cases,
        api_examples.MODULES,
        skips_invalid=True,
    ),
    "cpython": Suite(
        "CPython's tests of the language, each between two tensor ops",
        cpython_tests.cases,
        cpython_tests.MODULES,
        skips_invalid=True,
    ),
}
