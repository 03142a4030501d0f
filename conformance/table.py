"""The conformance table in docs/limits.md, with a row for each suite and version of Python."""

import sys
from collections.abc import Collection, Iterable
from pathlib import Path

from benchmarks.harness import pages
from conformance.runner import COUNTERS, Status, Verdict
from conformance.suites import SUITES

PAGE, SECTION = pages.DOCS / "limits.md", "conformance"
_HEADER = ("Cases", "Python", "Equal to eager", "With a graph", "With a break", "With a fallback")

Row = tuple[str, ...]


def row(title: str, verdicts: Collection[Verdict]) -> Row:
    """The table's row for one suite on the running version of Python."""
    equal = sum(verdict.status is Status.EQUAL for verdict in verdicts)
    counts = (sum(name in verdict.counted for verdict in verdicts) for name in COUNTERS)
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return title, python, f"{equal} of {len(verdicts)}", *map(str, counts)


def markdown(rows: Iterable[Row]) -> str:
    return pages.table(_HEADER, rows, labels=2)


def update(page: Path, rows: Iterable[Row]) -> None:
    """Writes rows into the page's table, and keeps those of other suites and other Pythons."""
    lines = pages.read_section(page, SECTION).splitlines()[2:]
    old = (tuple(line.strip("| ").split(" | ")) for line in lines)
    latest = {each[:2]: each for each in (*old, *rows)}
    ordered = (
        each
        for suite in SUITES.values()
        for each in sorted(latest.values())
        if each[0] == suite.title
    )
    pages.write_section(page, SECTION, markdown(ordered))
