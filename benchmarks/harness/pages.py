"""Writes Markdown tables, and puts them into the pages under docs/."""

from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1) -> str:
    """A Markdown table. The first `labels` columns are aligned left, and the figures right."""
    rule = ["---"] * labels + ["---:"] * (len(header) - labels)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, rule, *rows))


def _split(page: Path, section: str) -> tuple[str, str, str]:
    before, begin, rest = page.read_text("utf-8").partition(f"<!-- {section} -->\n")
    inside, end, after = rest.partition(f"<!-- end of {section} -->\n")
    if not end:
        raise ValueError(f"{page} has no section that is marked {section!r}")
    return before + begin, inside, end + after


def read_section(page: Path, section: str) -> str:
    """The page's text between `<!-- section -->` and `<!-- end of section -->`."""
    return _split(page, section)[1]


def write_section(page: Path, section: str, text: str) -> None:
    before, _, after = _split(page, section)
    page.write_text(before + text.rstrip("\n") + "\n" + after, "utf-8")
